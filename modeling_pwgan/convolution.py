"""Convolutions of time-major signals, [batch, steps, channels], each by the route that is fastest for it."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .toom_cook import BLAS_KEEPS_PACE, Once, convolve_by_points, saves_time

HAS_ONEDNN = torch.backends.mkldnn.is_available()
GRADIENT_BLOCK_STEPS = 2048
ONEDNN_MIN_ROWS, ONEDNN_MIN_PRODUCTS = 32, 500_000  # below these its set-up costs more than it saves


def as_kernel(weight: Tensor) -> Tensor:
    """[out, in, taps] -> what `convolve` takes: a matrix for one tap, else a channels-last 2-D kernel."""
    if weight.dim() == 2 or weight.shape[2] == 1:
        return weight.flatten(1)
    return weight[:, :, None].contiguous(memory_format=torch.channels_last)


def _as_image(x: Tensor) -> Tensor:
    return x.contiguous()[:, None].permute(0, 3, 1, 2)


def _as_signal(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(1)


def _taps_first(depthwise: Tensor) -> Tensor:
    return depthwise.permute(1, 3, 2, 0).contiguous()


def _cast_for(x: Tensor, kernel: Tensor) -> Tensor:
    return x if x.dtype == kernel.dtype or torch.is_autocast_enabled(x.device.type) else x.to(kernel.dtype)


def _suits_onednn(x: Tensor) -> bool:
    """torch hands small and one-tap kernels to BLAS, which runs at half oneDNN's speed on AMD with AVX-512."""
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return HAS_ONEDNN and plain and not torch.jit.is_tracing()


def is_lighter_than(x: Tensor, weight: Tensor) -> bool:
    """Whether a CPU would spend longer rearranging this transposed convolution's weight than its signals."""
    plain = _suits_onednn(x) and weight.dtype == x.dtype and not torch.is_grad_enabled()
    return plain and x.shape[0] * x.shape[1] <= len(weight)


def _onednn(x: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, groups: int, padding: int = 0) -> Tensor:
    return _as_signal(torch.mkldnn_convolution(_as_image(x), kernel, bias, (0, padding), (1, 1), (1, dilation), groups))


