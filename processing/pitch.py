"""F0 tracks as users bring them."""

from pathlib import Path

import numpy as np

from .files import naming, read_array

MIN_F0 = 20.0
LENGTH_SLACK = 2  # frames by which trackers' framings differ


def f0_beside(path: Path) -> Path | None:
    """`<stem>.f0.npy`, if it is there."""
    track = path.with_suffix(".f0.npy")
    return track if track.is_file() else None


def fit_length(values: np.ndarray, frames: int, what: str) -> np.ndarray:
    """Trim the end, or repeat it, by the frame or two that framings differ by."""
    if len(values) == 0 or abs(len(values) - frames) > LENGTH_SLACK:
        raise ValueError(f"{what} has {len(values)} frames where {frames} are needed: was it made with another hop?")
    return values[np.minimum(np.arange(frames), len(values) - 1)]


def check_f0(f0: np.ndarray, sampling_rate: int) -> np.ndarray:
    """Returns the frames that have a pitch: those that are neither zero nor NaN."""
    voiced = np.flatnonzero((f0 != 0) & ~np.isnan(f0))
    low, high = (f0[voiced].min(), f0[voiced].max()) if len(voiced) else (MIN_F0, MIN_F0)
    if low < MIN_F0 or high > sampling_rate / 2:
        cause = ": is it log F0, or normalised?" if high < MIN_F0 else ""
        raise ValueError(
            f"F0 runs from {low:g} to {high:g}, but must be in Hz, from {MIN_F0:g} to {sampling_rate // 2}{cause}"
        )
    return voiced


def clean_f0(f0: np.ndarray, frames: int, sampling_rate: int) -> np.ndarray | None:
    """Hz for every frame, with zeros and NaN interpolated in log frequency. None if no frame is voiced."""
    if sum(size > 1 for size in f0.shape) > 1:
        raise ValueError(f"F0 must have one value per frame, not the shape {list(f0.shape)}")
    f0 = fit_length(f0.reshape(-1), frames, "the F0").astype(np.float64)
    if len(voiced := check_f0(f0, sampling_rate)) == 0:
        return None
    return np.exp(np.interp(np.arange(frames), voiced, np.log(f0[voiced]))).astype(np.float32)


def read_f0(path: Path, frames: int, sampling_rate: int) -> np.ndarray | None:
    with naming(path):
        return clean_f0(read_array(path), frames, sampling_rate)
