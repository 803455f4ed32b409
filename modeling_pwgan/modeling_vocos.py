"""Vocos's generator (Siuzdak, 2023): ConvNeXt blocks at the frame rate, then an inverse STFT."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .configuration_vocoder import (
    MAX_CHANNELS,
    MAX_CRITICS,
    MAX_LAYERS,
    VocoderConfig,
    check_critic,
    check_range,
    check_size,
)
from .layers import Conv, ConvNeXtBlock, Dense, init_convolutions
from .modeling_vocoder import VocoderModel
from .spectral import Spectral
from .timeline import Timeline


class VocosConfig(VocoderConfig):
    """The published sizes. The inverse STFT is the mel's own."""

    model_type = "pwgan_vocos"

    def __init__(
        self,
        channels: int = 512,
        intermediate_channels: int = 1536,
        layers: int = 8,
        discriminator_periods: Sequence[int] = (2, 3, 5, 7, 11),
        discriminator_fft_sizes: Sequence[int] = (2048, 1024, 512),
        period_discriminator: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.channels, self.intermediate_channels, self.layers = channels, intermediate_channels, layers
        self.discriminator_periods = list(discriminator_periods)
        self.discriminator_fft_sizes = list(discriminator_fft_sizes)
        self.period_discriminator = period_discriminator or {}
        super().__init__(**kwargs)

    def check(self) -> None:
        super().check()
        check_range("channels and intermediate_channels", [self.channels, self.intermediate_channels], MAX_CHANNELS)
        check_range("layers", self.layers, MAX_LAYERS)
        check_size(2 * self.layers * self.channels * self.intermediate_channels)
        check_range("the number of discriminator_periods", len(self.discriminator_periods), MAX_CRITICS, least=0)
        check_critic("period_discriminator", self.period_discriminator)


class VocosModel(VocoderModel):
    config: VocosConfig
    config_class = VocosConfig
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
        self.post_init()

    def render(self, mel: Tensor, f0: Tensor | None, noise: Tensor, timeline: Timeline) -> Tensor:
        x = self.norm(self.embed(self.normalize(mel), timeline))
        for block in self.blocks:
            x = block(x, timeline)
        log_magnitude, phase = self.head(self.final_norm(x)).float().chunk(2, 2)
        magnitude = log_magnitude.clamp(max=math.log(100)).exp()
        return self.spectral.istft(torch.stack([magnitude * phase.cos(), magnitude * phase.sin()], 2), timeline)[..., 0]
