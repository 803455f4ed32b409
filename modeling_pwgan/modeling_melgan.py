"""Multi-band MelGAN's generator (Yang et al., 2021). With one band it is MelGAN's."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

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
from .convolution import add_projection, convolve
from .layers import Conv, Upsample, init_convolutions
from .modeling_vocoder import VocoderModel
from .pqmf import Design, join_bands
from .timeline import Timeline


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
        pqmf_cutoff: float = 0.142,
        pqmf_beta: float = 9.0,
        discriminator_scales: int = 3,
        scale_discriminator: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.channels, self.kernel_size, self.upsample_scales = channels, kernel_size, list(upsample_scales)
        self.stacks, self.stack_kernel_size, self.bias = stacks, stack_kernel_size, bias
        self.negative_slope, self.use_final_nonlinear_activation = negative_slope, use_final_nonlinear_activation
        self.subbands, self.pqmf_taps, self.pqmf_cutoff, self.pqmf_beta = subbands, pqmf_taps, pqmf_cutoff, pqmf_beta
        self.discriminator_scales, self.scale_discriminator = discriminator_scales, scale_discriminator or {}
        super().__init__(**kwargs)

    @property
    def pqmf(self) -> Design:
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


class MelGanUnit(nn.Module):
    def __init__(self, config: MelGanConfig, width: int, dilation: int) -> None:
        super().__init__()
        self.slope = config.negative_slope
        self.conv = Conv(width, width, config.stack_kernel_size, "reflect", dilation=dilation, bias=config.bias)
        self.out, self.shortcut = Conv(width, width, 1, bias=config.bias), Conv(width, width, 1, bias=config.bias)

    def forward(self, x: Tensor, timeline: Timeline) -> Tensor:
        wide, x = timeline.around(x, *self.conv.reach, self.conv.edge)
        y = self.conv.unpadded(F.leaky_relu(wide, self.slope), timeline)
        first, second = self.out.bias, self.shortcut.bias
        bias = timeline.once(self, lambda: None if first is None or second is None else first + second)
        x = convolve(x, self.shortcut.kernel(timeline), bias)
        return add_projection(x, F.leaky_relu_(y, self.slope), self.out.kernel(timeline))


class MelGanModel(VocoderModel):
    config: MelGanConfig
    config_class = MelGanConfig

    def __init__(self, config: MelGanConfig) -> None:
        super().__init__(config)
        width, taps = config.channels, config.kernel_size
        self.input_conv = Conv(config.num_mel_bins, width, taps, "reflect", bias=config.bias)
        self.upsamples, self.units = nn.ModuleList(), nn.ModuleList()
        for scale in config.upsample_scales:
            self.upsamples.append(Upsample(width, width := width // 2, scale, bias=config.bias))
            self.units.extend(
                MelGanUnit(config, width, config.stack_kernel_size**unit) for unit in range(config.stacks)
            )
        self.output_conv = Conv(width, config.subbands, taps, "reflect", bias=config.bias)
        self.tile_frames = max(32, 65536 // config.hop_length)
        init_convolutions(self, std=0.02)
        self.post_init()

    def render(self, mel: Tensor, f0: Tensor | None, noise: Tensor, timeline: Timeline) -> Tensor:
        config, x = self.config, self.input_conv(self.normalize(mel), timeline)
        for stage, upsample in enumerate(self.upsamples):
            x = upsample(F.leaky_relu(x, config.negative_slope), timeline)
            for unit in range(stage * config.stacks, (stage + 1) * config.stacks):
                x = self.units[unit](x, timeline)
        bands = self.output_conv(F.leaky_relu(x, config.negative_slope), timeline).float()
        bands = timeline.extras["subbands"] = bands.tanh() if config.use_final_nonlinear_activation else bands
        return bands[..., 0] if config.subbands == 1 else join_bands(bands, config.pqmf, timeline).float()
