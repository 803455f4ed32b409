"""The audio in a Hugging Face dataset, read from its Arrow tables, so that `datasets` needs no decoder."""

import hashlib
import io
import re
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from .audio import check_duration, check_rate, checked_wave, find_files, read_audio, resample
from .corpus import SPLIT_OF_NAME, file_state

RATE = "sampling_rate"


def _is_saved_dataset(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))


def is_dataset(folder: Path) -> bool:
    """Parquet files may come with a sample, and recordings with a table of metadata, so the larger kind counts."""
    if _is_saved_dataset(folder):
        return True
    recordings, others = find_files(folder)
    tables = [path for path in others if path.suffix == ".parquet"]
    return bool(tables) and _size(tables) > _size(recordings)


def _size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())


def load_dataset(name: str) -> Any:
    try:
        return (datasets.load_from_disk if _is_saved_dataset(Path(name)) else datasets.load_dataset)(name)
    except (OSError, ValueError, datasets.exceptions.DatasetGenerationError) as error:
        what = "the dataset cannot be read" if Path(name).exists() else "no such folder, and no dataset from the Hub"
        raise ValueError(f"{name}: {what} ({error.__cause__ or error})") from error


def our_splits(names: list[str]) -> dict[str, str]:
    """By a name's first word. Other names are trained on only where none says `train`, as with one for each singer."""
    known = {name: SPLIT_OF_NAME.get(re.split("[^a-z]", name.lower())[0].removesuffix("ing")) for name in names}
    other = None if "train" in known.values() else "train"
    return {name: ours for name, split in known.items() if (ours := split or other)}


def audio_table(rows: Any) -> Any:
    """The audio column, then the rate's if it has one of its own."""
    audio = [column for column, kind in rows.features.items() if isinstance(kind, datasets.Audio)]
    if not (audio := ["audio"] if "audio" in rows.features else audio):
        raise ValueError(f"the dataset has no audio column among {', '.join(rows.column_names)}")
    if len(audio) > 1:
        raise ValueError(f"the dataset has the audio columns {', '.join(audio)}: name the one to train on `audio`")
    return rows.select_columns(audio + [RATE] * (RATE in rows.features)).with_format("arrow")


def content_digest(table: Any) -> str:
    """A dataset's own fingerprint stays the same when it is made again from changed files of the same names."""
    digest = hashlib.sha256()
    for row in table.iter(1):
        for batch in row.to_batches():
            digest.update(batch.serialize())
        for column in row.flatten().columns:
            if str(column.type).endswith("string") and (path := column[0].as_py()):
                digest.update(repr(file_state(Path(path))).encode())
    return digest.hexdigest()


def _from_array(samples: list[Any], own_rate: int | None, rate: int) -> np.ndarray:
    if own_rate is None:
        raise ValueError(f"its samples need a `{RATE}`, beside them or in a column of its own")
    if (wave := np.array(samples)).ndim != 1 or wave.dtype.kind != "f":
        raise ValueError(f"its samples must be mono floats, not {wave.dtype} of shape {list(wave.shape)}")
    check_rate(own_rate)
    check_duration(len(wave) / own_rate)
    return resample(checked_wave(wave.astype(np.float32)), own_rate, rate)


def read_row(table: Any, index: int, rate: int) -> np.ndarray:
    """A row holds a path, a file's bytes or samples, bare or under those keys."""
    (row,) = table[index].to_pylist()
    own_rate, (audio,) = row.pop(RATE, None), row.values()
    if not isinstance(audio, dict):
        audio = {"path" if isinstance(audio, str) else "bytes" if isinstance(audio, bytes) else "array": audio}
    if audio.get("array") is not None:
        return _from_array(audio["array"], audio.get(RATE, own_rate), rate)
    if audio.get("bytes"):
        return read_audio(io.BytesIO(audio["bytes"]), rate)
    if not audio.get("path"):
        raise ValueError("its row holds no audio")
    return read_audio(datasets.utils.file_utils.xopen(audio["path"], "rb"), rate)
