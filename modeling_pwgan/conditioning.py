"""Parallel WaveGAN's way from the mel to each layer's conditioning at the sample rate."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_pwgan import PWGanConfig
from .convolution import convolve
from .layers import Conv, activation, init_xavier, reach, repeat_steps
from .timeline import Timeline

type Adder = Callable[[Tensor, Tensor], Tensor]  # adds the conditioning to a signal in place, given [weights, bias]


@dataclass
class Conditioning:
    """The upsampled mel, or, with a `basis`, two small factors whose product it is.

    A linear upsampler that all bins share commutes with each layer's projection. The layers then project at the
    frame rate, and the basis spreads the result over the samples.
    """

    features: Tensor  # [batch, samples, mels], or [batch, frames + taps - 1, mels] with a basis
    basis: Tensor | None = None  # [1, samples, taps]: the weight of the frames around each sample

    def adders(self, delays: list[int], timeline: Timeline) -> Iterator[Adder]:
        """One for each layer, which trails the conditioning by that many samples."""
        hop, features, basis = timeline.hop, self.features, self.basis
        past = -(-max(delays) // hop)  # frames
        if basis is None:
            features = F.pad(timeline.with_past(features, past * hop), (0, 1), value=1.0)
            for delay in delays:
                yield functools.partial(_add_projected, features[:, past * hop - delay : -delay or None])
            return
        taps, batch = int(basis.shape[2]), features.shape[0]
        basis = earlier = timeline.with_past(basis, past * hop).reshape(-1, hop, taps)
        if past:  # a late layer's hop straddles two frames, so it reads one more row
            features = F.pad(timeline.with_past(features[:, taps - 1 :], taps - 1 + past), (0, 0, 1, 0))
            earlier, basis, taps = F.pad(basis, (0, 1)), F.pad(basis, (1, 0)), taps + 1
        # One more row, which holds only a 1 and has the weight 1, brings the bias.
        one = F.pad(torch.ones_like(features[:, :1, :1]), (int(features.shape[2]), 0))
        rows = torch.cat([one, F.pad(features, (0, 1))], 1)
        frames, offsets = (torch.arange(count, device=rows.device) for count in (basis.shape[0], taps))
        windows = F.pad(frames[:, None] + offsets + 1, (0, 1))
        earlier, basis = (F.pad(weights, (0, 1), value=1.0) for weights in (earlier, basis))
        for whole, part in (divmod(delay, hop) for delay in delays):
            weights = basis[past - whole : -whole or None]
            if part:
                weights = torch.cat([earlier[past - whole - 1 : -whole - 1, -part:], weights[:, :-part]], 1)
            yield functools.partial(_add_spread, rows, windows[past - whole : -whole or None].flatten(), weights, batch)


def _add_projected(features: Tensor, y: Tensor, projection: Tensor) -> Tensor:
    return y.add_(convolve(features, projection))


def _add_spread(rows: Tensor, windows: Tensor, basis: Tensor, batch: int, y: Tensor, projection: Tensor) -> Tensor:
    """`rows` is [batch, rows, mels + 1], `windows` lists each frame's rows, and `basis` is [frames, hop, taps]."""
    taps, channels = int(basis.shape[2]), int(y.shape[2])
    if projection.requires_grad:  # the other order would sum the bias's gradient in autocast's 16 bits
        projected = convolve(rows.index_select(1, windows), projection)
    else:
        projected = convolve(rows, projection).index_select(1, windows)
    projected = projected.reshape(batch, -1, taps, channels)
    if torch.jit.is_tracing() or batch > 1 or y.dtype != basis.dtype or y.dtype != projected.dtype:
        return y.add_((basis @ projected).reshape(batch, -1, channels))
    return _AddProduct.apply(y, basis, projected[0])


