"""Time-major layers that the generators share. Signals are [batch, steps, channels]."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .convolution import as_kernel, convolve, convolve_padded, is_lighter_than
from .timeline import Edge, Timeline

ONEDNN_MIN_VALUES = 1 << 13


def reach(taps: int, dilation: int, causal: bool) -> tuple[int, int]:
    """Steps that a length-preserving convolution reads to the left and to the right."""
    span = (taps - 1) * dilation
    return (span, 0) if causal else (span // 2, span // 2)


def repeat_steps(x: Tensor, times: int) -> Tensor:
    return x if times == 1 else x[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)


def full_precision(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    device = like.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else contextlib.nullcontext()


def gelu(x: Tensor) -> Tensor:
    """May overwrite `x`."""
    if x.requires_grad or torch.jit.is_tracing():
        return F.gelu(x)
    # torch hands contiguous tensors to oneDNN, whose set-up takes longer than a few frames do.
    torch.ops.aten.gelu_.default(x.mT if x.numel() < ONEDNN_MIN_VALUES else x)
    return x


class Dense(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return convolve(input, self.weight, self.bias)


class Conv(nn.Conv1d):
    """A length-preserving convolution."""

    def __init__(
        self, inputs: int, outputs: int, taps: int, edge: Edge = "zeros", causal: bool = False, **options: Any
    ) -> None:
        super().__init__(inputs, outputs, taps, **options)
        self.edge, self.reach = edge, reach(taps, self.dilation[0], causal)

    def kernel(self, timeline: Timeline) -> Tensor:
        return timeline.once(self, lambda: as_kernel(self.weight))

    def unpadded(self, x: Tensor, timeline: Timeline) -> Tensor:
        return timeline.convolve(x, self.kernel(timeline), self.bias, self.dilation[0], self.groups)

    def forward(self, x: Tensor, timeline: Timeline) -> Tensor:  # type: ignore[override]
        if timeline.is_whole and self.edge == "zeros" and self.reach[0] == self.reach[1] > 0 and self.groups == 1:
            return convolve_padded(x, self.kernel(timeline), self.bias, self.dilation[0], self.reach[1])
        return self.unpadded(timeline.pad(x, *self.reach, self.edge) if any(self.reach) else x, timeline)


def upsample(
    x: Tensor, timeline: Timeline, kernel: Tensor, stride: int, crop: int, bias: Tensor | None = None
) -> Tensor:
    """A transposed convolution, as a plain one that computes `stride` steps at a time."""
    taps = int(kernel.shape[-1]) if kernel.dim() == 4 else 1
    ahead = -(-crop // stride)
    y = timeline.convolve(timeline.pad(x, taps - 1, ahead), kernel, bias, 1)
    y = y.reshape(timeline.batch_of(y), -1, int(kernel.shape[0]) // stride)
    return y[:, crop : crop - ahead * stride or None]


def polyphase_kernel(weight: Tensor, stride: int) -> Tensor:
    """A transposed convolution's [in, out, taps] -> the kernel that `upsample` takes."""
    whole = F.pad(weight, (0, spare)) if (spare := -weight.shape[2] % stride) else weight
    taps = whole.flatten(1).t().contiguous().unflatten(0, whole.shape[1:]).transpose(0, 1).split(stride)
    return as_kernel(torch.stack(taps[::-1], 2).flatten(0, 1).transpose(1, 2))


class Upsample(nn.ConvTranspose1d):
    """A transposed convolution that gives exactly `stride` steps for each one."""

    def __init__(self, inputs: int, outputs: int, stride: int, taps: int | None = None, bias: bool = True) -> None:
        super().__init__(inputs, outputs, taps or 2 * stride, stride, bias=bias)

    def forward(self, x: Tensor, timeline: Timeline) -> Tensor:  # type: ignore[override]
        stride, crop = self.stride[0], (self.kernel_size[0] - self.stride[0] + 1) // 2
        if timeline.is_whole and not timeline.is_graph and is_lighter_than(x, self.weight):
            y = F.conv_transpose1d(x.mT, self.weight, self.bias, stride)
            return y[..., crop : crop + x.shape[1] * stride].mT.contiguous()
        kernel = timeline.once(self, lambda: polyphase_kernel(self.weight, stride))
        bias = timeline.once((self, "bias"), lambda: None if self.bias is None else self.bias.repeat(stride))
        return upsample(x, timeline, kernel, stride, crop, bias)


class ConvNeXtBlock(nn.Module):
    def __init__(
        self, width: int, inner: int, taps: int, dilation: int = 1, eps: float = 1e-5, gain: float | None = None
    ) -> None:
        super().__init__()
        self.mix = Conv(width, width, taps, dilation=dilation, groups=width)
        self.norm = nn.LayerNorm(width, eps=eps)
        self.up, self.down = Dense(width, inner), Dense(inner, width)
        self.gain = None if gain is None else nn.Parameter(torch.full((width,), gain))

    def forward(self, x: Tensor, timeline: Timeline) -> Tensor:
        wide, x = timeline.around(x, *self.mix.reach)
        y = self.down(gelu(self.up(self.norm(self.mix.unpadded(wide, timeline)))))
        return x + y if self.gain is None else torch.addcmul(x, y, self.gain)


def init_convolutions(module: nn.Module, std: float) -> None:
    """Small normal weights, as the GAN vocoders start from."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d | nn.Linear):
            nn.init.normal_(layer.weight, std=std)


def init_xavier(layer: nn.Conv1d | nn.Conv2d | nn.Linear, stacked: int = 1) -> None:
    """The recipe's initialisation, for a layer that may hold `stacked` layers' weights."""
    fan = layer.weight[0].numel() + layer.weight[:, 0].numel() // stacked
    nn.init.uniform_(layer.weight, -((6 / fan) ** 0.5), (6 / fan) ** 0.5)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


ACTIVATIONS: dict[str, type[nn.Module]] = {
    kind.__name__.lower(): kind for kind in (nn.LeakyReLU, nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)
}


def activation(name: str, params: dict[str, float]) -> nn.Module:
    if name.lower() not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}; choose from {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name.lower()](**params)
