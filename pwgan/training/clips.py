"""The clips that training reads, from a corpus or a dump. Their arrays stay on disk."""

import hashlib
import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
from tqdm import tqdm

from processing import dump
from processing.audio import checked_wave
from processing.builders import load_corpus
from processing.files import naming, read_array, safe_name, write_array
from processing.mel import MelDefinition, log_mel
from processing.pitch import LENGTH_SLACK, clean_f0

from ..messages import describe_error
from .labels import estimate_f0, teacher_digest

# Mean log10 distance from the recording's own mel: above the first, a mel was predicted; above the second, it is wrong.
PREDICTED_DISTANCE, WRONG_DISTANCE = 0.02, 0.7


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


@dataclass(frozen=True, slots=True)
class Clip:
    utt_id: str
    frames: int
    peak: float
    checksum: int  # of the features
    wave: StoredArray
    feats: StoredArray
    f0: StoredArray | None
    statistics: np.ndarray | None  # what normalised `feats`

    def mel(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        feats = self.feats.read(start, min(stop or self.frames, self.frames))
        return feats if self.statistics is None else feats * self.statistics[1] + self.statistics[0]


@dataclass
class TrainingData:
    train: list[Clip]
    dev: list[Clip]
    skipped: list[str]
    predicted: bool  # the mels are not the recordings' own

    def statistics(self) -> np.ndarray:
        return dump.compute_statistics(clip.mel() for clip in self.train)

    def fingerprint(self) -> str:
        clips = [
            [(clip.utt_id, clip.frames, clip.peak, clip.checksum) for clip in split] for split in (self.train, self.dev)
        ]
        return hashlib.sha256(repr((clips, self.predicted)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class DataSource:
    data: str  # a corpus, a dump, or the training split's metadata.jsonl
    dev_metadata: Path | None = None
    mels: Path | None = None  # predicted mels, as <id>.npy

    def metadata(self) -> dict[str, Path | None] | None:
        """Each split's metadata.jsonl, or None for a corpus."""
        if (path := Path(self.data)).is_file():
            return {"train": path, "dev": self.dev_metadata}
        found = {split: dump.find_metadata(path, split) for split in ("train", "dev")}
        return found if found["train"] else None


def _label(row: dump.Row, wave: np.ndarray, frames: int, definition: MelDefinition, cache: Path) -> StoredArray:
    """The row's own F0 if it needs no cleaning; else a cleaned or estimated one, cached under its clip's content."""
    given = f0 = None
    if row.get("f0"):
        with naming(row["f0"]):
            f0 = clean_f0(given := read_array(Path(row["f0"])), frames, definition.sampling_rate)
        if f0 is not None and given.shape == f0.shape and np.allclose(given, f0):
            return StoredArray.at(Path(row["f0"]))
    digest = hashlib.sha256(repr(definition).encode() + teacher_digest())
    digest.update((wave if f0 is None else f0).data)
    if not (path := cache / f"{digest.hexdigest()[:24]}.npy").exists():
        cache.mkdir(parents=True, exist_ok=True)
        write_array(path, estimate_f0(wave, definition) if f0 is None else f0)
    return StoredArray.at(path)


def _open_clip(row: dump.Row, statistics: np.ndarray | None, definition: MelDefinition, labels: Path | None) -> Clip:
    if not row.get("wave"):
        raise ValueError("its row lists no `wave`")
    wave, feats = StoredArray.at(Path(row["wave"])), StoredArray.at(Path(row["feats"]))
    if len(feats.shape) != 2 or feats.shape[1] != definition.num_mel_bins:
        raise ValueError(f"{feats.path} has the shape {list(feats.shape)}, not [frames, {definition.num_mel_bins}]")
    if len(wave.shape) != 1 or wave.dtype.kind != "f":
        raise ValueError(f"{wave.path} must hold mono float samples, not {wave.dtype} of shape {list(wave.shape)}")
    hops, samples = wave.shape[0] // definition.hop_length, checked_wave(wave.read())
    if abs(hops - feats.shape[0]) > LENGTH_SLACK or (frames := min(hops, feats.shape[0])) == 0:
        raise ValueError(
            f"{feats.shape[0]} frames do not fit {len(samples)} samples at a hop of {definition.hop_length}"
        )
    if not np.isfinite(values := feats.read()).all():
        raise ValueError(f"{feats.path} holds NaN or infinity")
    f0 = _label(row, samples, frames, definition, labels) if labels else None
    return Clip(
        row["utt_id"], frames, float(np.abs(samples).max()), zlib.crc32(values.data), wave, feats, f0, statistics
    )


def _are_predicted(clips: list[Clip], definition: MelDefinition) -> bool:
    """Compare a spread of stored mels with their recordings' own, where those are not near silence."""
    distances, to_log10 = {}, definition.to_log10
    for clip in clips[:: max(1, len(clips) // 16)]:
        stored = clip.mel(0, 1000)
        own = log_mel(clip.wave.read(0, len(stored) * definition.hop_length), definition)[: len(stored)]
        inner = slice(0, -definition.n_fft // definition.hop_length)
        audible = own[inner] > own.max() - 3 / to_log10
        distances[clip.feats.path] = np.abs(stored - own)[inner][audible].sum() / max(1, audible.sum()) * to_log10
    path, worst = max(distances.items(), key=lambda item: item[1])
    if np.median(list(distances.values())) > WRONG_DISTANCE:
        raise ValueError(
            f"{path}: {20 * worst:.0f} dB from its recording's mel: is it normalised, or made with other settings?"
        )
    return bool(worst > PREDICTED_DISTANCE)


def load_data(source: DataSource, definition: MelDefinition, needs_f0: bool) -> TrainingData:
    statistics: dict[str, np.ndarray | None] = {}
    if (metadata := source.metadata()) is None:
        splits, skipped = load_corpus(source.data, definition)
        rows = {split: splits[split].to_list() for split in ("train", "dev") if split in splits}
    else:
        rows, skipped = {}, []
        for split, path in metadata.items():
            if path is not None:
                dump.check_definition(path, definition)
                rows[split] = dump.read_metadata(path)
                if dump.is_normalised(path) and not source.mels:
                    statistics[split] = dump.find_statistics(path)
                    if statistics[split] is None:
                        raise ValueError(f"{path}: its features are normalised, but train/{dump.STATISTICS} is missing")
    labels = Path(datasets.config.HF_DATASETS_CACHE, "pwgan-f0") if needs_f0 else None
    clips: dict[str, list[Clip]] = {"train": [], "dev": []}
    for split, listed in rows.items():
        for row in tqdm(listed, f"Reading {split}", disable=None, leave=False):
            if source.mels:
                row["feats"] = source.mels / f"{safe_name(row['utt_id'])}.npy"
            try:
                clips[split].append(_open_clip(row, statistics.get(split), definition, labels))
            except (ValueError, FileNotFoundError) as error:
                skipped.append(f"{row['utt_id']}: {describe_error(error)}")
    if not clips["train"]:
        raise ValueError(
            f"{source.data}: no training clip is usable" + "".join(f"\n  {line}" for line in skipped[-10:])
        )
    predicted = _are_predicted(clips["train"], definition) or source.mels is not None
    return TrainingData(clips["train"], clips["dev"], skipped, predicted)