class _AddProduct(torch.autograd.Function):
    """`baddbmm_` on a view of `y`, whose gradient autograd would copy four times."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, basis: Tensor, projected: Tensor) -> Tensor:
        y.view(*basis.shape[:2], -1).baddbmm_(basis, projected)
        ctx.mark_dirty(y)
        ctx.save_for_backward(basis, projected)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        basis, projected = ctx.saved_tensors
        frames = dy.reshape(*basis.shape[:2], -1)
        return dy, (projected @ frames.mT).mT, basis.mT @ frames


class Upsampler(nn.Module):
    def __init__(self, config: PWGanConfig) -> None:
        super().__init__()
        mels, window, causal = config.num_mel_bins, config.aux_context_window, config.use_causal_conv
        self.scales, self.causal, self.window = config.upsample_scales, causal, window
        self.nearest = config.interpolate_mode == "nearest"
        self.conv_in = Conv(mels, mels, window + 1 if causal else 2 * window + 1, "replicate", causal, bias=False)
        self.filters = nn.ModuleList(
            nn.Conv2d(1, 1, (config.freq_axis_kernel_size, 2 * scale + 1), bias=False) for scale in self.scales
        )
        name = config.nonlinear_activation
        self.activation = activation(name, config.nonlinear_activation_params) if name else nn.Identity()
        self.factorises = name is None and config.freq_axis_kernel_size == 1 and self.nearest
        for layer in (self.conv_in, *self.filters):
            init_xavier(layer)  # type: ignore[arg-type]
        samples, step = 0, config.hop_length
        for scale in self.scales:
            samples, step = samples + step * (2 if causal else 1), step // scale
        frames = -(-samples // config.hop_length)
        self.reach = (frames, 0) if causal else (frames, frames)

    def _stretch(self, x: Tensor, scale: int, timeline: Timeline) -> Tensor:
        if self.nearest:
            return repeat_steps(x, scale)
        wide = timeline.pad(x, 1, 1, "replicate")[:, :, None]
        at = ((torch.arange(scale, device=x.device, dtype=torch.float32) + 0.5) / scale - 0.5).to(x.dtype)[:, None]
        y = wide[:, :-2] * (-at).clamp(min=0) + wide[:, 1:-1] * (1 - at.abs()) + wide[:, 2:] * at.clamp(min=0)
        return y.flatten(1, 2)

    def _upsample(self, x: Tensor, timeline: Timeline) -> Tensor:
        for scale, layer in zip(self.scales, self.filters, strict=True):
            weight: Tensor = layer.weight  # type: ignore[assignment]
            wide = timeline.pad(self._stretch(x, scale, timeline), *reach(2 * scale + 1, 1, self.causal))
            if self.factorises:
                kernel = weight.expand(int(x.shape[2]), -1, -1, -1)
                x = convolve(wide, kernel, groups=int(x.shape[2]))
            else:
                image = wide.transpose(1, 2)[:, None].to(weight.dtype)
                image = F.conv2d(image, weight, padding=(int(weight.shape[2]) // 2, 0))
                x = self.activation(image[:, 0].transpose(1, 2))
        return x

    def _basis(self, features: Tensor, timeline: Timeline) -> Tensor:
        """Upsample one comb of impulses per tap. Unlike a fixed table, this is exact at the clip's ends too."""
        count = sum(self.reach) + 1
        taps = torch.arange(count, device=features.device)
        combs = (timeline.positions(features)[:, None] % count == taps).to(features.dtype)
        response, ready = self._upsample(combs[None], timeline), timeline.lag
        timeline.lag += -ready % timeline.hop
        response = timeline.align(response, ready).reshape(1, -1, timeline.hop, count)
        comb_of_tap = (timeline.positions(features)[:, None] + taps - self.reach[0]) % count
        return response.gather(3, comb_of_tap[None, :, None].expand_as(response)).flatten(1, 2)

    def forward(self, mel: Tensor, timeline: Timeline) -> Conditioning:
        start = timeline.lag
        if timeline.mel_has_context:
            features = self.conv_in.unpadded(mel[:, : -self.window or None] if self.causal else mel, timeline)
        else:
            features = self.conv_in(mel, timeline)
        if not self.factorises:
            return Conditioning(self._upsample(features, timeline))
        features_lag, timeline.lag = timeline.lag, start
        basis = self._basis(features, timeline)
        basis_lag, timeline.lag = timeline.lag, features_lag
        features = timeline.pad(features, *self.reach)
        return Conditioning(features, timeline.align(basis, basis_lag))
