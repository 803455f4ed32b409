"""Phase tracking's loop over frames as one Triton kernel, in place of seven launches for each frame."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_BINS = 128


@triton.jit(do_not_specialize=["frames"])
def _track(FIRST, COS, SIN, VOTES, ANCHOR, OUT, frames, BINS: tl.constexpr, WIDTH: tl.constexpr):  # noqa: ANN001, ANN202
    item, at = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    used = at < BINS
    real = tl.load(FIRST + item * 2 * BINS + at, used, 0.0)
    imaginary = tl.load(FIRST + (item * 2 + 1) * BINS + at, used, 0.0)
    for frame in tl.range(frames, num_stages=3 if WIDTH <= 64 else 2):  # each stage holds a frame's votes
        row = (item * frames + frame) * BINS
        pair = 2 * row + at  # the real parts; the imaginary ones follow
        cos, sin = tl.load(COS + row + at, used, 0.0), tl.load(SIN + pair + BINS, used, 0.0)
        votes = tl.load(VOTES + (row + at[:, None]) * BINS + at[None, :], used[:, None] & used[None, :], 0.0)
        x = tl.load(ANCHOR + pair, used, 0.0) + tl.sum((real * cos - imaginary * sin)[:, None] * votes, 0)
        y = tl.load(ANCHOR + pair + BINS, used, 0.0) + tl.sum((real * sin + imaginary * cos)[:, None] * votes, 0)
        scale = tl.rsqrt(x * x + y * y + 1e-4)
        real, imaginary = x * scale, y * scale
        tl.store(OUT + pair, real, used)
        tl.store(OUT + pair + BINS, imaginary, used)


def run_loop(step: Callable[..., Tensor], first: Tensor, *series: Tensor) -> Tensor:
    """`timeline.run_loop` for `phase_tracking`'s step alone, without gradients."""
    batch, frames, _, bins = series[-1].shape
    phasors = first.new_empty(batch, frames, 2, bins, dtype=torch.float32)
    inputs = (tensor.float().contiguous() for tensor in (first, *series))
    with torch.cuda.device(first.device if first.is_cuda else -1):
        _track[batch,](*inputs, phasors, frames, bins, triton.next_power_of_2(bins), num_warps=4, enable_fp_fusion=True)
    return phasors
