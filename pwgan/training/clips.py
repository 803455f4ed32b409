"""The clips that training reads, from a corpus or a dump. Their arrays stay on disk."""

import hashlib
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from processing import dump
from processing.audio import AUDIO_SUFFIXES, checked_wave
from processing.builders import load_corpus
from processing.files import naming, read_array, safe_name
from processing.mel import MelDefinition, log_mel
from processing.mel_checks import as_frames, as_raw
from processing.pitch import LENGTH_SLACK

from ..messages import describe_error
from .arrays import StoredArray, open_f0, open_features

# Mean log10 distance from the recording's own mel: above the first, a mel was predicted; above the second, it is wrong.
PREDICTED_DISTANCE, WRONG_DISTANCE = 0.02, 0.7
SUSPECT_DISTANCE, OUTLIER = 0.45, 3  # from there on, a mel is also wrong at this many times the median distance


@dataclass(frozen=True, slots=True)
class Clip:
    utt_id: str
    frames: int
    peak: float
    checksum: int  # of the features
    wave: StoredArray
    feats: StoredArray
    source: Path  # of `feats`, which may be a cleaned copy
    f0: StoredArray | None
    statistics: np.ndarray | None  # what normalised `feats`
    f0_checksum: int  # of the given F0, without our estimates, which vary with the processor; 0 if there is none

    def mel(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        feats = self.feats.read(start, min(stop or self.frames, self.frames))
        return feats if self.statistics is None else feats * self.statistics[1] + self.statistics[0]


def minutes_of(clips: list[Clip], definition: MelDefinition) -> float:
    return sum(clip.frames for clip in clips) * definition.hop_length / definition.sampling_rate / 60


@dataclass
class TrainingData:
    train: list[Clip]
    dev: list[Clip]
    skipped: list[str]
    predicted: bool  # the mels are not the recordings' own

    def statistics(self) -> np.ndarray:
        return dump.compute_statistics(clip.mel() for clip in self.train)

    def fingerprints(self) -> dict[str, str]:
        """As checkpoints store them. Those of earlier releases lack `f0`."""
        clips = [
            [(clip.utt_id, clip.frames, clip.peak, clip.checksum) for clip in split] for split in (self.train, self.dev)
        ]
        parts = {"data": (clips, self.predicted), "f0": [clip.f0_checksum for clip in self.train]}
        return {name: hashlib.sha256(repr(part).encode()).hexdigest()[:16] for name, part in parts.items()}


@dataclass(frozen=True)
class DataSource:
    data: str  # a corpus, a dump, or the training split's metadata.jsonl
    dev_metadata: Path | None = None
    mels: Path | None = None  # predicted mels, as <id>.npy

    def metadata(self) -> dict[str, Path | None] | None:
        """Each split's metadata.jsonl, or None for a corpus."""
        if (path := Path(self.data)).is_file() and path.suffix.lower() not in AUDIO_SUFFIXES:
            return {"train": path, "dev": self.dev_metadata}
        found = {split: dump.find_metadata(path, split) for split in ("train", "dev")}
        return found if found["train"] else None


def _open_clip(row: dump.Row, statistics: np.ndarray | None, definition: MelDefinition, needs_f0: bool) -> Clip:
    if not row.get("wave"):
        raise ValueError("its row lists no `wave`")
    wave = StoredArray.at(Path(row["wave"]))
    if len(wave.shape) != 1 or wave.dtype.kind != "f":
        raise ValueError(f"{wave.path} must hold mono float samples, not {wave.dtype} of shape {list(wave.shape)}")
    hops, samples = wave.shape[0] // definition.hop_length, checked_wave(wave.read())
    feats, statistics, checksum, mel = open_features(source := Path(row["feats"]), hops, statistics, definition)
    if abs(hops - feats.shape[0]) > LENGTH_SLACK or (frames := min(hops, feats.shape[0])) == 0:
        raise ValueError(
            f"{feats.shape[0]} frames do not fit {len(samples)} samples at a hop of {definition.hop_length}"
        )
    labels = Path(row["f0"]) if needs_f0 and row.get("f0") else None
    f0 = open_f0(labels, mel[:frames], samples, definition) if needs_f0 else None
    peak, f0_checksum = float(np.abs(samples).max()), zlib.crc32(labels.read_bytes()) if labels else 0
    return Clip(row["utt_id"], frames, peak, checksum, wave, feats, source, f0, statistics, f0_checksum)


def _distance(clip: Clip, definition: MelDefinition) -> float:
    """Of a clip's stored mel from its recording's own, in log10, where that is not near silence."""
    stored = clip.mel(0, 10_000)
    own = log_mel(clip.wave.read(0, len(stored) * definition.hop_length), definition)[: len(stored)]
    inner = slice(0, -definition.n_fft // definition.hop_length)
    audible = own[inner] > max(own.max() - 3 / definition.to_log10, own.min())
    return float(np.abs(stored - own)[inner][audible].sum() / max(1, audible.sum()) * definition.to_log10)


def _spread(clips: list[Clip]) -> list[Clip]:
    return clips[:: max(1, len(clips) // 16)]


def _without_wrong_mels(clips: list[Clip], definition: MelDefinition, skipped: list[str]) -> list[Clip]:
    """A few wrong mels are skipped. Where most are wrong, the others are not to be trusted either."""
    distances = [_distance(clip, definition) for clip in clips]
    limit = np.clip(OUTLIER * np.median(distances or 0), SUSPECT_DISTANCE, WRONG_DISTANCE)
    wrong = [
        f"{clip.source}: {20 * distance:.0f} dB from its recording's mel: is it another take's, normalised, in "
        "another log base, or made with other settings?"
        for clip, distance in zip(clips, distances, strict=True)
        if distance > limit
    ]
    if 2 * len(wrong) > len(clips):
        raise ValueError(wrong[0])
    skipped += wrong
    return [clip for clip, distance in zip(clips, distances, strict=True) if distance <= limit]


def _check_norm_is_raw(clips: list[Clip], metadata: Path, definition: MelDefinition) -> None:
    """The recipe trains on norm/, so that is where its users may have put an acoustic model's mels."""
    if not metadata.is_file() or (statistics := dump.find_statistics(metadata)) is None:
        return
    paths = {row["utt_id"]: row["feats"] for row in dump.read_metadata(metadata)}
    for clip in _spread([clip for clip in clips if clip.utt_id in paths and paths[clip.utt_id].is_file()]):
        with naming(paths[clip.utt_id]):
            other = as_raw(as_frames(read_array(paths[clip.utt_id]), definition), statistics, definition)[0]
            difference = np.abs(clip.mel(0, len(other)) - other[: clip.frames]).mean()
        if difference * definition.to_log10 > PREDICTED_DISTANCE:
            raise ValueError(
                f"{paths[clip.utt_id]} holds another mel than {clip.source}: choose norm/ or raw/ by giving its "
                f"{dump.METADATA} as --train-metadata and --dev-metadata"
            )


def _statistics_of(metadata: Path, rows: list[dump.Row]) -> np.ndarray:
    if (statistics := dump.find_statistics(metadata)) is None:
        raise ValueError(f"{metadata}: its features are normalised, but train/{dump.STATISTICS} is missing")
    return dump.checked_statistics(rows[0]["feats"], [statistics]) if rows else statistics


def load_data(source: DataSource, definition: MelDefinition, needs_f0: bool) -> TrainingData:
    statistics: dict[str, np.ndarray] = {}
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
                    statistics[split] = _statistics_of(path, rows[split])
    clips: dict[str, list[Clip]] = {"train": [], "dev": []}
    for split, listed in rows.items():
        for row in tqdm(listed, f"Reading {split}", disable=None, leave=False):
            if source.mels:
                row["feats"] = source.mels / f"{safe_name(row['utt_id'])}.npy"
            try:
                clips[split].append(_open_clip(row, statistics.get(split), definition, needs_f0))
            except (ValueError, FileNotFoundError) as error:
                skipped.append(f"{row['utt_id']}: {describe_error(error)}")
    if not clips["train"]:
        raise ValueError(
            f"{source.data}: no training clip is usable" + "".join(f"\n  {line}" for line in skipped[-10:])
        )
    predicted = bool(source.mels) or any(
        _distance(clip, definition) > PREDICTED_DISTANCE for clip in _spread(clips["train"])
    )
    if predicted:
        clips = {split: _without_wrong_mels(listed, definition, skipped) for split, listed in clips.items()}
    elif metadata and Path(source.data).is_dir():
        _check_norm_is_raw(clips["train"], Path(source.data, "train", "norm", dump.METADATA), definition)
    return TrainingData(clips["train"], clips["dev"], skipped, predicted)
