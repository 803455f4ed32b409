"""The settings of Vocos's generator and discriminator."""

from collections.abc import Sequence
from typing import Any

from .configuration_vocoder import (
    MAX_CHANNELS,
    MAX_CRITICS,
    MAX_LAYERS,
    VocoderConfig,
    check_critic,
    check_range,
    check_size,
)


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