class _OneDnnWithGradients(torch.autograd.Function):
    """The kernel's gradient is summed over blocks of steps: on one long row, oneDNN's is five times slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, groups: int) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, kernel)
        ctx.options = x.shape, dilation, groups
        return _onednn(x, kernel, bias, dilation, groups).detach()  # no longer a view, so it may be changed in place

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, kernel), (shape, dilation, groups), (needs_x, needs_kernel, needs_bias, *_) = (
            ctx.saved_tensors,
            ctx.options,
            ctx.needs_input_grad,
        )

        def gradients(dy: Tensor, x: Tensor, *wanted: bool) -> Any:
            # A dilation along the image's single row changes nothing, but keeps torch from choosing BLAS.
            layout = (1, 1), (0, 0), (2, dilation), False, (0, 0), groups
            return torch.ops.aten.convolution_backward(
                _as_image(dy), _as_image(x), kernel, kernel.shape[:1], *layout, wanted
            )

        x = dy.new_empty(shape) if x is None else x  # its own gradient needs only its shape
        dy, spare, dkernel, dbias = dy.contiguous(), x.shape[1] - dy.shape[1], None, None
        if needs_kernel or needs_bias:
            starts = range(0, dy.shape[1], size := GRADIENT_BLOCK_STEPS)
            parts = [
                gradients(dy[:, at : at + size], x[:, at : at + size + spare], False, True, needs_bias) for at in starts
            ]
            dkernel, dbias = sum(part[1] for part in parts), sum(part[2] for part in parts) if needs_bias else None
        return _as_signal(gradients(dy, x, True, False, False)[0]) if needs_x else None, dkernel, dbias, None, None


def convolve(
    x: Tensor, kernel: Tensor, bias: Tensor | None = None, dilation: int = 1, groups: int = 1, once: Once | None = None
) -> Tensor:
    """Unpadded convolution. Time-major memory is channels-last, so the fast 2-D kernels need no copy."""
    if BLAS_KEEPS_PACE and kernel.dim() == 2 and x.dtype == kernel.dtype:
        return F.linear(x, kernel, bias)
    if groups > 1 and x.is_cpu and (torch.is_autocast_enabled("cpu") or kernel.dtype != torch.float32):
        with torch.autocast("cpu", enabled=False):  # oneDNN can hang in 16 bits
            return convolve(x, kernel.float(), None if bias is None else bias.float(), dilation, groups).to(
                kernel.dtype
            )
    if _suits_onednn(x := _cast_for(x, kernel)):
        if saves_time(x, kernel, dilation, 0):
            return convolve_by_points(x, [kernel], bias, dilation, 0, once)[0]
        rows = x.shape[0] * x.shape[1]
        if rows < 2 * ONEDNN_MIN_ROWS and groups == x.shape[2] == len(kernel) > 1 and bias is not None:  # depthwise
            by_tap = x.unfold(1, x.shape[1] - (kernel.shape[3] - 1) * dilation, dilation).mT
            taps = once(kernel, lambda: _taps_first(kernel)) if once else _taps_first(kernel)
            return (by_tap * taps).sum(1).add_(bias)
        if rows >= ONEDNN_MIN_ROWS and (kernel.dim() == 4 or rows * kernel.numel() >= ONEDNN_MIN_PRODUCTS):
            run = _OneDnnWithGradients.apply if torch.is_grad_enabled() else _onednn
            return run(x, kernel[:, :, None, None] if kernel.dim() == 2 else kernel, bias, dilation, groups)
    if kernel.dim() == 2:
        return F.linear(x, kernel, bias)
    return _as_signal(F.conv2d(_as_image(x), kernel, bias, dilation=(1, dilation), groups=groups))


def convolve_padded(x: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, padding: int) -> Tensor:
    """With that many zeros on each side. oneDNN, cuDNN and ONNX Runtime add them for free, without a copy of `x`."""
    if not x.is_cpu or torch.jit.is_tracing():
        return _as_signal(F.conv2d(_as_image(_cast_for(x, kernel)), kernel, bias, 1, (0, padding), (1, dilation)))
    if _suits_onednn(x) and x.dtype == kernel.dtype:
        if saves_time(x, kernel, dilation, padding):
            return convolve_by_points(x, [kernel], bias, dilation, padding)[0]
        if not torch.is_grad_enabled():
            return _onednn(x, kernel, bias, dilation, 1, padding)
    return convolve(F.pad(x, (0, 0, padding, padding)), kernel, bias, dilation)


def add_projection(y: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    """Adds to `y` in place, which leaves no holes between the tensors that autograd keeps."""
    if BLAS_KEEPS_PACE and _suits_onednn(x) and y.dtype == matrix.dtype == x.dtype:
        return y.baddbmm_(x, matrix.t().expand(len(x), -1, -1))
    return convolve(x, matrix) + y if torch.jit.is_tracing() else y.add_(convolve(x, matrix))


def convolve_each(x: Tensor, kernels: list[Tensor], dilation: int, padding: int) -> Iterable[Tensor]:
    """Several kernels of one shape, which share part of the work, with that many zeros on each side of `x`."""
    if _suits_onednn(x) and x.dtype == kernels[0].dtype and saves_time(x, kernels[0], dilation, padding):
        return convolve_by_points(x, kernels, None, dilation, padding)
    wide = F.pad(x, (0, 0, padding, padding)) if padding else x
    return (convolve(wide, kernel, None, dilation) for kernel in kernels)


def convolve_image(x: Tensor, kernel: Tensor, bias: Tensor, dilation: int) -> Tensor:
    """[batch, steps, bins, channels], unpadded and dilated in time, and padded with zeros along the bins."""
    image, padding = x.to(kernel.dtype).permute(0, 3, 1, 2), (0, int(kernel.shape[3]) // 2)
    if _suits_onednn(image) and not torch.is_grad_enabled():
        return torch.mkldnn_convolution(image, kernel, bias, padding, (1, 1), (dilation, 1), 1).permute(0, 2, 3, 1)
    return F.conv2d(image, kernel, bias, 1, padding, (dilation, 1)).permute(0, 2, 3, 1)
