"""Vocos's generator (Siuzdak, 2023): ConvNeXt blocks at the frame rate, then an inverse STFT."""

import math

import torch
from torch import Tensor, nn

from .configuration_vocos import VocosConfig
from .generator_vocoder import Generator
from .layers import Conv, ConvNeXtBlock, Dense, init_convolutions
from .spectral import Spectral
from .timeline import Timeline


class VocosGenerator(Generator):
    config: VocosConfig
    tile_frames = 2048

    def __init__(self, config: VocosConfig) -> None:
        super().__init__(config)
        width, self.spectral = config.channels, Spectral.of(config)
        self.embed, self.norm = Conv(config.num_mel_bins, width, 7), nn.LayerNorm(width, eps=1e-6)
        self.blocks = nn.ModuleList(
            ConvNeXtBlock(width, config.intermediate_channels, 7, eps=1e-6, gain=1 / config.layers)
            for _ in range(config.layers)
        )
        self.final_norm, self.head = nn.LayerNorm(width, eps=1e-6), Dense(width, 2 * self.spectral.bins)
        init_convolutions(self, std=0.02)

    def render(self, mel: Tensor, f0: Tensor | None, noise: Tensor, timeline: Timeline) -> Tensor:
        x = self.norm(self.embed(self.normalize(mel), timeline))
        for block in self.blocks:
            x = block(x, timeline)
        log_magnitude, phase = self.head(self.final_norm(x)).float().chunk(2, 2)
        magnitude = log_magnitude.clamp(max=math.log(100)).exp()
        spectrum = torch.stack([magnitude * phase.cos(), magnitude * phase.sin()], 2)
        return self.spectral.istft(spectrum, timeline).flatten(1)
