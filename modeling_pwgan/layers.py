"""Time-major layers that the generators share. Signals are [batch, steps, channels]."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .timeline import Edge, Timeline

ONEDNN_MIN_ROWS = 96  # below this its set-up costs more than it saves


def as_kernel(weight: Tensor) -> Tensor:
    """[out, in, taps] -> what `convolve` takes: a matrix for one tap, else a channels-last 2-D kernel."""
    if weight.dim() == 2 or weight.shape[2] == 1:
        return weight.flatten(1)
    return weight[:, :, None].contiguous(memory_format=torch.channels_last)


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None = None, dilation: int = 1, groups: int = 1) -> Tensor:
    """Unpadded convolution. Time-major memory is channels-last, so the fast 2-D kernels need no copy."""
    if x.dtype != kernel.dtype and not torch.is_autocast_enabled(x.device.type):
        x = x.to(kernel.dtype)
    # torch hands small and one-tap kernels to BLAS, which runs at under half oneDNN's speed on AMD processors.
    onednn = (
        x.is_cpu
        and not torch.jit.is_tracing()
        and x.shape[0] * x.shape[1] >= ONEDNN_MIN_ROWS
        and kernel.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
    )
    if kernel.dim() == 2:
        if not onednn:
            return F.linear(x, kernel, bias)
        kernel = kernel[:, :, None, None]
    image = x.contiguous()[:, None].permute(0, 3, 1, 2)
    if onednn:
        image = torch.mkldnn_convolution(image, kernel, bias, (0, 0), (1, 1), (1, dilation), groups)
    else:
        image = F.conv2d(image, kernel, bias, dilation=(1, dilation), groups=groups)
    return image.permute(0, 2, 3, 1).flatten(1, 2)


def reach(taps: int, dilation: int, causal: bool) -> tuple[int, int]:
    """Steps that a length-preserving convolution reads to the left and to the right."""
    span = (taps - 1) * dilation
    return (span, 0) if causal else (span // 2, span // 2)


def repeat_steps(x: Tensor, times: int) -> Tensor:
    return x if times == 1 else x[:, :, None].expand(-1, -1, times, -1).flatten(1, 2)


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

    def unpadded(self, x: Tensor, timeline: Timeline) -> Tensor:
        kernel = timeline.once(self, lambda: as_kernel(self.weight))
        return convolve(x, kernel, self.bias, self.dilation[0], self.groups)

    def forward(self, x: Tensor, timeline: Timeline) -> Tensor:  # type: ignore[override]
        return self.unpadded(timeline.pad(x, *self.reach, self.edge) if any(self.reach) else x, timeline)


def upsample(x: Tensor, timeline: Timeline, kernel: Tensor, stride: int, crop: int) -> Tensor:
    """A transposed convolution, as a plain one that computes `stride` steps at a time."""
    taps = int(kernel.shape[-1]) if kernel.dim() == 4 else 1
    ahead = -(-crop // stride)
    y = convolve(timeline.pad(x, taps - 1, ahead), kernel)
    y = y.reshape(y.shape[0], -1, int(kernel.shape[0]) // stride)
    return y[:, crop : crop - ahead * stride or None]


def polyphase_kernel(weight: Tensor, stride: int) -> Tensor:
    """A transposed convolution's [in, out, taps] -> the kernel that `upsample` takes."""
    phases = F.pad(weight, (0, -weight.shape[2] % stride)).unflatten(2, (-1, stride)).flip(2)
    return as_kernel(phases.permute(3, 1, 0, 2).flatten(0, 1))


class Upsample(nn.ConvTranspose1d):
    """A transposed convolution that gives exactly `stride` steps for each one."""

    def __init__(self, inputs: int, outputs: int, stride: int, taps: int | None = None, bias: bool = True) -> None:
        super().__init__(inputs, outputs, taps or 2 * stride, stride, bias=bias)

    def forward(self, x: Tensor, timeline: Timeline) -> Tensor:  # type: ignore[override]
        stride = self.stride[0]
        kernel = timeline.once(self, lambda: polyphase_kernel(self.weight, stride))
        y = upsample(x, timeline, kernel, stride, (self.kernel_size[0] - stride + 1) // 2)
        return y if self.bias is None else y + self.bias.to(y.dtype)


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
        lag = timeline.lag
        y = self.down(F.gelu(self.up(self.norm(self.mix(x, timeline)))))
        return timeline.align(x, lag) + (y if self.gain is None else y * self.gain)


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
