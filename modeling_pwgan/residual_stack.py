"""Parallel WaveGAN's gated, dilated residual layers."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .conditioning import Adder, Conditioning, Upsampler
from .configuration_pwgan import PWGanConfig
from .convolution import add_projection, as_kernel, convolve, convolve_each
from .gpu import kernels_for
from .gradients import first_order
from .graph_stream import GraphStream
from .layers import Dense, full_precision, init_xavier, reach
from .timeline import Timeline
from .toom_cook import saves_time_in_a_graph

HALF_ROOT = math.sqrt(0.5)
RESCALE_EVERY = 6  # layers


class LayerWeights(NamedTuple):
    dilation: int
    kernels: list[Tensor]  # the tanh's, then the sigmoid's
    projections: list[Tensor]  # of the conditioning, with the bias as their last column
    out: Tensor
    out_bias: Tensor | None
    skip: Tensor
    carry: float  # the residual's factor
    silence: Tensor | None = None  # the signal outside the clip, if that is not zero


def _without_biases(layers: list[LayerWeights]) -> Iterator[LayerWeights]:
    """The same layers for a signal that leaves out the sum of their output biases, which saves a pass in each."""
    offset = layers[0].out.new_zeros(len(layers[0].out))
    for layer in layers:
        projections = [
            projection + F.pad((kernel.sum((2, 3)) @ offset)[:, None], (projection.shape[1] - 1, 0))
            for kernel, projection in zip(layer.kernels, layer.projections, strict=True)
        ]
        yield layer._replace(projections=projections, out_bias=None, silence=-offset[None, None])
        offset = offset * layer.carry + (0 if layer.out_bias is None else layer.out_bias)


def gate(a: Tensor, b: Tensor) -> Tensor:
    """tanh(a / 2) / 2 times the sigmoid of b. Overwrites both."""
    if a.requires_grad and not torch.jit.is_tracing():
        return _LeanGate.apply(a, b)
    # That is sigmoid(a) - 1/2, and torch's tanh is ten times slower than its sigmoid on AMD processors.
    first = a.float().sigmoid_()  # 16 bits are too coarse for the difference
    return first.sub_(0.5).to(b.dtype).mul_(b.sigmoid_())


class _LeanGate(torch.autograd.Function):
    """Keeps one tensor besides its result, where autograd would keep three."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        z = gate(a.detach(), sigmoid := b.detach())
        ctx.save_for_backward(z, sigmoid)
        return z

    @staticmethod
    @first_order
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor, Tensor]:
        z, sigmoid = ctx.saved_tensors
        da = (z / sigmoid).nan_to_num_(0.0).mul_(z).sub_(sigmoid, alpha=0.25).mul_(dz).neg_()
        return da, torch.addcmul(z, z, sigmoid, value=-1).mul_(dz)


