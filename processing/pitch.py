"""F0 tracks as users bring them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from .files import naming, read_array
from .mel import MelDefinition, band_edges

MIN_F0 = 20.0
F0_SUFFIXES = ".f0.npy", ".F0.npy"
LENGTH_SLACK = 2  # frames by which trackers' framings differ
VOICE_HZ = 1500  # a consonant has little below it
NOTE_SECONDS, NOTE_DB = 0.2, 10  # a gap is sung if it stays this near the voiced frames' level for so long,
PHRASE_SECONDS, PHRASE_DB = 1.0, 20  # or this far above the pauses' for longer than a breath
SOFTEST_DB = 30  # under the voiced frames; room noise also lies far above digital silence


def f0_beside(path: Path) -> Path | None:
    """`<stem>.f0.npy`, if it is there."""
    return next((track for suffix in F0_SUFFIXES if (track := path.with_suffix(suffix)).is_file()), None)


def is_f0_file(path: Path) -> bool:
    return path.name.lower().endswith(F0_SUFFIXES[0])


def tracks_of(paths: Iterable[Path]) -> set[Path]:
    """Where these clips' F0 files would lie."""
    return {path.with_suffix(suffix) for path in paths for suffix in F0_SUFFIXES}


def unmatched_f0(files: Iterable[Path], clips: Iterable[Path]) -> list[str]:
    """A line for each F0 file among `files` that is none of these clips'."""
    matched = tracks_of(clips)
    return [
        f"{path}: it is no clip's F0 file; that of x.wav or x.npy is x.f0.npy"
        for path in files
        if is_f0_file(path) and path not in matched
    ]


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
        cause = ""
        if high < MIN_F0:
            cause = ": is it log F0, or normalised?"
        elif low < MIN_F0:
            cause = f": unvoiced frames must be 0 or NaN, and {np.sum(f0[voiced] < MIN_F0)} lie below that range"
        raise ValueError(
            f"F0 runs from {low:g} to {high:g}, but must be in Hz, from {MIN_F0:g} to {sampling_rate // 2}{cause}"
        )
    return voiced


def _in_sung_gap(voiced: np.ndarray, mel: np.ndarray, definition: MelDefinition) -> np.ndarray:
    """For each frame: whether the track leaves it out, in a stretch where the mel goes on singing."""
    bands = max(1, np.searchsorted(band_edges(definition)[1:-1], VOICE_HZ))
    level, is_gap = definition.level_db(mel[:, :bands]), np.ones(len(mel), bool)
    is_gap[voiced] = False
    gap_number, usual = np.cumsum(~is_gap), np.median(level[voiced])

    def seconds_above(db: float) -> np.ndarray:
        return np.bincount(gap_number, is_gap & (level > db)) * definition.hop_length / definition.sampling_rate

    softest = max(np.percentile(level, 5) + PHRASE_DB, usual - SOFTEST_DB)
    is_sung = (seconds_above(usual - NOTE_DB) > NOTE_SECONDS) | (seconds_above(softest) > PHRASE_SECONDS)
    return is_gap & is_sung[gap_number]


def clean_f0(f0: np.ndarray, mel: np.ndarray, definition: MelDefinition) -> np.ndarray | None:
    """Hz for each frame of a raw log-mel, or None if no frame is voiced.

    Zeros and NaN are interpolated in log frequency. Where the mel sings on, they are zero, for a pitch head to fill.
    """
    if sum(size > 1 for size in f0.shape) > 1:
        raise ValueError(f"F0 must have one value per frame, not the shape {list(f0.shape)}")
    f0 = fit_length(f0.reshape(-1), len(mel), "the F0").astype(np.float64)
    if len(voiced := check_f0(f0, definition.sampling_rate)) == 0:
        return None
    filled = np.exp(np.interp(np.arange(len(mel)), voiced, np.log(f0[voiced])))
    return np.where(_in_sung_gap(voiced, mel, definition), 0, filled).astype(np.float32)


def read_f0(path: Path, mel: np.ndarray, definition: MelDefinition) -> np.ndarray | None:
    with naming(path):
        return clean_f0(read_array(path), mel, definition)
