"""float32 convolutions in oneDNN, called directly: torch's BLAS runs at half its speed on AMD with AVX-512.

Signals are time-major, [batch, steps, channels]. A kernel is a matrix, [out, in], or [out, in, 1, taps].
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

AVAILABLE = torch.backends.mkldnn.is_available()
LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # floats in a vector
MIN_FOLDED_STEPS, OWN_BLOCK_STEPS = 4096, 2048
PRODUCT_STEPS_PER_THREAD = 16384  # oneDNN shares a short product badly
MIN_PRODUCT_STEPS, MIN_PRODUCT_WIDTH, MAX_PRODUCT_TAPS = 4096, 64, 3  # outside these, oneDNN's own gradient keeps pace


def suits_onednn(x: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return AVAILABLE and plain and not torch.jit.is_tracing() and not torch.compiler.is_compiling()


def as_image(x: Tensor) -> Tensor:
    """Time-major memory is channels-last, so the fast 2-D kernels need no copy."""
    return x.contiguous()[:, None].permute(0, 3, 1, 2)


def as_signal(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(1)


def steps_of(x: Tensor, start: int, count: int) -> Tensor:
    """That many rows of [steps, channels], with zeros where they lie outside it."""
    before, rows = min(count, max(0, -start)), x[max(0, start) : max(0, start + count)]
    return rows if len(rows) == count else F.pad(rows, (0, 0, before, count - before - len(rows)))


def _leaves_lanes_idle(x: Tensor, kernel: Tensor, padding: int) -> bool:
    outputs, inputs, _, taps = kernel.shape
    steps, narrow = x.shape[1] + 2 * padding - (taps - 1), 2 * outputs <= LANES and inputs == x.shape[2]
    return narrow and steps >= MIN_FOLDED_STEPS and steps % (LANES // outputs) == 0


def _folded(x: Tensor, kernel: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Several steps at a time, as more output channels, since a vector of outputs costs the same full or not."""
    steps = LANES // len(kernel)
    shifted = torch.cat([F.pad(kernel, (step, steps - 1 - step)) for step in range(steps)])
    bias = None if bias is None else bias.repeat(steps)
    y = torch.mkldnn_convolution(as_image(x), shifted, bias, (0, padding), (1, steps), (1, 1), 1)
    return as_signal(y).reshape(len(x), -1, len(kernel))


def _run(x: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, padding: int) -> Tensor:
    if kernel.dim() == 2:
        return torch.ops.mkldnn._linear_pointwise.default(x, kernel, bias, "none", [], "")
    if dilation == 1 and _leaves_lanes_idle(x, kernel, padding):
        return _folded(x, kernel, bias, padding)
    layout = (0, padding), (1, 1), (1, dilation), x.shape[2] // kernel.shape[1]
    return as_signal(torch.mkldnn_convolution(as_image(x), kernel, bias, *layout))


def _transposed(rows: Tensor) -> Tensor:
    """A channel shuffle is the one transposing copy that torch vectorises."""
    return F.channel_shuffle(as_image(rows.reshape(1, 1, -1)), len(rows)).view(-1, len(rows))


def _gradients_by_products(x: Tensor, dys: Sequence[Tensor], taps: int, dilation: int, padding: int) -> Tensor:
    """[kernels, out, in, taps]. On long, wide signals, oneDNN's own gradient takes up to twice as long."""
    totals = x.new_zeros(len(dys), taps, x.shape[2], dys[0].shape[2])
    first, last = (taps - 1) * dilation - padding, dys[0].shape[1] - padding  # between them, no tap needs a padded copy
    inner = range(first, last, PRODUCT_STEPS_PER_THREAD * torch.get_num_threads())
    borders = sorted({min(max(0, step), x.shape[1]) for step in (0, *inner, last, x.shape[1])})
    for row, (start, end) in itertools.product(range(len(x)), itertools.pairwise(borders)):
        block = _transposed(x[row, start:end])[None]
        for (index, dy), tap in itertools.product(enumerate(dys), range(taps)):
            late = steps_of(dy[row], start + padding - tap * dilation, end - start)
            totals[index, tap].add_(convolve_in_onednn(block, [late.t()])[0][0])
    return totals.permute(0, 3, 2, 1)


