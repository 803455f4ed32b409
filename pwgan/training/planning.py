"""From a command's wishes to a run's settings and networks: from scratch, from a model or from a checkpoint."""

import dataclasses
import math
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from modeling_pwgan import FAMILIES, VocoderConfig
from modeling_pwgan.configuration_vocoder import MEL_FIELDS
from processing import dump
from processing.mel import MelDefinition

from ..model_folder import (
    credits_of,
    family_of,
    load_config,
    load_discriminator,
    load_model,
    public_name,
    weights_digest,
)
from ..settings import FromScratch, flattened, merged, typed_options
from .clips import DataSource
from .config import TrainConfig, build_config, read_preset
from .replay import Replays
from .state import State, make_network

PRESET_OF_FAMILY = {"pwgan": "opencpop", "hifigan": "hifigan_v1", "melgan": "mb_melgan"}
FIXED_ON_RESUME = ("architecture", "model.", "features.", "weight_norm")
FIXED_OPTIMIZER_SETTINGS = ("_optimizer.kind", "_optimizer.amsgrad")
FRESH_DISCRIMINATOR_DELAY = 1000


@dataclass
class Request:
    """What the user asked for."""

    source: DataSource
    output: Path
    start_from: str | None = None  # a model, or "scratch"
    settings: dict[str, Any] = field(default_factory=dict)  # from YAML and flags, `preset` among them
    cpu: bool = False
    push_to_hub: str | None = None
    public: bool = False


@dataclass
class Plan:
    config: TrainConfig
    preset: str
    start_from: str


def model_options(config: TrainConfig) -> dict[str, Any]:
    hints = typing.get_type_hints(FAMILIES[config.architecture][0].__init__)
    return typed_options(
        config.model, {key: kind for key, kind in hints.items() if key not in ("kwargs", "return")}, "model."
    )


def new_model_config(config: TrainConfig, statistics: np.ndarray | None = None) -> VocoderConfig:
    mean, scale = (None, None) if statistics is None else statistics.tolist()
    return FAMILIES[config.architecture][0](
        **config.definition.to_dict(), **model_options(config), mean=mean, scale=scale
    )


def settings_of(model: VocoderConfig) -> dict[str, Any]:
    """A model's config as training settings."""
    names = [
        name for name in typing.get_type_hints(type(model).__init__) if name not in ("kwargs", "return", *MEL_FIELDS)
    ]
    return {
        "architecture": family_of(model.model_type),
        "model": {name: getattr(model, name) for name in names},
        "features": MelDefinition.of(model).to_dict(),
    }


def _in_full(config: TrainConfig) -> dict[str, Any]:
    """Flat settings, with the model's and the mel's defaults filled in."""
    return flattened(dataclasses.asdict(config) | settings_of(new_model_config(config)))


def _conflicts(wanted: dict[str, Any], model: VocoderConfig) -> list[str]:
    """Where settings ask for another network than this model is. The discriminator is free to differ."""
    has = flattened(settings_of(model))
    asked = flattened({key: wanted[key] for key in ("architecture", "model", "features") if key in wanted})
    return [
        f"{key} is {has[key]}, not {value}"
        for key, value in asked.items()
        if key in has
        and (value is not None or key not in ("features.fmax", "features.win_length"))
        and has[key] != (math.e if value == "e" else value)
        and "discriminator" not in key
    ]


def _preset_for(model: VocoderConfig) -> str:
    if getattr(model, "source", None) == "harmonic":
        return "singing" if _conflicts({"features": read_preset("openutau")["features"]}, model) else "openutau"
    return PRESET_OF_FAMILY.get(family := family_of(model.model_type), family)


def plan_new_run(request: Request) -> Plan:
    wishes, start_from = dict(request.settings), request.start_from
    preset = wishes.pop("preset", None)
    base = None if start_from in (None, "scratch") else load_config(str(start_from))
    preset = preset or (
        _preset_for(base)
        if base
        else PRESET_OF_FAMILY.get(family := wishes.get("architecture", ""), family) or "singing"
    )
    defaults, metadata = read_preset(preset), request.source.metadata()
    if metadata and metadata["train"] and not base and "features" not in defaults:
        stored = dump.read_definition(dump.dump_root(metadata["train"]))
        defaults |= {"features": stored.to_dict()} if stored else {}
    if start_from is None and preset == "singing":
        bundled, asked = load_config("default"), build_config(defaults, wishes)
        if not _conflicts(wishes | {"features": asked.definition.to_dict()}, bundled):
            start_from, base = "default", bundled
    if base is None:
        return Plan(build_config(defaults, wishes), preset, "scratch")
    kind = {"architecture": defaults.get("architecture", "pwgan"), "features": defaults.get("features", {})}
    kind["model"] = {"source": defaults.get("model", {}).get("source", "noise")}
    if conflicts := _conflicts(merged(kind, wishes), base):
        raise ValueError(f"{start_from} does not fit the settings of `{preset}`: its {'; '.join(conflicts)}")
    if isinstance(wishes.get("discriminator_start"), FromScratch):
        defaults["discriminator_start"] = wishes.pop("discriminator_start")
    # A trained generator needs neither the full learning rate's shake-up nor the long wait for the discriminator.
    delay = (
        0
        if load_discriminator(str(start_from))
        else min(defaults.get("discriminator_start", 0), FRESH_DISCRIMINATOR_DELAY)
    )
    tuning: dict[str, Any] = {"discriminator_start": delay}
    if defaults["generator_optimizer"].get("kind") == "muon":
        tuning["generator_optimizer"] = {"learning_rate": defaults["generator_optimizer"]["learning_rate"] / 10}
    return Plan(build_config(defaults | {"model": {}}, tuning, settings_of(base), wishes), preset, str(start_from))


