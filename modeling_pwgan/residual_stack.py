"""Parallel WaveGAN's gated, dilated residual layers."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .conditioning import Conditioning, Upsampler
from .configuration_pwgan import PWGanConfig
from .layers import Dense, as_kernel, convolve, init_xavier, reach
from .timeline import Timeline

HALF_ROOT = math.sqrt(0.5)


class LayerWeights(NamedTuple):
    dilation: int
    conv: Tensor
    conv_bias: Tensor | None
    aux: Tensor
    out: Tensor
    out_bias: Tensor | None
    skip: Tensor


@functools.cache
def triton_kernels() -> Any:
    """The fused kernels, or None without Triton or in a model folder's copy of this code, which leaves them out."""
    found = importlib.util.find_spec("triton") and importlib.util.find_spec(".fused_stack", __package__)
    return importlib.import_module(".fused_stack", __package__) if found else None


def gate(x: Tensor) -> Tensor:
    """tanh of the first half times the sigmoid of the second. The first half arrives doubled."""
    # tanh(a) / 2 = sigmoid(2a) - 1/2, and torch's tanh is ten times slower than its sigmoid on AMD processors.
    a, b = x.float().sigmoid_().split(int(x.shape[2]) // 2, 2)  # 16 bits are too coarse for that difference
    if x.requires_grad or torch.jit.is_tracing():
        return ((a - 0.5) * b).to(x.dtype)
    return torch.mul(a.sub_(0.5), b, out=x.new_empty(a.shape))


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
        self.fused = False  # the Triton kernels; see docs/performance.md

    def by_layer(self, weight: Tensor) -> Tensor:
        return weight.unflatten(0, (len(self.dilations), -1))

    def _layer_weights(self) -> list[LayerWeights]:
        """Each layer's weights, with the constants of `gate` and of the residual sum folded in."""
        count, conv = len(self.dilations), self.by_layer(self.conv.weight)
        double = conv.new_ones(conv.shape[1])
        double[: len(double) // 2] = 2

        def biases(bias: Tensor | None, factor: Tensor | float) -> Any:
            return [None] * count if bias is None else self.by_layer(bias) * factor

        return list(
            map(
                LayerWeights,
                self.dilations,
                map(as_kernel, conv * double[:, None, None]),
                biases(self.conv.bias, double),
                self.by_layer(self.aux.weight) * double[:, None],
                self.by_layer(self.out.weight) * (2 * HALF_ROOT),
                biases(self.out.bias, HALF_ROOT),
                self.by_layer(self.skip.weight) * 2,
            )
        )

    def _layer(
        self,
        x: Tensor,
        skips: Tensor | None,
        condition: Callable[[Tensor], Tensor],
        weights: LayerWeights,
        timeline: Timeline,
    ) -> tuple[Tensor, Tensor]:
        lag, (left, right) = timeline.lag, reach(self.taps, weights.dilation, self.causal)
        if self.training and self.dropout:
            wide = timeline.pad(F.dropout(x, self.dropout), left, right)
            x = timeline.align(x, lag)
        else:
            wide, x = timeline.around(x, left, right)
        z = gate(condition(convolve(wide, weights.conv, weights.conv_bias, weights.dilation)))
        skip = convolve(z, weights.skip)
        x = convolve(z, weights.out, weights.out_bias).add_(x, alpha=HALF_ROOT)
        return x, skip if skips is None else skip.add_(timeline.align(skips, lag))

    def _run_layers(self, x: Tensor, conditioning: Conditioning, timeline: Timeline) -> Tensor:
        hop, features, basis = timeline.hop, conditioning.features, conditioning.basis
        layers = timeline.once(self, self._layer_weights)
        delays = [timeline.delay_of(reach(self.taps, layer.dilation, self.causal)[1]) for layer in layers]
        past = -(-sum(delays) // hop)  # frames of conditioning that the last layer trails by
        if basis is None:
            features = timeline.with_past(features, past * hop)
        else:
            taps = int(basis.shape[2])
            windows = torch.stack([features[:, tap : tap - taps + 1 or None] for tap in range(taps)], 2)
            features = timeline.with_past(windows.flatten(2), past).reshape(x.shape[0], -1, taps, int(windows.shape[3]))
            basis = timeline.with_past(basis, past * hop).reshape(1, -1, hop, taps)

        def conditioned(aux: Tensor, delay: int, y: Tensor) -> Tensor:
            if basis is None:
                return y.add_(convolve(features[:, past * hop - delay : -delay or None], aux))
            frames, gates = slice(past + -delay // hop, -(delay // hop) or None), int(y.shape[2])
            projected = convolve(features[:, frames].flatten(1, 2), aux).reshape(y.shape[0], -1, taps, gates)
            if delay % hop or len(y) > 1 or y.requires_grad or y.dtype != basis.dtype or torch.jit.is_tracing():
                return y.add_((basis[:, frames] @ projected).flatten(1, 2)[:, -delay % hop : -(delay % hop) or None])
            y.view(-1, hop, gates).baddbmm_(basis[0, frames], projected[0])
            return y

        skips, delay = None, 0
        for weights, added in zip(layers, delays, strict=True):
            delay += added
            x, skips = self._layer(x, skips, functools.partial(conditioned, weights.aux, delay), weights, timeline)
        assert skips is not None
        return skips

    def _skips(self, signal: Tensor, conditioning: Conditioning, timeline: Timeline) -> Tensor:
        kernels = triton_kernels() if self.fused else None
        if kernels and kernels.supports(self, conditioning, timeline.hop):
            return kernels.run_layers(self, signal, conditioning, timeline)
        x = self.first(signal)
        if not (x.is_cpu and x.requires_grad and len(x) > 1):
            return self._run_layers(x, conditioning, timeline)
        # Training on a CPU: one crop at a time, recomputed for the backward pass, is both smaller and faster.
        timeline.once(self, self._layer_weights)
        rows = [Conditioning(features, conditioning.basis) for features in conditioning.features.split(1)]
        crops = zip(x.split(1), rows, strict=True)
        return torch.cat([checkpoint(self._run_layers, *crop, timeline, use_reentrant=False) for crop in crops])

    def forward(self, signal: Tensor, mel: Tensor, timeline: Timeline) -> Tensor:
        """`signal` [batch, samples, inputs] and normalised `mel`, at the same lag -> [batch, samples, 1]."""
        lag, conditioning = timeline.lag, self.upsampler(mel, timeline)
        skips = self._skips(timeline.align(signal, lag), conditioning, timeline)
        if self.skip.bias is not None:
            skips = skips + self.by_layer(self.skip.bias).sum(0)
        return self.last(F.relu(self.hidden(F.relu(skips * len(self.dilations) ** -0.5)))).float()