def _own_gradient(x: Tensor, dy: Tensor, kernel: Tensor, dilation: int, padding: int) -> Tensor:
    """Summed over blocks of steps: on one long row, it is five times slower."""
    wide, size = F.pad(x, (0, 0, padding, padding)) if padding else x, OWN_BLOCK_STEPS
    span, groups = wide.shape[1] - dy.shape[1], x.shape[2] // kernel.shape[1]
    layout = None, (1, 1), (0, 0), (2, dilation), False, (0, 0), groups, (False, True, False)  # 2: keeps BLAS out
    blocks = ((dy[:, at : at + size], wide[:, at : at + size + span]) for at in range(0, dy.shape[1], size))
    parts = (torch.ops.aten.convolution_backward(*map(as_image, block), kernel, *layout)[1] for block in blocks)
    return functools.reduce(Tensor.add_, parts)


def _kernel_gradients(
    x: Tensor, dys: Sequence[Tensor], kernels: Sequence[Tensor], dilation: int, padding: int
) -> Iterable[Tensor]:
    if kernels[0].dim() == 2:
        x, *rows = (one.flatten(0, 1)[None] for one in (x, *dys))
        return _gradients_by_products(x, rows, 1, 1, 0)[..., 0].unbind()
    outputs, inputs, _, taps = kernels[0].shape
    wide = inputs == x.shape[2] and min(inputs, outputs) >= MIN_PRODUCT_WIDTH
    if wide and taps <= MAX_PRODUCT_TAPS and dys[0].shape[1] >= MIN_PRODUCT_STEPS:
        return _gradients_by_products(x, dys, taps, dilation, padding)[:, :, :, None].unbind()
    return (_own_gradient(x, dy, kernel, dilation, padding) for dy, kernel in zip(dys, kernels, strict=True))


def _reversed(kernel: Tensor, inputs: int) -> Tensor:
    """The kernel that carries a gradient back to the signal."""
    if kernel.dim() == 2:
        return kernel.t()
    by_group = kernel.unflatten(0, (inputs // kernel.shape[1], -1))
    return by_group.transpose(1, 2).flatten(0, 1).flip(3).contiguous(memory_format=torch.channels_last)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: tuple[int, int], x: Tensor, bias: Tensor | None, *kernels: Tensor) -> Any:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[3:]) else None, *kernels)
        ctx.layout, ctx.shape = layout, x.shape
        return tuple(_run(x, kernel, bias, *layout).detach() for kernel in kernels)  # no views: they change in place

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> Any:
        (x, *kernels), (dilation, padding) = ctx.saved_tensors, ctx.layout
        dys, dx = tuple(dy.contiguous() for dy in dys), None
        if ctx.needs_input_grad[1]:
            back = dilation, ctx.shape[1] + padding - dys[0].shape[1]  # the kernel's span, less the padding
            pairs = ((dy, [_reversed(kernel, ctx.shape[2])]) for dy, kernel in zip(dys, kernels, strict=True))
            dx = functools.reduce(Tensor.add_, (convolve_in_onednn(*pair, None, *back)[0] for pair in pairs))
        dkernels = [None] * len(kernels) if x is None else _kernel_gradients(x, dys, kernels, dilation, padding)
        dbias = sum(dy.sum((0, 1)) for dy in dys) if ctx.needs_input_grad[2] else None
        return None, dx, dbias, *dkernels


def convolve_in_onednn(
    x: Tensor, kernels: Sequence[Tensor], bias: Tensor | None = None, dilation: int = 1, padding: int = 0
) -> Sequence[Tensor]:
    """`x`, with that many zeros on each side, through each of several kernels of one shape."""
    if torch.is_grad_enabled():
        return _WithGradients.apply((dilation, padding), x, bias, *kernels)
    return [_run(x, kernel, bias, dilation, padding) for kernel in kernels]
