"""HiFi-GAN's generator (Kong et al., 2020)."""

import itertools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_hifigan import HiFiGanConfig
from .generator_vocoder import Generator
from .layers import Conv, Upsample, init_convolutions
from .timeline import Parts, Timeline, add_parts
from .toom_cook import frames_in_groups


class HiFiGanBlock(nn.Module):
    def __init__(self, config: HiFiGanConfig, width: int, taps: int, dilations: list[int]) -> None:
        super().__init__()
        self.slope = config.negative_slope
        self.convs1 = nn.ModuleList(Conv(width, width, taps, dilation=step, bias=config.bias) for step in dilations)
        count = len(dilations) if config.use_additional_convs else 0
        self.convs2 = nn.ModuleList(Conv(width, width, taps, bias=config.bias) for _ in range(count))

    def _activated(self, conv: Conv, x: Tensor, timeline: Timeline, late: int = 0) -> tuple[Tensor, Parts]:
        """`conv` of a leaky ReLU of `x`, and `x` in line with that."""
        # oneDNN takes up to 1.7 times as long where it pads for a dilated kernel itself.
        if timeline.is_whole and (conv.dilation[0] == 1 or not timeline.pads_as_it_activates(x)):
            return conv(F.leaky_relu(x, self.slope), timeline), [x]
        wide, parts = timeline.activated(x, self.slope, conv.reach, conv.edge, late)
        return conv.unpadded(wide, timeline), parts

    def forward(self, x: Tensor, timeline: Timeline) -> Tensor:
        units: Any = itertools.zip_longest(self.convs1, self.convs2)
        for conv, second in units:
            # One past serves the convolution and the residual, which the second one makes later still.
            late = second.reach[1] if second else 0  # never more than the first one's reach
            y, residual = self._activated(conv, x, timeline, late)
            if second and (timeline.is_whole or timeline.is_graph):
                y = second(F.leaky_relu_(y, self.slope), timeline)
            elif second:
                y = self._activated(second, y, timeline)[0]
            x = add_parts(y, residual)
        return x if self.convs1 else x.clone()  # the caller sums the blocks in place


class HiFiGanGenerator(Generator):
    config: HiFiGanConfig

    def __init__(self, config: HiFiGanConfig) -> None:
        super().__init__(config)
        self.input_conv = Conv(config.num_mel_bins, width := config.channels, config.kernel_size, bias=config.bias)
        self.upsamples, self.blocks = nn.ModuleList(), nn.ModuleList()
        for scale, taps in zip(config.upsample_scales, config.upsample_kernel_sizes, strict=True):
            self.upsamples.append(Upsample(width, width := width // 2, scale, taps, config.bias))
            shapes = zip(config.resblock_kernel_sizes, config.resblock_dilations, strict=True)
            self.blocks.extend(HiFiGanBlock(config, width, *shape) for shape in shapes)
        self.output_conv = Conv(width, 1, config.kernel_size, bias=config.bias)
        self.tile_frames = frames_in_groups((32768 if width > 16 else 65536) / config.hop_length, 45)
        init_convolutions(self, std=0.01)

    def render(self, mel: Tensor, f0: Tensor | None, noise: Tensor, timeline: Timeline) -> Tensor:
        x, count = self.input_conv(self.normalize(mel), timeline), len(self.config.resblock_kernel_sizes)
        for stage, upsample in enumerate(self.upsamples):
            x = upsample(F.leaky_relu_(x, self.config.negative_slope), timeline)
            start, branches = timeline.lag, []
            for block in range(stage * count, (stage + 1) * count):
                timeline.lag = start
                branches.append((self.blocks[block](x, timeline), timeline.lag))
            *others, (x, timeline.lag) = sorted(branches, key=lambda branch: branch[1])
            for branch in others:
                x = add_parts(x, timeline.aligned_parts(*branch))
            x = x.div_(count)
        return self.output_conv(F.leaky_relu_(x, 0.01), timeline).flatten(1).float().tanh()
