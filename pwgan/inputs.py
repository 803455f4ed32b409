"""What the commands take as input: recordings, mels, folders of them, and the recipe's metadata.jsonl."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from processing import dump
from processing.audio import (
    AUDIO_SUFFIXES,
    UNDECODED_SUFFIXES,
    find_files,
    is_own_output,
    open_audio,
    read_audio,
    without_renders,
)
from processing.files import naming, read_array, read_lines
from processing.mel import MelDefinition, log_mel
from processing.mel_checks import as_frames, as_raw, check_plausible
from processing.pitch import f0_beside, is_f0_file, read_f0, tracks_of, unmatched_f0

from .messages import report_skipped


@dataclass(frozen=True)
class Input:
    name: str
    path: Path
    metadata: Path | None = None  # the file that listed it
    wave: Path | None = None  # its recording, in a dump


@dataclass(frozen=True)
class MelOptions:
    log_base: str | None = None
    check: bool = True


class Features(NamedTuple):
    mel: np.ndarray  # raw log-mel
    f0: np.ndarray | None = None
    wave: np.ndarray | None = None  # the recording, where there is one


def _is_audio_folder(folder: Path) -> bool:
    """Hugging Face's layout has a metadata.jsonl too, which describes the recordings beside it."""
    return any('"file_name"' in line and '"feats"' not in line for _, line in read_lines(folder / dump.METADATA)[:1])


def _list(path: Path, output: Path | None = None) -> list[Input]:
    if (path / dump.METADATA).is_file() and not _is_audio_folder(path):
        path /= dump.METADATA
    if path.suffix.lower() == ".jsonl":
        return [Input(row["utt_id"], row["feats"], path, row.get("wave")) for row in dump.read_metadata(path)]
    if not path.is_dir():
        return [Input(path.stem, path)]
    for split in (path / "dev", path / "train", path):  # a dump, or one of its splits
        if metadata := dump.find_metadata(split, ""):
            if split != path:
                raise ValueError(f"{path}: this is a dump; name one split of it, such as {split}")
            return _list(metadata)
    files, others = find_files(path, AUDIO_SUFFIXES | {".npy"})
    skipped = [f"{file}: convert it to WAV or FLAC" for file in others if file.suffix.lower() in UNDECODED_SUFFIXES]
    clips = [file for file in files if not (is_f0_file(file) or file.name.lower().endswith("_stats.npy"))]
    skipped += unmatched_f0(files, clips)
    if output:
        output = output.resolve()
        clips = [file for file in clips if not (file.parent.resolve() == output and is_own_output(file))]
    clips, renders = without_renders(clips)
    report_skipped(skipped + renders)
    return [Input(file.stem, file) for file in clips]


def list_inputs(paths: Sequence[Path], output: Path | None = None) -> list[Input]:
    """What an earlier run wrote to `output` is not taken from a folder."""
    if not paths:
        raise ValueError("give at least one INPUT: audio, an .npy log-mel, a folder or a metadata.jsonl")
    inputs = []
    for path in paths:
        if not (found := _list(path, output)):
            raise ValueError(f"{path}: found no recordings or mels in it")
        inputs += found
    beside = tracks_of(item.path for item in inputs)  # a shell's `*.npy` names F0 files too
    return [item for item in dict.fromkeys(inputs) if item.path not in beside]


def check_only_recording(inputs: Sequence[Input]) -> None:
    """Refuse a lone recording by its header, before a model takes seconds to load for nothing."""
    if len(inputs) == 1 and (path := inputs[0].path).suffix.lower() != ".npy":
        with naming(path), open_audio(path):
            pass


def _normalised_by(feats: Path, metadata: Path, of_model: np.ndarray | None) -> np.ndarray:
    if not (candidates := [one for one in (dump.find_statistics(metadata), of_model) if one is not None]):
        raise ValueError(
            f"it is normalised, and neither its dump (train/{dump.STATISTICS}) nor the model has statistics"
        )
    return dump.checked_statistics(feats, candidates)


def read_features(
    item: Input, definition: MelDefinition, statistics: np.ndarray | None = None, options: MelOptions | None = None
) -> Features:
    """`statistics` are the model's, for normalised features whose dump has lost its own or did not use them."""
    options, wave, undone = options or MelOptions(), None, None
    with naming(item.path):
        if item.path.suffix.lower() != ".npy":
            mel = log_mel(wave := read_audio(item.path, definition.sampling_rate), definition)
        else:
            normalised = item.metadata and dump.is_normalised(item.metadata)
            mel = as_frames(read_array(item.path), definition, None if normalised else options.log_base)
            if item.metadata:
                dump.check_definition(item.metadata, definition)
                wave = read_array(item.wave) if item.wave and item.wave.is_file() else None
                undone = _normalised_by(item.path, item.metadata, statistics) if normalised else None
            mel, padding = as_raw(mel, undone, definition)
            if options.check:
                check_plausible(mel[~padding] if padding.any() else mel, definition)
    track = f0_beside(item.path)
    return Features(mel, read_f0(track, mel, definition) if track else None, wave)
