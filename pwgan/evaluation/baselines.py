"""Two vocoders that need no training, to compare with."""

import importlib.machinery
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from modeling_pwgan.configuration_vocoder import VocoderConfig
from modeling_pwgan.generator_vocoder import Generator
from modeling_pwgan.spectral import Spectral
from modeling_pwgan.timeline import Timeline
from processing.mel import MelDefinition

from ..inputs import Features

ITERATIONS, MOMENTUM = 32, 0.99
WORLD_MAX_SECONDS = 600


class GriffinLim(Generator):
    """Fast Griffin-Lim on the mel's pseudo-inverse."""

    uses_noise = True
    tile_frames = 512

    def __init__(self, config: VocoderConfig) -> None:
        super().__init__(config)
        self.spectral = Spectral.of(config)
        # Opencpop's filter bank is rank-deficient, so an exact inverse would be loud noise.
        self.inverse = nn.Parameter(torch.linalg.pinv(self.spectral.constants(torch.device("cpu")).bank, rtol=1e-3))

    @classmethod
    def of(cls, definition: MelDefinition) -> "GriffinLim":
        return cls(VocoderConfig(**definition.to_dict()))

    def render(self, mel: Tensor, f0: Tensor | None, noise: Tensor, timeline: Timeline) -> Tensor:
        energy = (self.config.log_base**mel @ self.inverse.float().t()).clamp_min(0)
        magnitude, wave, before, lag = energy[:, :, None] ** (1 / self.config.power), noise[..., None], None, 0
        for iteration in range(ITERATIONS + 1):
            heard = self.spectral.stft(wave, timeline)
            aim = heard if before is None else heard + MOMENTUM * (heard - timeline.align(before, lag))
            magnitude, before, lag = timeline.align(magnitude, lag), heard if iteration else None, timeline.lag
            wave = self.spectral.istft(aim * (magnitude / (aim.square().sum(2, keepdim=True).sqrt() + 1e-16)), timeline)
        return wave[..., 0]


def _import_world() -> Any:
    """pyworld's compiled module alone: its package imports `pkg_resources`, which setuptools no longer has."""
    package = importlib.util.find_spec("pyworld")
    spec = package and importlib.machinery.PathFinder.find_spec("pyworld.pyworld", package.submodule_search_locations)
    if not spec or not spec.loader:
        raise ValueError("WORLD needs an optional package: in pwgan's folder, run `pip install '.[world]'`")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def world_renderer(definition: MelDefinition) -> Callable[[Features, int], np.ndarray]:
    world, rate = _import_world(), definition.sampling_rate

    def render(features: Features, seed: int) -> np.ndarray:
        if features.wave is None:
            raise ValueError("WORLD analyses a recording, and cannot start from a mel")
        if len(features.wave) > WORLD_MAX_SECONDS * rate:
            raise ValueError(f"WORLD is limited to clips of {WORLD_MAX_SECONDS // 60} minutes")
        samples = len(features.mel) * definition.hop_length
        wave = np.pad(np.asarray(features.wave, np.float64), (0, rate // 10 + definition.hop_length))
        f0, times = world.harvest(wave, rate, 60.0, 1500.0)
        envelope, aperiodicity = world.cheaptrick(wave, f0, times, rate), world.d4c(wave, f0, times, rate)
        return world.synthesize(f0, envelope, aperiodicity, rate)[:samples].astype(np.float32)

    return render
