"""Wide convolutions with fewer products: evaluate kernel and signal at a few points, multiply, and interpolate."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .gradients import first_order
from .onednn import steps_of

# On AMD with AVX-512, the direct oneDNN kernel can be over twice as fast as the BLAS that this runs on.
HAS_AVX2_ONLY = torch.backends.cpu.get_cpu_capability() == "AVX2"
IS_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
BLAS_KEEPS_PACE = HAS_AVX2_ONLY or IS_INTEL
MIN_STEPS, TAPS, BLOCK_STEPS = 512, range(2, 16), 3072
AT_ONE = 2  # the product at the point 1, which every output takes whole
# Below these the transforms cost more than they save.
MIN_WIDTH_TIMES_TAPS, MIN_WIDTH = 192 if HAS_AVX2_ONLY else 576, 64

type Once = Callable[[Hashable, Callable[[], Tensor]], Tensor]  # a timeline's, so that its tiles share the work


def saves_time(x: Tensor, kernel: Tensor, dilation: int, padding: int) -> bool:
    taps, width = kernel.shape[-1], min(kernel.shape[:2])
    wide = width >= MIN_WIDTH and width * taps >= MIN_WIDTH_TIMES_TAPS and kernel.shape[1] == x.shape[2]
    if not (BLAS_KEEPS_PACE and kernel.dim() == 4 and taps in TAPS and wide):
        return False
    steps = x.shape[1] + 2 * padding - (taps - 1) * dilation
    spare = -steps % (len(transforms(taps)[2]) * dilation)  # computed to fill the last group of tiles
    return steps >= max(MIN_STEPS, 4 * spare)


def frames_in_groups(frames: float, group: int) -> int:
    """About that many frames, in whole groups, so that no layer computes outputs that it drops."""
    return group * max(1, round(frames / group))


def saves_time_in_a_graph(kernel: Tensor) -> bool:
    return kernel.dim() == 4 and int(kernel.shape[3]) in TAPS and min(map(int, kernel.shape[:2])) >= MIN_WIDTH


def _evaluation(coefficients: int, points: int) -> np.ndarray:
    """[products, coefficients]. Past eight, real points lose precision, so the rest lie on the unit circle."""
    powers, real = np.arange(coefficients), [(0, 1), (1, 0), (1, 1), (-1, 1), (0.5, 1), (-0.5, 1), (1, 0.5), (-1, 0.5)]
    if points == len(real):
        return np.array([p**powers * q ** powers[::-1] for p, q in real])
    circle = np.exp(2j * np.pi / (points - 2) * np.outer(np.arange(1, points // 2 - 1), powers))
    # Three real products stand for a complex one, which serves its conjugate too.
    return np.vstack([_evaluation(coefficients, len(real))[:4], circle.real, circle.imag, circle.real + circle.imag])


@functools.cache
def transforms(taps: int) -> tuple[Tensor, ...]:
    """For the signal, [products, window]; for the kernel, [products, taps]; for the result, [outputs, products]."""
    window = 8 if taps <= 3 else 12 + taps // 2 * 2
    outputs = window - taps + 1
    of_kernel, of_result = _evaluation(taps, window), _evaluation(outputs, window).T
    reads = np.add.outer(np.arange(outputs), np.arange(taps)).reshape(-1, 1) == np.arange(window)
    of_signal = np.linalg.lstsq((of_result[:, None] * of_kernel.T).reshape(len(reads), -1), reads.astype(float))[0]
    with torch.inference_mode(False):
        return tuple(torch.from_numpy(one).float().contiguous() for one in (of_signal, of_kernel, of_result))


def _evaluate(transform: Tensor, rows: Tensor, stride: int, dilation: int) -> Tensor:
    """[steps, channels] -> [products, tiles, channels]. With `dilation` steps in each row, taps are neighbours."""
    windows = rows.reshape(-1, dilation * rows.shape[1]).unfold(0, transform.shape[1], stride).mT
    values = torch.bmm(transform.expand(len(windows), -1, -1), windows)
    return values.transpose(0, 1).reshape(len(transform), -1, rows.shape[1])


def _blocks(batch: int, steps: int, group: int) -> Iterator[tuple[int, int, int]]:
    """The row, first step and step count of blocks that stay in cache. Counts are whole groups of tiles."""
    groups = -(-steps // group)
    size = -(-groups // -(-groups * group // max(group, BLOCK_STEPS)))
    for row, first in itertools.product(range(batch), range(0, groups, size)):
        yield row, first * group, min(size, groups - first) * group


class _ByPoints(torch.autograd.Function):
    """The backward pass evaluates the signal again, which costs less than keeping its values."""

    @staticmethod
    def forward(ctx: Any, plan: tuple[int, int, int], x: Tensor, bias: Tensor | None, *weights: Tensor) -> Any:
        taps, dilation, padding = ctx.plan = plan
        (of_signal, _, of_result), span, ctx.shape = transforms(taps), (taps - 1) * dilation, x.shape
        outputs, group, steps = len(of_result), len(of_result) * dilation, x.shape[1] + 2 * padding - span
        results = tuple(x.new_empty(len(x), steps, one.shape[2]) for one in weights)
        for row, start, count in _blocks(len(x), steps, group):
            values = _evaluate(of_signal, steps_of(x[row], start - padding, count + span), outputs, dilation)
            whole, rest = divmod(min(count, steps - start), group)
            for one, result in zip(weights, results, strict=True):
                products, y = torch.bmm(values, one), result[row, start : start + count]
                if bias is not None:
                    products[AT_ONE] += bias
                products = products.view(len(products), count // group, -1).transpose(0, 1)
                in_order = y[: whole * group].view(whole, outputs, products.shape[2])
                torch.bmm(of_result.expand(whole, -1, -1), products[:whole], out=in_order)
                if rest:
                    y[-rest:] = (of_result @ products[-1]).view(group, -1)[:rest]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[3:]) else None, *weights)
        return results

    @staticmethod
    @first_order
    def backward(ctx: Any, *dys: Tensor) -> Any:
        (taps, dilation, padding), (batch, length, inputs), (x, *weights) = ctx.plan, ctx.shape, ctx.saved_tensors
        (of_signal, _, of_result), span = transforms(taps), (taps - 1) * dilation
        needs_x, needs_bias = ctx.needs_input_grad[1:3]
        outputs, steps, dweights = len(of_result), dys[0].shape[1], [one.new_zeros(one.shape) for one in weights]
        dx = dys[0].new_empty(batch, steps + span + outputs * dilation if needs_x else 0, inputs)
        dx[:, steps:] = 0
        for row, start, count in reversed(list(_blocks(batch, steps, outputs * dilation))):
            dproducts = [_evaluate(of_result.t(), steps_of(dy[row], start, count), outputs, dilation) for dy in dys]
            if x is not None:
                values = _evaluate(of_signal, steps_of(x[row], start - padding, count + span), outputs, dilation)
                for total, gradient in zip(dweights, dproducts, strict=True):
                    total.baddbmm_(values.mT, gradient)
            if needs_x:
                dvalues = torch.bmm(dproducts[0], weights[0].mT)
                for gradient, one in zip(dproducts[1:], weights[1:], strict=True):
                    dvalues.baddbmm_(gradient, one.mT)
                by_group = dvalues.view(len(dvalues), -1, dilation * inputs).transpose(0, 1)
                rows = dx[row, start : start + count + span].view(-1, dilation * inputs)
                # Windows overlap, but each part's rows do not. The first part's rows are still unwritten.
                first, *others = rows.unfold(0, of_signal.shape[1], outputs).mT.split(outputs, 1)
                leading, *trailing = of_signal.t().expand(len(first), -1, -1).split(outputs, 1)
                torch.bmm(leading, by_group, out=first)
                for part, transform in zip(others, trailing, strict=True):
                    part += torch.bmm(transform, by_group)
        dbias = sum(dy.sum((0, 1)) for dy in dys) if needs_bias else None
        return None, dx[:, padding : padding + length] if needs_x else None, dbias, *dweights


def _evaluated(kernel: Tensor) -> Tensor:
    """[out, in, 1, taps] -> [products, in, out]."""
    channels, inputs, _, taps = kernel.shape
    return (transforms(taps)[1] @ kernel[:, :, 0].permute(2, 0, 1).reshape(taps, -1)).view(-1, channels, inputs).mT


def convolve_by_points(
    x: Tensor, kernels: Sequence[Tensor], bias: Tensor | None, dilation: int, padding: int, once: Once | None = None
) -> tuple[Tensor, ...]:
    """As `convolve_padded`, for each kernel."""
    weights = (
        once(kernel, functools.partial(_evaluated, kernel)) if once else _evaluated(kernel) for kernel in kernels
    )
    return _ByPoints.apply((kernels[0].shape[3], dilation, padding), x, bias, *weights)
