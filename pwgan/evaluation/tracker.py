"""A pitch tracker that shares nothing with the models' pitch head: Boersma's (1993) autocorrelation method."""

from typing import NamedTuple

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from processing.audio import resample

RATE, HOP, WINDOW, OVERSAMPLING = 16000, 160, 800, 4  # 10 ms steps; three periods of the lowest pitch
LOWEST, HIGHEST, CANDIDATES = 60.0, 1600.0, 12
VOICING, SILENCE, OCTAVE_COST, JUMP_COST, SWITCH_COST = 0.45, 0.03, 0.01, 0.35, 0.14


class Track(NamedTuple):
    f0: np.ndarray  # Hz every 10 ms; 0 where unvoiced
    periodicity: np.ndarray  # the normalised autocorrelation at the period, from 0 to 1
    audible: np.ndarray

    @property
    def harmonics_to_noise(self) -> np.ndarray:
        """dB for each frame."""
        share = self.periodicity.clip(1e-6, 1 - 1e-6)
        return 10 * np.log10(share / (1 - share))


def _autocorrelation(frames: np.ndarray) -> np.ndarray:
    values = scipy.fft.irfft(np.abs(scipy.fft.rfft(frames, 2048)) ** 2, 2048 * OVERSAMPLING)
    return values[..., : int(OVERSAMPLING * RATE / LOWEST) + 2] / (values[..., :1] + 1e-30)


def _candidates(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each frame's best peaks: Hz, height, and strength."""
    hann = np.hanning(WINDOW + 2)[1:-1]
    values = _autocorrelation((frames - frames.mean(1, keepdims=True)) * hann) / _autocorrelation(hann)
    before, peak, after = values[:, :-2], values[:, 1:-1], values[:, 2:]
    shift = ((after - before) / np.maximum(2 * (2 * peak - before - after), 1e-12)).clip(-0.5, 0.5)
    hz, height = OVERSAMPLING * RATE / (np.arange(1, values.shape[1] - 1) + shift), peak + shift * (after - before) / 4
    height = np.minimum(height, 1 / np.maximum(height, 1e-9))
    strength = np.where(
        (peak > before) & (peak >= after) & (hz < HIGHEST), height - OCTAVE_COST * np.log2(HIGHEST / hz), -9
    )
    best = np.argsort(-strength, 1)[:, :CANDIDATES]
    return np.take_along_axis(hz, best, 1), np.take_along_axis(height, best, 1), np.take_along_axis(strength, best, 1)


def _best_path(octaves: np.ndarray, strength: np.ndarray) -> np.ndarray:
    """Viterbi over the candidates, of which the last stands for "unvoiced"."""
    score, origins = strength[0], []
    for before, now, gain in zip(octaves, octaves[1:], strength[1:], strict=False):
        cost = JUMP_COST * np.abs(before[:, None] - now)
        cost[-1], cost[:, -1], cost[-1, -1] = SWITCH_COST, SWITCH_COST, 0
        origins.append((total := score[:, None] - cost).argmax(0))
        score = total.max(0) + gain
    path = [int(score.argmax())]
    for origin in reversed(origins):
        path.append(origin[path[-1]])
    return np.array(path[::-1])


def track_pitch(wave: np.ndarray, rate: int) -> Track:
    wave = resample(wave.astype(np.float64), rate, RATE)
    frames = sliding_window_view(np.pad(wave, WINDOW // 2), WINDOW)[::HOP]
    blocks = [_candidates(frames[start : start + 256]) for start in range(0, len(frames), 256)]
    hz, height, strength = (np.concatenate(part) for part in zip(*blocks, strict=True))
    level = np.abs(frames[:, WINDOW // 3 : -WINDOW // 3]).max(1) / (np.abs(wave).max(initial=0) + 1e-30)
    unvoiced = VOICING + np.maximum(0, 2 - level * (1 + VOICING) / SILENCE)
    path = _best_path(np.log2(np.c_[hz, np.ones(len(hz))]), np.c_[strength, unvoiced])
    voiced, chosen = path < CANDIDATES, (np.arange(len(path)), path % CANDIDATES)
    return Track(hz[chosen] * voiced, np.where(strength[chosen] > -9, height[chosen], 0).clip(0, 1), level > SILENCE)
