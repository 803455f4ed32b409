"""The settings of HiFi-GAN's generator and discriminator."""

from collections.abc import Sequence
from typing import Any

from .configuration_vocoder import (
    MAX_CHANNELS,
    MAX_CRITICS,
    VocoderConfig,
    check_critic,
    check_odd,
    check_range,
    check_size,
)


class HiFiGanConfig(VocoderConfig):
    """The defaults are V1 on the Opencpop mel."""

    model_type = "pwgan_hifigan"

    def __init__(
        self,
        channels: int = 512,
        kernel_size: int = 7,
        upsample_scales: Sequence[int] = (8, 4, 2, 2),
        upsample_kernel_sizes: Sequence[int] | None = None,
        resblock_kernel_sizes: Sequence[int] = (3, 7, 11),
        resblock_dilations: Sequence[Sequence[int]] = ((1, 3, 5), (1, 3, 5), (1, 3, 5)),
        use_additional_convs: bool = True,
        bias: bool = True,
        negative_slope: float = 0.1,
        discriminator_scales: int = 3,
        discriminator_periods: Sequence[int] = (2, 3, 5, 7, 11),
        discriminator_spectral_norm: bool = True,
        scale_discriminator: dict[str, Any] | None = None,
        period_discriminator: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.channels, self.kernel_size, self.upsample_scales = channels, kernel_size, list(upsample_scales)
        self.upsample_kernel_sizes = list(upsample_kernel_sizes or (2 * scale for scale in upsample_scales))
        self.resblock_kernel_sizes = list(resblock_kernel_sizes)
        self.resblock_dilations = [list(dilations) for dilations in resblock_dilations]
        self.use_additional_convs, self.bias, self.negative_slope = use_additional_convs, bias, negative_slope
        self.discriminator_scales, self.discriminator_periods = discriminator_scales, list(discriminator_periods)
        self.discriminator_spectral_norm = discriminator_spectral_norm
        self.scale_discriminator, self.period_discriminator = scale_discriminator or {}, period_discriminator or {}
        super().__init__(**kwargs)

    def check(self) -> None:
        super().check()
        self.check_upsampling(self.upsample_scales)
        check_range("channels", self.channels, MAX_CHANNELS, least=2 ** len(self.upsample_scales))
        check_range("resblock_dilations", [step for block in self.resblock_dilations for step in block], 1024)
        check_range("the number of resblock_dilations", sum(map(len, self.resblock_dilations)), 64)
        check_odd("kernel_size", self.kernel_size)
        check_odd("resblock_kernel_sizes", self.resblock_kernel_sizes)
        taps = sum(
            size * len(steps) for size, steps in zip(self.resblock_kernel_sizes, self.resblock_dilations, strict=False)
        )
        check_size(self.channels**2 * (taps + max(self.upsample_kernel_sizes)) * 2 // 3)
        check_range(
            "the number of discriminators", [self.discriminator_scales, len(self.discriminator_periods)], MAX_CRITICS, 0
        )
        check_critic("scale_discriminator", self.scale_discriminator, "max_groups", "bias")
        check_critic("period_discriminator", self.period_discriminator)
        for one, other in (
            ("upsample_scales", "upsample_kernel_sizes"),
            ("resblock_kernel_sizes", "resblock_dilations"),
        ):
            if (count := len(getattr(self, one))) != (other_count := len(getattr(self, other))):
                raise ValueError(f"there are {count} {one} but {other_count} {other}")
        for scale, taps in zip(self.upsample_scales, self.upsample_kernel_sizes, strict=True):
            check_range(f"the upsampling kernel for a scale of {scale}", taps, 8 * scale, least=scale)
