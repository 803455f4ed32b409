"""Training checkpoints: one safetensors file each, holding everything needed to go on."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from modeling_pwgan import FAMILIES, VocoderModel
from processing.files import atomic_file

from .state import State, add_weight_norm, folded_copy

FORMAT_VERSION = 1
FOLDER = "checkpoints"


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = [(re.fullmatch(r"step-(\d+)\.safetensors", path.name), path) for path in (run / FOLDER).glob("step-*")]
    return [path for _, path in sorted((int(match[1]), path) for match, path in found if match)]


def save_checkpoint(run: Path, state: State, origin: dict[str, Any]) -> None:
    """`origin` names the preset, the data and the model that the run started from."""
    tensors: dict[str, Any] = {}
    for role, network in state.networks.items():
        tensors |= {f"{role}/{name}": value for name, value in network.module.state_dict().items()}
        for name, weight in network.module.named_parameters():
            for optimizer in network.optimizers:
                tensors |= {
                    f"{role}_optimizer/{name}/{key}": value for key, value in optimizer.state.get(weight, {}).items()
                }
    model = state.generator.module.config.to_diff_dict()
    scaler = state.accelerator.scaler
    header = origin | {
        "format_version": FORMAT_VERSION,
        "step": state.step,
        "progress": state.progress,
        "updates": {role: network.updates for role, network in state.networks.items()},
        "scaler": scaler and scaler.state_dict(),
        "settings": dataclasses.asdict(state.config),
        "model": {key: value for key, value in model.items() if key not in ("auto_map", "architectures", "dtype")},
    }
    (folder := run / FOLDER).mkdir(exist_ok=True)
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    with atomic_file(folder / f"step-{state.step:08d}.safetensors") as partial:
        tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        partial.write_bytes(save(tensors, {"pwgan": json.dumps(header, sort_keys=True)}))
    for old in list_checkpoints(run)[: -state.config.keep_checkpoints]:
        old.unlink()


def read_header(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["pwgan"])
    except (SafetensorError, KeyError) as error:
        raise ValueError(
            f"{path}: not a whole training checkpoint ({error}); a run goes on from its newest one, so "
            "move this one away"
        ) from error
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path}: it has format version {header['format_version']}, newer than {FORMAT_VERSION}: upgrade pwgan"
        )
    return header


def read_weights(path: Path, role: str) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        return {name.partition("/")[2]: file.get_tensor(name) for name in file.keys() if name.startswith(f"{role}/")}  # noqa: SIM118


def load_generator(path: Path) -> VocoderModel:
    """A checkpoint's generator, ready to synthesise."""
    header = read_header(path)
    config_class, model_class, _ = FAMILIES[header["settings"]["architecture"]]
    model = model_class(config_class(**header["model"]))
    if header["settings"]["weight_norm"]:
        add_weight_norm(model)
    model.load_state_dict(read_weights(path, "generator"))
    return folded_copy(model)


def restore(path: Path, state: State) -> None:
    """Weights, optimiser moments and counters. Rates and other settings come from the current config."""
    header, tensors = read_header(path), load_file(path)
    state.step, state.progress = header["step"], header["progress"]
    if header["scaler"] and state.accelerator.scaler is not None:
        state.accelerator.scaler.load_state_dict(header["scaler"])
    for role, network in state.networks.items():
        if role not in header["updates"]:
            continue  # a discriminator that this command adds
        network.updates = header["updates"][role]
        network.module.load_state_dict(read_weights(path, role))
        weights = dict(network.module.named_parameters())
        owners = {weight: one for one in network.optimizers for weight in one.param_groups[0]["params"]}
        for key, value in tensors.items():
            if key.startswith(f"{role}_optimizer/"):
                weight, moment = weights[key.split("/")[1]], key.split("/")[2]
                on_cpu = moment == "step" and not owners[weight].defaults.get("fused")
                owners[weight].state[weight][moment] = value.to("cpu" if on_cpu else weight.device, copy=True)
