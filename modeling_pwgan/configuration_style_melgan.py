"""The settings of StyleMelGAN's generator and discriminator."""

import math
from collections.abc import Sequence
from typing import Any

from .configuration_vocoder import (
    MAX_CHANNELS,
    VocoderConfig,
    check_choice,
    check_critic,
    check_odd,
    check_range,
    check_size,
)

WINDOW_BANKS = ((1, 0, 0.0, 0.0), (2, 62, 0.267, 9.0), (4, 62, 0.142, 9.0), (8, 62, 0.07949, 9.0))


class StyleMelGanConfig(VocoderConfig):
    """The defaults suit the Opencpop mel."""

    model_type = "pwgan_style_melgan"

    def __init__(
        self,
        noise_channels: int = 128,
        channels: int = 64,
        kernel_size: int = 9,
        dilation: int = 2,
        bias: bool = True,
        noise_upsample_scales: Sequence[int] = (11, 2, 2, 2),
        negative_slope: float = 0.2,
        upsample_scales: Sequence[int] = (2, 2, 2, 2, 2, 2, 2, 1, 1),
        gated_function: str = "softmax",
        discriminator_repeats: int = 2,
        discriminator_window_sizes: Sequence[int] = (512, 1024, 2048, 4096),
        discriminator_pqmf: Sequence[Sequence[float]] = WINDOW_BANKS,
        scale_discriminator: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.noise_channels, self.channels, self.kernel_size = noise_channels, channels, kernel_size
        self.dilation, self.bias, self.negative_slope = dilation, bias, negative_slope
        self.noise_upsample_scales, self.upsample_scales = list(noise_upsample_scales), list(upsample_scales)
        self.gated_function, self.discriminator_repeats = gated_function, discriminator_repeats
        self.discriminator_window_sizes = list(discriminator_window_sizes)
        self.discriminator_pqmf = [[int(bands), int(taps), *shape] for bands, taps, *shape in discriminator_pqmf]
        self.scale_discriminator = scale_discriminator or {}
        super().__init__(**kwargs)

    def check(self) -> None:
        super().check()
        self.check_upsampling(self.upsample_scales)
        check_range("channels and noise_channels", [self.channels, self.noise_channels], MAX_CHANNELS)
        check_range("the product of noise_upsample_scales", math.prod(self.noise_upsample_scales), 4096)
        check_range("dilation", self.dilation, 1024)
        check_odd("kernel_size", self.kernel_size)
        check_choice("gated_function", self.gated_function, "softmax", "sigmoid")
        check_size(10 * self.channels**2 * self.kernel_size * len(self.upsample_scales))
        check_critic("scale_discriminator", self.scale_discriminator, "bias")
