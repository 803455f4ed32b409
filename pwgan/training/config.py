"""Training settings: a preset, then a YAML file, then flags. docs/training.md describes each one."""

import dataclasses
import math
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from processing.mel import MelDefinition

from ..settings import SettingError, check_keys, flattened, merged, read_yaml, typed, typed_options

PRESETS = Path(__file__).parent.parent / "presets"
MAX_BATCH_FRAMES = 1 << 20


@dataclass
class OptimizerConfig:
    kind: Literal["adam", "adamw", "radam", "muon"] = "adam"  # muon: Muon for hidden matrices, Adam for the rest
    learning_rate: float = 1e-4
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    max_grad_norm: float = 0.0  # 0: no clipping
    schedule: Literal["step", "linear", "cosine"] = "step"
    warmup_steps: int = 0
    step_size: int = 0  # the step schedule multiplies by gamma this often, and at each milestone
    milestones: list[int] = field(default_factory=list)
    gamma: float = 0.5

    def __post_init__(self) -> None:
        if len(self.betas) != 2:
            raise SettingError(f"`betas` must be two numbers, not {self.betas}")


@dataclass
class LossConfig:
    """Each number is a term's weight; 0 leaves the term out. A resolution is [FFT, hop, window]."""

    stft: float = 0.0
    stft_resolutions: list[list[int]] = field(
        default_factory=lambda: [[1024, 120, 600], [2048, 240, 1200], [512, 50, 240]]
    )
    subband_stft: float = 0.0
    subband_resolutions: list[list[int]] = field(
        default_factory=lambda: [[384, 30, 150], [683, 60, 300], [171, 10, 60]]
    )
    mel: float = 0.0
    mel_features: dict[str, Any] = field(default_factory=dict)  # where the loss's mel differs from the model's
    waveform: float = 0.0
    harmonics: float = 0.0
    onsets: float = 0.0
    loudness: float = 0.0
    loudness_excess: float = 1.0  # how much more an added sound counts than a missing one
    restoration: float = 0.0
    pitch: float = 0.0
    phase: float = 0.0  # for a model that has a phase network
    equal_levels: bool = False  # quiet crops count as much as loud ones
    edge_frames: int = 0  # left out at each end of a crop, where the generator lacks context
    adversarial: float = 0.0
    adversarial_kind: Literal["mse", "hinge"] = "mse"
    average_critics: bool = True
    feature_matching: float = 0.0
    match_average_critics: bool = True
    match_average_layers: bool = True
    match_scores: bool = False


@dataclass
class AugmentConfig:
    """Each number is the share of crops that get it."""

    speed: float = 0.0
    tone: float = 0.0  # level and spectral tilt
    synthetic: float = 0.0  # the crop's envelope, sung at any pitch
    blur: float = 0.0  # the mel smoothed, as by an acoustic model


