"""The settings of MelGAN's generator and discriminator."""

from collections.abc import Sequence
from typing import Any

from .configuration_vocoder import (
    MAX_CHANNELS,
    MAX_CRITICS,
    MAX_REACH,
    VocoderConfig,
    check_critic,
    check_odd,
    check_range,
    check_size,
)

# Over the taps: how far the cutoff must pass a band's edge, at a beta of 9, for neighbouring bands to sum to one.
PQMF_WIDENING = 1.054


class MelGanConfig(VocoderConfig):
    """The defaults are Multi-band MelGAN on the Opencpop mel."""

    model_type = "pwgan_melgan"

    def __init__(
        self,
        channels: int = 384,
        kernel_size: int = 7,
        upsample_scales: Sequence[int] = (4, 4, 2),
        stacks: int = 4,
        stack_kernel_size: int = 3,
        bias: bool = True,
        negative_slope: float = 0.2,
        use_final_nonlinear_activation: bool = True,
        subbands: int = 4,
        pqmf_taps: int = 62,
        pqmf_cutoff: float | None = None,
        pqmf_beta: float = 9.0,
        discriminator_scales: int = 3,
        scale_discriminator: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.channels, self.kernel_size, self.upsample_scales = channels, kernel_size, list(upsample_scales)
        self.stacks, self.stack_kernel_size, self.bias = stacks, stack_kernel_size, bias
        self.negative_slope, self.use_final_nonlinear_activation = negative_slope, use_final_nonlinear_activation
        check_range("subbands", subbands, MAX_CHANNELS)
        self.subbands, self.pqmf_taps, self.pqmf_beta = subbands, pqmf_taps, pqmf_beta
        self.pqmf_cutoff = pqmf_cutoff or round(0.5 / subbands + PQMF_WIDENING / max(1, pqmf_taps), 5)
        self.discriminator_scales, self.scale_discriminator = discriminator_scales, scale_discriminator or {}
        super().__init__(**kwargs)

    @property
    def pqmf(self) -> tuple[int, int, float, float]:
        return self.subbands, self.pqmf_taps, self.pqmf_cutoff, self.pqmf_beta

    def check(self) -> None:
        super().check()
        self.check_upsampling(self.upsample_scales, self.subbands)
        check_range("channels", self.channels, MAX_CHANNELS, least=2 ** len(self.upsample_scales))
        check_range("stacks", self.stacks, 16)
        check_odd("pqmf_taps + 1", self.pqmf_taps + 1)
        check_odd("kernel_size", self.kernel_size)
        check_odd("stack_kernel_size", self.stack_kernel_size)
        check_range("the receptive field", self.stack_kernel_size**self.stacks, MAX_REACH)
        check_size(self.channels**2 * (self.stacks * (self.stack_kernel_size + 2) // 3 + max(self.upsample_scales)))
        check_range("discriminator_scales", self.discriminator_scales, MAX_CRITICS)
        check_critic("scale_discriminator", self.scale_discriminator, "bias")
