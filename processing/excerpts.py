"""Which part of a recording to score."""

import numpy as np

BLOCK_SECONDS = 0.04  # whole samples at every usual rate
SUSTAINED_BLOCKS, VOICE_DB = 3, 20


def excerpt_start(wave: np.ndarray, rate: int, seconds: float) -> float:
    """In seconds: 0 or, if an excerpt that long would be mostly silence or room noise, where the voice starts."""
    size = round(BLOCK_SECONDS * rate)
    if len(blocks := wave[: len(wave) // size * size].reshape(-1, size)) < SUSTAINED_BLOCKS:
        return 0.0
    power = np.einsum("ij,ij->i", blocks, blocks)
    sustained = np.lib.stride_tricks.sliding_window_view(power, SUSTAINED_BLOCKS).min(1)  # which a click is not
    start = int((sustained > sustained.max() * 10 ** (-VOICE_DB / 10)).argmax()) * size / rate
    return start if start > seconds / 2 else 0.0