@dataclass
class TrainConfig:
    architecture: Literal["pwgan", "hifigan", "melgan", "style_melgan", "vocos"] = "pwgan"
    model: dict[str, Any] = field(default_factory=dict)
    features: dict[str, Any] = field(default_factory=dict)
    weight_norm: bool = True
    seed: int = 42
    max_steps: int = 400_000
    max_minutes: float = 0.0  # 0: no limit
    batch_size: int = 8  # in each process
    pitch_batch_size: int = 0  # crops for the pitch head, which is cheap; at least batch_size
    phase_batch_size: int = 0  # likewise for the phase network
    crop_frames: int = 199
    gradient_accumulation: int = 1
    avoid_silence: bool = False
    weight_by_length: bool = False  # draw clips by duration, not once each per epoch
    mixed_precision: Literal["auto", "no", "bf16", "fp16"] = "auto"
    gpu_kernels: bool = True
    num_workers: int = 0
    discriminator_start: int = 0  # the discriminator trains on the steps after this one, counted from 0
    log_every: int = 50
    eval_every: int = 1000
    save_every: int = 5000
    keep_checkpoints: int = 3
    generator_optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    discriminator_optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)

    def __post_init__(self) -> None:
        positive = (
            "max_steps batch_size crop_frames gradient_accumulation log_every eval_every save_every keep_checkpoints"
        )
        for key, value in flattened(dataclasses.asdict(self)).items():
            least, most = int(key in positive.split()), 1 if key.startswith("augment.") else 1e12
            if type(value) in (int, float) and not key.startswith("model.") and not least <= value <= most:
                raise SettingError(f"`{key}` must be from {least} to {most:g}, not {value}")
        if (
            frames := max(self.batch_size, self.pitch_batch_size, self.phase_batch_size) * self.crop_frames
        ) > MAX_BATCH_FRAMES:
            raise SettingError(f"a batch of {frames} frames is past the limit of {MAX_BATCH_FRAMES}")
        if self.crop_frames <= 2 * self.loss.edge_frames:
            raise SettingError(
                f"crop_frames {self.crop_frames} leaves nothing inside edge_frames {self.loss.edge_frames}"
            )
        for sizes in (*(self.loss.stft_resolutions or [[]]), *(self.loss.subband_resolutions or [[]])):
            if len(sizes) != 3 or min(sizes) < 1 or not sizes[2] <= sizes[0] <= 16384:
                raise SettingError(f"a resolution is [FFT, hop, window], with the window inside the FFT, not {sizes}")
        hints = typing.get_type_hints(MelDefinition) | {
            "log_base": float | str,
            "fmax": float | None,
            "win_length": int | None,
        }
        self.features = typed_options(self.features, hints, "features.")
        self.loss.mel_features = typed_options(self.loss.mel_features, hints, "loss.mel_features.")

    @property
    def definition(self) -> MelDefinition:
        return MelDefinition(**self.features)


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_settings(path: Path) -> dict[str, Any]:
    """A YAML file of ours, or one of the recipe's, translated."""
    from ..convert.peer_config import is_peer_config
    from ..convert.peer_training import training_settings

    values = read_yaml(path)
    return training_settings(values, path) if is_peer_config(values) else values


def read_preset(name: str) -> dict[str, Any]:
    check_keys([name], preset_names(), "--preset ")
    values = read_yaml(PRESETS / f"{name}.yaml")
    return merged(read_preset(values.pop("preset")), values) if "preset" in values else values


def _check_groups(values: dict[str, Any]) -> None:
    """Name the group of a key that was given without it, such as `sampling_rate`."""
    for key in values.keys() - TrainConfig.__dataclass_fields__:
        defaults = dataclasses.asdict(TrainConfig(features=MelDefinition().to_dict()))
        if homes := [f"`{name}`" for name in flattened(defaults) | flattened(values) if name.endswith(f".{key}")]:
            raise SettingError(f"unknown key `{key}`; did you mean {' or '.join(homes)}?")


def build_config(*layers: dict[str, Any]) -> TrainConfig:
    _check_groups(values := merged(*layers))
    return typed(values, TrainConfig)


def definition_in(settings: dict[str, Any]) -> MelDefinition:
    """The mel that these settings ask for, on top of their `preset`."""
    wishes = dict(settings)
    return build_config(read_preset(wishes.pop("preset", "singing")), wishes).definition


def learning_rate(config: OptimizerConfig, updates: int, progress: float) -> float:
    """For a network's own count of updates, and the share of the run that is done."""
    if config.schedule == "linear":  # holds for 30% of the run, then falls
        factor = min(1.0, (1.01 - progress) / 0.7)
    elif config.schedule == "cosine":
        factor = (1 + math.cos(math.pi * progress)) / 2
    else:
        drops = sum(updates >= step for step in config.milestones) + (config.step_size and updates // config.step_size)
        factor = config.gamma**drops
    return config.learning_rate * factor * min(1.0, (updates + 1) / (config.warmup_steps + 1))
