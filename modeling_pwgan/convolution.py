"""Convolutions of time-major signals, [batch, steps, channels], each by the route that is fastest for it."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .onednn import as_image, as_signal, convolve_in_onednn, suits_onednn
from .toom_cook import BLAS_KEEPS_PACE, Once, convolve_by_points, saves_time

ONEDNN_MIN_ROWS, ONEDNN_MIN_PRODUCTS = 32, 500_000  # below these its set-up costs more than it saves


def as_kernel(weight: Tensor) -> Tensor:
    """[out, in, taps] -> what `convolve` takes: a matrix for one tap, else a channels-last 2-D kernel."""
    if weight.dim() == 2 or weight.shape[2] == 1:
        return weight.flatten(1)
    return weight[:, :, None].contiguous(memory_format=torch.channels_last)


def _taps_first(depthwise: Tensor) -> Tensor:
    return depthwise.permute(1, 3, 2, 0).contiguous()


def _cast_for(x: Tensor, kernel: Tensor) -> Tensor:
    return x if x.dtype == kernel.dtype or torch.is_autocast_enabled(x.device.type) else x.to(kernel.dtype)


def is_lighter_than(x: Tensor, weight: Tensor) -> bool:
    """Whether a CPU would spend longer rearranging this transposed convolution's weight than its signals."""
    plain = suits_onednn(x) and weight.dtype == x.dtype and not torch.is_grad_enabled()
    return plain and x.shape[0] * x.shape[1] <= len(weight)


def _route(x: Tensor, kernel: Tensor, dilation: int, padding: int) -> Callable[..., Sequence[Tensor]]:
    return convolve_by_points if saves_time(x, kernel, dilation, padding) else convolve_in_onednn


def convolve(
    x: Tensor, kernel: Tensor, bias: Tensor | None = None, dilation: int = 1, groups: int = 1, once: Once | None = None
) -> Tensor:
    """Unpadded convolution."""
    if BLAS_KEEPS_PACE and kernel.dim() == 2 and x.dtype == kernel.dtype:
        return F.linear(x, kernel, bias)
    if groups > 1 and x.is_cpu and (torch.is_autocast_enabled("cpu") or kernel.dtype != torch.float32):
        with torch.autocast("cpu", enabled=False):  # oneDNN can hang in 16 bits
            return convolve(x, kernel.float(), None if bias is None else bias.float(), dilation, groups).to(
                kernel.dtype
            )
    if suits_onednn(x := _cast_for(x, kernel)):
        if saves_time(x, kernel, dilation, 0):
            return convolve_by_points(x, [kernel], bias, dilation, 0, once)[0]
        rows = x.shape[0] * x.shape[1]
        if rows < 2 * ONEDNN_MIN_ROWS and groups == x.shape[2] == len(kernel) > 1 and bias is not None:  # depthwise
            by_tap = x.unfold(1, x.shape[1] - (kernel.shape[3] - 1) * dilation, dilation).mT
            taps = once(kernel, lambda: _taps_first(kernel)) if once else _taps_first(kernel)
            return (by_tap * taps).sum(1).add_(bias)
        if rows >= ONEDNN_MIN_ROWS and (kernel.dim() == 4 or rows * kernel.numel() >= ONEDNN_MIN_PRODUCTS):
            return convolve_in_onednn(x, [kernel], bias, dilation, 0)[0]
    if kernel.dim() == 2:
        return F.linear(x, kernel, bias)
    return as_signal(F.conv2d(as_image(x), kernel, bias, dilation=(1, dilation), groups=groups))


def convolve_padded(x: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, padding: int) -> Tensor:
    """With that many zeros on each side. oneDNN, cuDNN and ONNX Runtime add them for free, without a copy of `x`."""
    if not x.is_cpu or torch.jit.is_tracing():
        return as_signal(F.conv2d(as_image(_cast_for(x, kernel)), kernel, bias, 1, (0, padding), (1, dilation)))
    if suits_onednn(x) and x.dtype == kernel.dtype:
        return _route(x, kernel, dilation, padding)(x, [kernel], bias, dilation, padding)[0]
    return convolve(F.pad(x, (0, 0, padding, padding)), kernel, bias, dilation)


def add_projection(y: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    """Adds to `y` in place, which leaves no holes between the tensors that autograd keeps."""
    if BLAS_KEEPS_PACE and suits_onednn(x) and y.dtype == matrix.dtype == x.dtype:
        return y.baddbmm_(x, matrix.t().expand(len(x), -1, -1))
    return convolve(x, matrix) + y if torch.jit.is_tracing() else y.add_(convolve(x, matrix))


def convolve_each(x: Tensor, kernels: list[Tensor], dilation: int, padding: int) -> Iterable[Tensor]:
    """Several kernels of one shape, which share part of the work, with that many zeros on each side of `x`."""
    if suits_onednn(x) and x.dtype == kernels[0].dtype and x.shape[1] >= ONEDNN_MIN_ROWS:
        return _route(x, kernels[0], dilation, padding)(x, kernels, None, dilation, padding)
    wide = F.pad(x, (0, 0, padding, padding)) if padding else x
    return (convolve(wide, kernel, None, dilation) for kernel in kernels)


def convolve_image(x: Tensor, kernel: Tensor, bias: Tensor, dilation: int) -> Tensor:
    """[batch, steps, bins, channels], unpadded and dilated in time, and padded with zeros along the bins."""
    image, padding = x.to(kernel.dtype).permute(0, 3, 1, 2), (0, int(kernel.shape[3]) // 2)
    if suits_onednn(image) and not torch.is_grad_enabled():
        return torch.mkldnn_convolution(image, kernel, bias, padding, (1, 1), (dilation, 1), 1).permute(0, 2, 3, 1)
    return F.conv2d(image, kernel, bias, 1, padding, (dilation, 1)).permute(0, 2, 3, 1)
