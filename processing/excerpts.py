"""Which part of a recording to score."""

import numpy as np

BLOCK_SECONDS = 0.04  # whole samples at every usual rate
SUSTAINED_BLOCKS, VOICE_DB = 3, 20
LEAST_SHARE = 0.25  # of the sound in the fullest excerpt; a count-in before a long pause has less


def excerpt_start(wave: np.ndarray, rate: int, seconds: float) -> float:
    """In seconds: 0 or, if an excerpt that long would be mostly silence or room noise, where the voice starts."""
    size = round(BLOCK_SECONDS * rate)
    if len(blocks := wave[: len(wave) // size * size].reshape(-1, size)) < SUSTAINED_BLOCKS:
        return 0.0
    power = np.einsum("ij,ij->i", blocks, blocks)
    sustained = np.lib.stride_tricks.sliding_window_view(power, SUSTAINED_BLOCKS).min(1)  # which a click is not
    sounds = sustained > sustained.max() * 10 ** (-VOICE_DB / 10)
    before = np.r_[0, sounds.cumsum()]
    ends = np.minimum(np.arange(len(sounds)) + max(1, round(seconds / BLOCK_SECONDS)), len(sounds))
    held = before[ends] - before[:-1]  # by the excerpt that starts at each block
    start = int((sounds & (held >= LEAST_SHARE * held.max())).argmax()) * size / rate
    return start if start > seconds / 2 else 0.0