class ResidualStack(nn.Module):
    """All layers' weights are stacked along the output axis, so that norms, optimisers and kernels take one step."""

    def __init__(self, config: PWGanConfig, inputs: int) -> None:
        super().__init__()
        count, width, gates, skips = config.layers, config.residual_channels, config.gate_channels, config.skip_channels
        self.dilations, self.causal, self.dropout = config.dilations, config.use_causal_conv, config.dropout
        self.taps = config.kernel_size
        self.upsampler = Upsampler(config)
        self.first = Dense(inputs, width)
        self.conv = nn.Conv1d(width, count * gates, self.taps, bias=config.bias)
        self.aux = nn.Linear(config.num_mel_bins, count * gates, bias=False)
        self.out = nn.Linear(gates // 2, count * width, bias=config.bias)
        self.skip = nn.Linear(gates // 2, count * skips, bias=config.bias)
        self.hidden, self.last = Dense(skips, skips), Dense(skips, 1)
        for layer in (self.conv, self.aux, self.out, self.skip):
            init_xavier(layer, stacked=count)
        for layer in (self.first, self.hidden, self.last):
            init_xavier(layer)
        self.fused: bool | None = None  # the Triton kernels; None: where the device suits them

    def by_layer(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (len(self.dilations), -1))

    def drops_out(self, timeline: Timeline) -> bool:
        """Never in a stream, which carries no gradients and must keep the same state from chunk to chunk."""
        return self.training and self.dropout > 0 and timeline.is_whole

    def _layer_weights(self, timeline: Timeline) -> list[LayerWeights]:
        """Each layer's weights, with the constants of `gate` and of the residual sum folded in."""
        stacked = self.conv.weight, self.conv.bias, self.aux.weight, self.out.weight, self.out.bias, self.skip.weight
        columns = ([None] * len(self.dilations) if one is None else self.by_layer(one) for one in stacked)
        layers, gain = [], 1 if timeline.is_graph else 2  # a graph takes the tanh itself
        for index, (dilation, conv, bias, aux, out, out_bias, skip) in enumerate(
            zip(self.dilations, *columns, strict=True)
        ):
            # The signal grows by what each sum should have shrunk it, and is scaled back only now and then.
            before, after = (HALF_ROOT ** -(at % RESCALE_EVERY) for at in (index, index + 1))
            aux = F.pad(aux, (0, 1)) if bias is None else torch.cat([aux, bias[:, None]], 1)
            kernels = [as_kernel(half * (k / before)) for half, k in zip(conv.chunk(2), (gain, 1), strict=True)]
            projections = [half * k for half, k in zip(aux.chunk(2), (gain, 1), strict=True)]
            out, out_bias = out * (gain * HALF_ROOT * after), None if out_bias is None else out_bias * HALF_ROOT * after
            carry = 1.0 if (index + 1) % RESCALE_EVERY else HALF_ROOT**RESCALE_EVERY
            layers.append(LayerWeights(dilation, kernels, projections, out, out_bias, skip * gain, carry))
        by_points = isinstance(timeline, GraphStream) and saves_time_in_a_graph(layers[0].kernels[0])
        return list(_without_biases(layers)) if by_points else layers

    def _convolved(self, x: Tensor, weights: LayerWeights, timeline: Timeline) -> tuple[Iterable[Tensor], Tensor]:
        """`x` through both kernels, and `x` in line with that."""
        (left, right), padding = reach(self.taps, weights.dilation, self.causal), 0
        if isinstance(timeline, GraphStream) and self.taps > 1:
            return timeline.convolve_around(x, weights.kernels, weights.dilation, (left, right), weights.silence)
        if self.drops_out(timeline):
            wide = timeline.pad(F.dropout(x, self.dropout), left, right)
        elif timeline.is_whole and left == right:
            wide, padding = x, left
        else:
            wide, x = timeline.around(x, left, right)
        return convolve_each(wide, weights.kernels, weights.dilation, padding), x

    def _layer(
        self, x: Tensor, skips: Tensor | None, condition: Adder, weights: LayerWeights, timeline: Timeline
    ) -> tuple[Tensor, Tensor]:
        lag, (sums, x) = timeline.lag, self._convolved(x, weights, timeline)
        a, b = itertools.starmap(condition, zip(sums, weights.projections, strict=True))
        z = a.tanh() * b.sigmoid() if timeline.is_graph else gate(a, b)
        if skips is None:
            skips = convolve(z, weights.skip).float()
        else:
            skips = add_projection(timeline.align(skips, lag), z, weights.skip)
        return convolve(z, weights.out, weights.out_bias).add_(x, alpha=weights.carry), skips

    def _run_layers(self, x: Tensor, conditioning: Conditioning, timeline: Timeline) -> Tensor:
        layers = timeline.once(self, lambda: self._layer_weights(timeline))
        reaches = (timeline.delay_of(reach(self.taps, layer.dilation, self.causal)[1]) for layer in layers)
        delays, skips = list(itertools.accumulate(reaches)), None
        for weights, condition in zip(layers, conditioning.adders(delays, timeline), strict=True):
            x, skips = self._layer(x, skips, condition, weights, timeline)
        assert skips is not None
        return skips

    def skips(self, signal: Tensor, conditioning: Conditioning, timeline: Timeline) -> Tensor:
        kernels = kernels_for("fused_stack", self.fused, signal)
        if kernels and kernels.supports(self, conditioning, timeline):
            return kernels.run_layers(self, signal, conditioning, timeline)
        x = self.first(signal)
        if not (x.is_cpu and self.training and timeline.is_whole and len(x) > 1):
            return self._run_layers(x, conditioning, timeline)
        rows = [Conditioning(features, conditioning.basis) for features in conditioning.features.split(1)]
        # One crop's signals are small enough for the allocator to reuse.
        return torch.cat([self._run_layers(*crop, timeline) for crop in zip(x.split(1), rows, strict=True)])

    def forward(self, signal: Tensor, mel: Tensor, timeline: Timeline) -> Tensor:
        """`signal` [batch, samples, inputs] and normalised `mel`, at the same lag -> [batch, samples, 1]."""
        lag, conditioning = timeline.lag, self.upsampler(mel, timeline)
        skips = self.skips(timeline.align(signal, lag), conditioning, timeline)
        # Rounding these sums to 16 bits would put a floor of noise under the quiet bands.
        with full_precision(skips):
            x = skips if self.skip.bias is None else skips + self.by_layer(self.skip.bias).float().sum(0)
            x = x * len(self.dilations) ** -0.5
            for layer in (self.hidden, self.last):
                x = convolve(F.relu(x), layer.weight.float(), layer.bias.float())
        return x
