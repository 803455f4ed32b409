"""Wide convolutions with fewer products: evaluate kernel and signal at a few points, multiply, and interpolate."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# With AVX-512, the direct oneDNN kernel can be over twice as fast as the BLAS that this runs on.
BLAS_KEEPS_PACE = torch.backends.cpu.get_cpu_capability() == "AVX2"
MIN_ROWS, TAPS, BLOCK_ROWS = 512, range(3, 16, 2), 256
MIN_WIDTH_TIMES_TAPS, MIN_WIDTH = 384, 64  # below these the transforms cost more than they save


def saves_time(x: Tensor, kernel: Tensor) -> bool:
    taps, width = kernel.shape[-1], min(kernel.shape[:2])
    wide = width >= MIN_WIDTH and width * taps >= MIN_WIDTH_TIMES_TAPS and kernel.shape[1] == x.shape[2]
    return BLAS_KEEPS_PACE and kernel.dim() == 4 and taps in TAPS and wide and x.shape[1] >= MIN_ROWS


def _evaluation(coefficients: int, points: int) -> np.ndarray:
    """[products, coefficients]. Past eight, real points lose precision, so the rest lie on the unit circle."""
    powers, real = np.arange(coefficients), [(0, 1), (1, 0), (1, 1), (-1, 1), (0.5, 1), (-0.5, 1), (1, 0.5), (-1, 0.5)]
    if points == len(real):
        return np.array([p**powers * q ** powers[::-1] for p, q in real])
    circle = np.exp(2j * np.pi / (points - 2) * np.outer(np.arange(1, points // 2 - 1), powers))
    # Three real products stand for a complex one, which serves its conjugate too.
    return np.vstack([_evaluation(coefficients, len(real))[:4], circle.real, circle.imag, circle.real + circle.imag])


@functools.cache
def _transforms(taps: int) -> tuple[Tensor, ...]:
    """For the signal, [products, window]; for the kernel, [products, taps]; for the result, [outputs, products]."""
    window = 8 if taps == 3 else 11 + taps
    outputs = window - taps + 1
    of_kernel, of_result = _evaluation(taps, window), _evaluation(outputs, window).T
    reads = np.add.outer(np.arange(outputs), np.arange(taps)).reshape(-1, 1) == np.arange(window)
    of_signal = np.linalg.lstsq((of_result[:, None] * of_kernel.T).reshape(len(reads), -1), reads.astype(float))[0]
    with torch.inference_mode(False):
        return tuple(torch.from_numpy(one).float().contiguous() for one in (of_signal, of_kernel, of_result))


def convolve_by_points(x: Tensor, kernel: Tensor, bias: Tensor | None, dilation: int, padding: int) -> Tensor:
    """As `layers.convolve_padded`, without gradients."""
    (channels, inputs, _, taps), batch = kernel.shape, len(x)
    of_signal, of_kernel, of_result = _transforms(taps)
    (products, window), outputs = of_signal.shape, len(of_result)
    steps = x.shape[1] + 2 * padding - (taps - 1) * dilation
    tiles, weights = -(-steps // (outputs * dilation)), (of_kernel @ kernel[:, :, 0].mT).permute(1, 2, 0)
    # With `dilation` steps side by side in each row, the taps fall on neighbouring rows.
    wide = F.pad(x, (0, 0, padding, padding + tiles * outputs * dilation - steps)).reshape(batch, -1, dilation * inputs)
    windows = wide.unfold(1, window, outputs).permute(3, 0, 1, 2)  # [window, batch, tiles, dilation * inputs]
    y, size = x.new_empty(batch, tiles, outputs, dilation, channels), -(-BLOCK_ROWS // (batch * dilation))
    for block, result in zip(windows.split(size, 2), y.split(size, 1), strict=True):
        values = (of_signal @ block.reshape(window, -1)).view(products, -1, inputs) @ weights
        values = (of_result @ values.view(products, -1)).view(outputs, batch, -1, dilation, channels)
        torch.add(values.movedim(0, 2), 0 if bias is None else bias, out=result)
    return y.view(batch, -1, channels)[:, :steps]


def saves_time_in_a_graph(matrix: Tensor, taps: int) -> bool:
    return taps in TAPS and min(int(matrix.shape[0]), int(matrix.shape[1]) // taps) >= MIN_WIDTH


def graph_by_points(x: Tensor, matrices: list[Tensor], dilation: int, steps: Any) -> list[Tensor]:
    """One clip's unpadded convolution with each [out, taps * in] matrix, in the steps that ONNX Runtime is good at."""
    taps = int(matrices[0].shape[1]) // (inputs := int(x.shape[2]))
    of_signal, of_kernel, of_result = _transforms(taps)
    (products, window), outputs = map(int, of_signal.shape), int(of_result.shape[0])
    group = outputs * dilation  # a group's `dilation` tiles interleave
    tiles = steps // group * dilation + (steps % group).clamp(max=dilation)
    tile, step = torch.arange(tiles), torch.arange(steps)
    reads = tile + tile // dilation * (group - dilation) + torch.arange(window)[:, None] * dilation
    places = step // dilation % outputs * tiles + step // group * dilation + step % dilation
    rows = x.index_select(1, reads.flatten().clamp(max=steps + ((taps - 1) * dilation - 1)))
    values, results = (of_signal @ rows.reshape(window, -1)).reshape(products, -1, inputs), []
    for matrix in matrices:
        weights = (of_kernel.type_as(x) @ matrix.t().reshape(taps, -1)).reshape(
            products, inputs, -1
        )  # folded on loading
        y = of_result @ (values @ weights).reshape(products, -1)
        results.append(y.reshape(1, -1, int(matrix.shape[0])).index_select(1, places))
    return results
