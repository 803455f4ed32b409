"""One residual layer, forward and backward, as Triton kernels.

Activations are float16 and time-major, with channel counts padded to a power of two; sums are float32.
`cond` is [batch, rows + 1, 2 * G]: the layer's conditioning at the frame rate, then its gate bias.
`basis` is [samples, 16]: each sample's weights for the 15 rows from its tile's first frame on, then 1 for the bias.
`bounds` holds the first sample of the clip and the one past its last; samples outside read as zero.
"""

import triton
import triton.language as tl

HALF_ROOT = tl.constexpr(0.5**0.5)
BAND = tl.constexpr(16)


@triton.jit
def _at(base, rows, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    return base + rows[:, None] * STRIDE + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _rows(base, t, first, end, WIDTH: tl.constexpr):
    return tl.load(_at(base, t, WIDTH, WIDTH), ((t >= first) & (t < end))[:, None], 0.0)


@triton.jit
def _matrix(base, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr):
    return tl.load(_at(base, tl.arange(0, ROWS), COLUMNS, STRIDE))


@triton.jit
def _sigmoid(x):
    return tl.fdiv(1.0, 1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def _band_rows(start, hop, rows):
    column = tl.arange(0, BAND)
    return tl.where(column == BAND - 1, rows, tl.minimum(start // hop + column, rows - 1))


@triton.jit
def _gate(x, cond, basis, w, t, first, end, dilation, AHEAD: tl.constexpr, C: tl.constexpr, G: tl.constexpr):
    """The tanh and the sigmoid of three taps plus conditioning. `cond` points at the tile's first half."""
    a, b = tl.dot(basis, tl.load(cond)), tl.dot(basis, tl.load(cond + G))
    for tap in tl.static_range(3):
        inputs = _rows(x, t + (tap - 2 + AHEAD) * dilation, first, end, C)
        a = tl.dot(inputs, _matrix(w + tap * C * 2 * G, C, G, 2 * G), a)
        b = tl.dot(inputs, _matrix(w + tap * C * 2 * G + G, C, G, 2 * G), b)
    return 2 * _sigmoid(2 * a) - 1, _sigmoid(b)


@triton.jit(do_not_specialize=["length", "rows", "hop", "dilation"])
def layer_forward(
    X, COND, BASIS, BOUNDS, W, W_OUT, B_OUT, W_SKIP, Y, SKIPS, length, rows, hop, dilation,
    AHEAD: tl.constexpr, C: tl.constexpr, G: tl.constexpr, S: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    start, item = tl.program_id(0) * TILE, tl.program_id(1).to(tl.int64)
    t, first, end = start + tl.arange(0, TILE), tl.load(BOUNDS), tl.load(BOUNDS + 1)
    x, stored = X + item * length * C, (t < length)[:, None]
    cond = _at(COND + item * (rows + 1) * 2 * G, _band_rows(start, hop, rows), G, 2 * G)
    tanh, sigmoid = _gate(x, cond, _rows(BASIS, t, 0, length, BAND), W, t, first, end, dilation, AHEAD, C, G)
    z = (tanh * sigmoid).to(tl.float16)
    y = tl.dot(z, _matrix(W_OUT, G, C, C)) + tl.load(B_OUT + tl.arange(0, C))[None, :] + _rows(x, t, first, end, C)
    tl.store(_at(Y + item * length * C, t, C, C), (y * HALF_ROOT).to(tl.float16), stored)
    skips = _at(SKIPS + item * length * S, t, S, S)
    tl.store(skips, tl.dot(z, _matrix(W_SKIP, G, S, S), tl.load(skips, stored, 0.0)), stored)


@triton.jit(do_not_specialize=["length", "rows", "hop", "dilation"])
def gate_backward(
    X, COND, BASIS, W, W_OUT, W_SKIP, DY, DSKIPS, Z, DH, DCOND, DBASIS, length, rows, hop, dilation,
    AHEAD: tl.constexpr, C: tl.constexpr, G: tl.constexpr, S: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Recompute the gate; write its output and the gradients of its input, the conditioning and the basis."""
    start, item = tl.program_id(0) * TILE, tl.program_id(1).to(tl.int64)
    t, row = start + tl.arange(0, TILE), item * length
    stored, basis = (t < length)[:, None], _rows(BASIS, t, 0, length, BAND)
    band = _at(item * (rows + 1) * 2 * G, _band_rows(start, hop, rows), G, 2 * G)
    tanh, sigmoid = _gate(X + row * C, COND + band, basis, W, t, 0, length, dilation, AHEAD, C, G)
    tl.store(_at(Z + row * G, t, G, G), (tanh * sigmoid).to(tl.float16), stored)
    dz = tl.dot(_rows(DY + row * C, t, 0, length, C), tl.trans(_matrix(W_OUT, G, C, C))) * HALF_ROOT
    dz = tl.dot(_rows(DSKIPS + row * S, t, 0, length, S), tl.trans(_matrix(W_SKIP, G, S, S)), dz) * sigmoid
    da, db = (dz * (1 - tanh * tanh)).to(tl.float16), (dz * tanh * (1 - sigmoid)).to(tl.float16)
    tl.store(_at(DH + row * 2 * G, t, G, 2 * G), da, stored)
    tl.store(_at(DH + row * 2 * G + G, t, G, 2 * G), db, stored)
    used = (tl.max(tl.abs(basis), 0) > 0)[:, None]
    tl.atomic_add(DCOND + band, tl.dot(tl.trans(basis), da), used, "relaxed")
    tl.atomic_add(DCOND + band + G, tl.dot(tl.trans(basis), db), used, "relaxed")
    dbasis = _at(DBASIS + row * BAND, t, BAND, BAND)
    total = tl.dot(da, tl.trans(tl.load(COND + band)), tl.load(dbasis, stored, 0.0))
    tl.store(dbasis, tl.dot(db, tl.trans(tl.load(COND + band + G)), total), stored)


@triton.jit(do_not_specialize=["length", "dilation"])
def input_backward(
    W, DY, DH, DX, length, dilation, AHEAD: tl.constexpr, C: tl.constexpr, G: tl.constexpr, TILE: tl.constexpr
):
    t, row = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1).to(tl.int64) * length
    dx = _rows(DY + row * C, t, 0, length, C).to(tl.float32) * HALF_ROOT
    for tap in tl.static_range(3):
        dh = _rows(DH + row * 2 * G, t - (tap - 2 + AHEAD) * dilation, 0, length, 2 * G)
        dx = tl.dot(dh, tl.trans(_matrix(W + tap * C * 2 * G, C, 2 * G, 2 * G)), dx)
    tl.store(_at(DX + row * C, t, C, C), dx.to(tl.float16), (t < length)[:, None])


@triton.jit(do_not_specialize=["length", "first_shift", "dilation", "span"])
def weight_backward(
    INPUTS, GRADS, DW, DB, length, first_shift, dilation, span,
    IN: tl.constexpr, OUT: tl.constexpr, BIAS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """DW[tap] += shifted INPUTS^T @ GRADS over `span` samples. Taps vary fastest, so they share the cache."""
    tap, row = tl.program_id(0), tl.program_id(2).to(tl.int64) * length
    total, sums = tl.zeros((IN, OUT), tl.float32), tl.zeros((TILE, OUT), tl.float32)
    for offset in range(0, span, TILE):
        t = tl.program_id(1) * span + offset + tl.arange(0, TILE)
        grads = _rows(GRADS + row * OUT, t, 0, length, OUT)
        inputs = _rows(INPUTS + row * IN, t + first_shift + tap * dilation, 0, length, IN)
        total = tl.dot(tl.trans(inputs), grads, total)
        if BIAS:
            sums += grads
    tl.atomic_add(_at(DW + tap * IN * OUT, tl.arange(0, IN), OUT, OUT), total, sem="relaxed")
    if BIAS:
        tl.atomic_add(DB + tl.arange(0, OUT), tl.sum(sums, 0), sem="relaxed")
