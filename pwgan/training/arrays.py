"""A clip's arrays on disk: the user's own files or, where those need cleaning, cached copies."""

import hashlib
import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np

from processing.files import naming, read_array, write_array
from processing.mel import MelDefinition
from processing.mel_checks import as_frames, as_raw
from processing.pitch import LENGTH_SLACK, clean_f0

from ..labels import check_unit, completed_f0, teacher_digest


@dataclass(frozen=True, slots=True)
class StoredArray:
    """Rows of an .npy, read without mapping it."""

    path: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def at(cls, path: Path) -> "StoredArray":
        array = read_array(path)
        return cls(path, array.offset if array.flags.c_contiguous else -1, array.dtype, array.shape)  # type: ignore[attr-defined]

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """float32 rows, fewer where the array ends first."""
        if self.offset < 0:  # column-major, as a transposed array is saved
            return np.array(read_array(self.path)[start:stop], np.float32, order="C")
        width, count = math.prod(self.shape[1:]), max(0, min(self.shape[0], stop or self.shape[0]) - start)
        values = np.fromfile(
            self.path, self.dtype, count * width, offset=self.offset + start * width * self.dtype.itemsize
        )
        return values.astype(np.float32, copy=False).reshape(-1, *self.shape[1:])


class OpenFeatures(NamedTuple):
    array: StoredArray
    statistics: np.ndarray | None  # what normalised `array`
    checksum: int  # of `array`; checkpoints hold a digest of it
    mel: np.ndarray  # raw


def _cached(kind: str, key: Iterable[Any], make: Callable[[], np.ndarray]) -> StoredArray:
    """An array in the `datasets` cache, named after the bytes in `key`."""
    digest, folder = hashlib.sha256(), Path(datasets.config.HF_DATASETS_CACHE, f"pwgan-{kind}")
    for part in key:
        digest.update(part)
    if not (path := folder / f"{digest.hexdigest()[:24]}.npy").exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_array(path, make())
    return StoredArray.at(path)


def open_features(path: Path, hops: int, statistics: np.ndarray | None, definition: MelDefinition) -> OpenFeatures:
    """The file itself; or, if it is padded or in another layout, a raw copy without those flaws."""
    with naming(path):
        mel, padding = as_raw(as_frames(values := read_array(path), definition), statistics, definition)
    if len(beyond := mel[hops + LENGTH_SLACK :]) and np.ptp(beyond, 1).max() == 0:  # padded to a batch's length
        mel = mel[:hops]
    if mel.shape == values.shape and not padding.any():
        array = StoredArray.at(path)
    else:
        array, statistics, values = _cached("mels", [repr(mel.shape).encode(), mel.data], lambda: mel), None, mel
    return OpenFeatures(array, statistics, zlib.crc32(np.ascontiguousarray(values, np.float32).data), mel)


def open_f0(path: Path | None, mel: np.ndarray, wave: np.ndarray, definition: MelDefinition) -> StoredArray:
    """The file itself if it needs no cleaning; else a cleaned or estimated track, cached under its clip's content."""
    f0 = None
    if path:
        with naming(path):
            f0 = clean_f0(given := read_array(path), mel, definition)
    if path and f0 is not None:
        check_unit(f0, mel, wave, definition)  # named by its clip: a corpus's row lists the cache's copy
        if given.shape == f0.shape and f0.all() and np.allclose(given, f0):
            return StoredArray.at(path)
    key = repr(definition).encode(), teacher_digest(), wave.data, b"" if f0 is None else f0.data
    return _cached("f0", key, lambda: completed_f0(f0, wave, definition))
