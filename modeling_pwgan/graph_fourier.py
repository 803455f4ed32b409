"""The real Fourier transform for an ONNX graph: one Cooley-Tukey split, as two small matrix products.

A frame is read as [rows, columns]. The coarse product transforms each column; the fine one finishes all the
frequencies that leave the same remainder when divided by `rows`. Half of the remainders mirror the others.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Factors(NamedTuple):
    """A slot is one remainder's real or imaginary part at one of its frequencies, or at one column."""

    coarse: Tensor  # [remainders * 2, rows]
    fine: Tensor  # [remainders, 2 * columns, 2 * columns]
    slot_of_bin: Tensor  # [2 * bins]
    bin_of_slot: Tensor  # [remainders * 2 * columns]
    inverse_coarse: Tensor
    inverse_fine: Tensor


@functools.cache
def factors(size: int) -> Factors:
    rows = min((one for one in range(1, size + 1) if size % one == 0), key=lambda one: one + 2 * size / one)
    columns, remainder, part = size // rows, np.arange(rows // 2 + 1)[:, None], np.arange(2)[:, None]
    turn = np.exp(-2j * np.pi / rows * remainder * np.arange(rows))
    coarse = np.stack([turn.real, turn.imag], 1)
    frequency = remainder + rows * np.arange(columns)
    turn = np.exp(-2j * np.pi / size * frequency[..., None] * np.arange(columns))
    sign = np.where(2 * frequency > size, -1, 1)[..., None]  # past Nyquist, the bin is the conjugate
    fine = np.block([[turn.real, -turn.imag], [sign * turn.imag, sign * turn.real]])
    bins = np.arange(size // 2 + 1)
    source = np.where(2 * (bins % rows) > rows, size - bins, bins)
    copies = np.where(2 * remainder % rows, 2, 1)[..., None]  # a remainder also stands for its mirror image
    tables = (
        coarse.reshape(-1, rows),
        fine,
        (source % rows * 2 * columns + part * columns + source // rows).ravel(),
        (part * len(bins) + np.minimum(frequency, size - frequency)[:, None]).ravel(),
        (coarse * copies / size).reshape(-1, rows).T,
        fine.mT,
    )
    with torch.inference_mode(False):
        return Factors(*(torch.from_numpy(x.astype(np.float32 if x.ndim > 1 else np.int64, "C")) for x in tables))


def rfft(frames: Tensor, size: int) -> Tensor:
    """[..., size] -> [frames, 2 * bins], the real parts first."""
    of = factors(size)
    remainders, width, _ = map(int, of.fine.shape)
    x = of.coarse @ frames.reshape(-1, size).t().reshape(2 * size // width, -1)
    x = of.fine @ x.reshape(remainders, width, -1)
    return x.reshape(remainders * width, -1).index_select(0, of.slot_of_bin).t()


def irfft(spectrum: Tensor, size: int) -> Tensor:
    """[..., 2, bins] -> [frames, size]."""
    of = factors(size)
    remainders, width, _ = map(int, of.fine.shape)
    x = spectrum.reshape(-1, 2 * (size // 2 + 1)).t().index_select(0, of.bin_of_slot)
    x = of.inverse_fine @ x.reshape(remainders, width, -1)
    return (of.inverse_coarse @ x.reshape(2 * remainders, -1)).reshape(size, -1).t()
