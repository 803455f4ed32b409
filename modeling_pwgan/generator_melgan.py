"""Multi-band MelGAN's generator (Yang et al., 2021). With one band it is MelGAN's."""

import functools

import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_melgan import MelGanConfig
from .convolution import add_projection, convolve
from .generator_vocoder import Generator
from .layers import Conv, Upsample, init_convolutions
from .pqmf import join_bands
from .timeline import Timeline, add_parts
from .toom_cook import frames_in_groups


class MelGanUnit(nn.Module):
    def __init__(self, config: MelGanConfig, width: int, dilation: int) -> None:
        super().__init__()
        self.slope = config.negative_slope
        self.conv = Conv(width, width, config.stack_kernel_size, "reflect", dilation=dilation, bias=config.bias)
        self.out, self.shortcut = Conv(width, width, 1, bias=config.bias), Conv(width, width, 1, bias=config.bias)

    def forward(self, x: Tensor, timeline: Timeline) -> Tensor:
        wide, residual = timeline.activated(x, self.slope, self.conv.reach, self.conv.edge)
        y = F.leaky_relu_(self.conv.unpadded(wide, timeline), self.slope)
        first, second = self.out.bias, self.shortcut.bias
        bias = timeline.once(self, lambda: None if first is None or second is None else first + second)
        add_shortcut = functools.partial(add_projection, matrix=self.shortcut.kernel(timeline))
        return add_parts(convolve(y, self.out.kernel(timeline), bias), residual, add_shortcut)


class MelGanGenerator(Generator):
    config: MelGanConfig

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
        self.tile_frames = frames_in_groups(65536 / config.hop_length, 81)
        init_convolutions(self, std=0.02)

    def render(self, mel: Tensor, f0: Tensor | None, noise: Tensor, timeline: Timeline) -> Tensor:
        config, x = self.config, self.input_conv(self.normalize(mel), timeline)
        for stage, upsample in enumerate(self.upsamples):
            x = upsample(F.leaky_relu_(x, config.negative_slope), timeline)
            for unit in range(stage * config.stacks, (stage + 1) * config.stacks):
                x = self.units[unit](x, timeline)
        bands = self.output_conv(F.leaky_relu_(x, config.negative_slope), timeline).float()
        bands = timeline.extras["subbands"] = bands.tanh() if config.use_final_nonlinear_activation else bands
        return bands.flatten(1) if config.subbands == 1 else join_bands(bands, config.pqmf, timeline).float()