def plan_resumed_run(request: Request, header: dict[str, Any]) -> tuple[Plan, list[str]]:
    """The stored settings with the command's on top, and a line for each one that changed."""
    wishes = dict(request.settings)
    preset = wishes.pop("preset", None)
    for flag, given, stored in (("--preset", preset, header["preset"]), ("--from", request.start_from, header["from"])):
        if given is not None and public_name(given) != stored:
            raise ValueError(
                f"{request.output}: this run began with {flag} {stored}, not {given}: choose another output folder"
            )
    if (
        request.start_from
        and Path(request.start_from).is_dir()
        and weights_digest(request.start_from) != header["from_digest"]
    ):
        raise ValueError(
            f"{request.output}: this run began with another --from model: leave --from out to resume it, or choose "
            "another output folder"
        )
    if header.get("given_mels") and not request.source.mels:
        raise ValueError(
            f"{request.output}: this run trains on --mels: give it again, or train --from this run in another folder"
        )
    if isinstance(wishes.get("discriminator_start"), FromScratch) and header["from"] != "scratch":
        del wishes["discriminator_start"]
    stored_settings = header["settings"]
    # A key that the last command set and this one leaves out keeps its value, which the user must hear of.
    kept = [
        key
        for key in header["asked"]
        if key not in flattened(request.settings) and key not in ("preset", "max_minutes")
    ]
    limits = {"max_minutes": 0.0}  # a time limit belongs to one command
    before, after = build_config(stored_settings, limits), build_config(stored_settings, limits, wishes)
    old, new, changes = _in_full(before), _in_full(after), []
    for key in (key for key in old | new if old.get(key) != new.get(key) and key != "max_minutes"):
        changes.append(f"{key} from {old.get(key)} to {new.get(key)}")
        if key.startswith(FIXED_ON_RESUME) or key.endswith(FIXED_OPTIMIZER_SETTINGS):
            raise ValueError(
                f"{request.output}: a resumed run cannot change {changes[-1]}: choose another output folder"
            )
    notes = [f"changed {change}" for change in changes] + [f"kept {key} at {new[key]}" for key in kept if key in new]
    return Plan(after, header["preset"], header["from"]), notes


def origin_of(plan: Plan) -> dict[str, Any]:
    """Where a new run comes from. Its checkpoints carry this on."""
    base = plan.start_from
    credit = {} if base == "scratch" else credits_of(base)
    return {"preset": plan.preset, "from": public_name(base), "from_digest": weights_digest(base), "credits": credit}


def check_losses(config: TrainConfig, model: VocoderConfig) -> None:
    loss, harmonic = config.loss, getattr(model, "source", None) == "harmonic"
    if (loss.pitch or loss.restoration or config.augment.synthetic) and not harmonic:
        raise ValueError("`loss.pitch`, `loss.restoration` and `augment.synthetic` need `model.source: harmonic`")
    if harmonic and config.weight_norm:
        raise ValueError("the harmonic source's outputs start at zero, which rules out `weight_norm`")
    if loss.subband_stft and getattr(model, "subbands", 1) == 1:
        raise ValueError("`loss.subband_stft` needs a multi-band MelGAN")
    if not any((loss.stft, loss.subband_stft, loss.mel, loss.waveform, loss.harmonics, loss.onsets, loss.loudness)):
        raise ValueError("the settings give no weight to any loss on the waveform, such as `loss.stft` or `loss.mel`")


def build_state(
    config: TrainConfig, model: VocoderConfig, accelerator: Accelerator, start_from: str = "scratch"
) -> State:
    torch.manual_seed(config.seed)
    _, generator_class, discriminator_class = FAMILIES[config.architecture]
    generator, device, discriminator = generator_class(model), accelerator.device, None
    if config.loss.adversarial or config.loss.feature_matching:
        critic = discriminator_class(model)
        if start_from != "scratch" and (trained := load_discriminator(start_from)):
            shapes = [{name: weight.shape for name, weight in one.state_dict().items()} for one in (critic, trained)]
            if shapes[0] != shapes[1]:
                raise ValueError(f"{start_from}: its discriminator does not fit the settings")
            critic.load_state_dict(trained.state_dict())
        discriminator = make_network(critic, config.discriminator_optimizer, True, device)
    if start_from != "scratch":
        generator.load_state_dict(load_model(start_from).state_dict())
    network = make_network(generator, config.generator_optimizer, config.weight_norm, device)
    generator.use_gpu_kernels(config.gpu_kernels)
    # The other generators' steps are not bound by launches, and a loss scaler decides on the host.
    replayed = (
        config.gpu_kernels and device.type == "cuda" and config.architecture == "pwgan" and not accelerator.scaler
    )
    return State(config, accelerator, network, discriminator, Replays() if replayed else None)
