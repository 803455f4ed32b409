"""The recipe's `dump/`: per split, `raw/` and `norm/` with a `metadata.jsonl` each, and the training statistics."""

import functools
import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from .files import naming, parse_json, read_array, read_json, read_lines, unique_names, write_text
from .mel import MelDefinition

FORMAT_VERSION = 1
METADATA, STATISTICS, DEFINITION = "metadata.jsonl", "feats_stats.npy", "features.json"
NORMALISED_BY = "normalised_by_stats.npy"  # left by `pwgan normalize`, whose folder and statistics can be any
ARRAY_KEYS = ("feats", "wave", "f0")
FEWEST_FRAMES, COMPARED_FRAMES, SAME_MEL = 8, 1000, 1e-3

type Row = dict[str, Any]


def _as_listed(listed: str, folder: Path) -> Path | None:
    return next((path for path in (folder / listed, Path(listed)) if path.is_file()), None)


def _own_copy(listed: str, folder: Path) -> Path | None:
    parts = PureWindowsPath(listed)  # reads either kind of slash
    places = folder / ".." / parts.parent.name / parts.name, folder / parts.name
    return next((place for place in places[not parts.parent.name :] if place.is_file()), None)


def _locate(listed: dict[str, str], folder: Path, is_other_dump: Callable[[Path], bool]) -> dict[str, Path]:
    """A row's files. Where all lie in another dump, this one was moved or copied, and its own files come first."""
    named = {key: _as_listed(text, folder) for key, text in listed.items()}
    has_moved = all(is_other_dump(path.parent) for path in named.values() if path)
    return {
        key: path if path and not has_moved else _own_copy(listed[key], folder) or path or folder / listed[key]
        for key, path in named.items()
    }


def read_metadata(path: Path) -> list[Row]:
    """The rows, with each array's path resolved."""
    rows, split = [], path.parent.resolve().parent

    @functools.cache
    def is_other_dump(folder: Path) -> bool:
        return folder.resolve().parent != split and (folder / METADATA).is_file()

    for number, line in read_lines(path):
        with naming(f"{path}, line {number}"):
            row = parse_json(line)
            if not isinstance(row, dict) or "utt_id" not in row or not isinstance(row.get("feats"), str):
                raise ValueError("each line needs an `utt_id` and the path of its `feats`")
            paths = _locate({key: str(row[key]) for key in ARRAY_KEYS if row.get(key)}, path.parent, is_other_dump)
            rows.append(row | paths | {"utt_id": str(row["utt_id"]).strip()})
    return rows


def write_metadata(folder: Path, rows: Iterable[Row], home: Path | None = None) -> None:
    """Paths are written relative to the folder, or to the `home` that its files are about to move to."""
    lines, home = [], (home or folder).resolve()
    for row in sorted(rows, key=lambda row: row["utt_id"]):
        paths = {key: Path(row[key]).resolve() for key in ARRAY_KEYS if row.get(key)}
        relative = {key: path.relative_to(home, walk_up=True).as_posix() for key, path in paths.items()}
        lines.append(json.dumps({key: value for key, value in (row | relative).items() if value is not None}) + "\n")
    write_text(folder / METADATA, "".join(lines))


def is_normalised(metadata: Path) -> bool:
    return metadata.resolve().parent.name == "norm" or metadata.with_name(NORMALISED_BY).is_file()


def dump_root(metadata: Path) -> Path:
    return metadata.resolve().parent.parent.parent


def find_metadata(dump: Path, split: str) -> Path | None:
    return next((path for kind in ("raw", "norm") if (path := dump / split / kind / METADATA).is_file()), None)


def compute_statistics(mels: Iterable[np.ndarray]) -> np.ndarray:
    """float32 [2, mels]: the mean and the population standard deviation, where zero becomes one."""
    count, sums, origin = 0, np.zeros((2, 1)), None
    for mel in mels:
        origin = mel[0].astype(np.float64) if origin is None else origin  # keeps a constant band's variance at zero
        shifted = mel - origin
        count, sums = count + len(mel), sums + np.stack([shifted.sum(0), np.einsum("ij,ij->j", shifted, shifted)])
    if origin is None:
        raise ValueError("there are no usable clips to take statistics from")
    mean, square = sums / count
    deviation = np.sqrt((square - mean**2).clip(min=0))
    return np.stack([mean + origin, np.where(deviation > 0, deviation, 1)]).astype(np.float32)


def read_statistics(path: Path) -> np.ndarray:
    """[2, mels] from an .npy, or from `parallel_wavegan`'s .h5."""
    with naming(path):
        if path.suffix == ".h5":
            import h5py

            with path.open("rb") as stream, h5py.File(stream) as file:
                if "mean" not in file or "scale" not in file:
                    raise ValueError("statistics need the datasets `mean` and `scale`")
                values = np.array([file["mean"][:], file["scale"][:]], np.float32)
        else:
            values = read_array(path)
        if values.ndim != 2 or len(values) != 2 or not np.isfinite(values).all() or (values[1] <= 0).any():
            raise ValueError(
                f"statistics must be [2, mels], finite, with positive scales; these are {list(values.shape)}"
            )
        return np.array(values, np.float32)


def find_statistics(metadata: Path) -> np.ndarray | None:
    """What normalised the features that this file lists."""
    places = metadata.with_name(NORMALISED_BY), dump_root(metadata) / "train" / STATISTICS
    return next((read_statistics(path) for path in places if path.is_file()), None)


def checked_statistics(feats: Path, candidates: Sequence[np.ndarray]) -> np.ndarray:
    """The first candidate, unless the clip's twin in raw/ shows that it was normalised by others."""
    try:
        normalised, raw = read_array(feats), read_array(feats.parent.resolve().with_name("raw") / feats.name)
    except (OSError, ValueError):  # a missing or damaged clip says nothing about the others
        return candidates[0]
    if normalised.shape != raw.shape or raw.shape[1:] != candidates[0].shape[1:] or len(raw) < FEWEST_FRAMES:
        return candidates[0]
    normalised, raw = (mel[:COMPARED_FRAMES].astype(np.float64) for mel in (normalised, raw))
    for mean, scale in (one for one in candidates if one.shape == candidates[0].shape):
        if np.abs(normalised * scale + mean - raw).mean() < SAME_MEL:
            return np.stack([mean, scale])
    x, y = normalised - normalised.mean(0), raw - raw.mean(0)
    if y.any() and np.abs(x * y.std(0) / x.std(0).clip(min=1e-9) - y).mean() < SAME_MEL:  # a predicted mel is further
        raise ValueError(f"{feats} was normalised by other statistics than its dump's {STATISTICS}: use raw/")
    return candidates[0]


def write_definition(dump: Path, definition: MelDefinition) -> None:
    write_text(
        dump / DEFINITION, json.dumps({"format_version": FORMAT_VERSION, **definition.to_dict()}, indent=2) + "\n"
    )


def read_definition(dump: Path) -> MelDefinition | None:
    """The dump's mel definition. The recipe's own dumps have none."""
    if not (path := dump / DEFINITION).is_file():
        return None
    with naming(path):
        if (version := (values := read_json(path)).get("format_version", 1)) > FORMAT_VERSION:
            raise ValueError(f"the dump has format version {version}, newer than {FORMAT_VERSION}: upgrade pwgan")
        return MelDefinition.of(values)


def check_definition(metadata: Path, definition: MelDefinition) -> None:
    if (stored := read_definition(dump_root(metadata))) and (differences := stored.differences(definition)):
        raise ValueError(f"{metadata}: the dump and the model use different mels: {differences}")


def write_normalised(
    rows: Iterable[Row], statistics: np.ndarray, folder: Path, copy_waves: bool = True, home: Path | None = None
) -> None:
    """Normalised features, and copies of the other arrays, named after their ids."""
    folder.mkdir(parents=True, exist_ok=True)
    written, rows = [], list(rows)
    for row, stem in zip(rows, unique_names(row["utt_id"] for row in rows), strict=True):
        if (mel := read_array(Path(row["feats"]))).shape[1:] != statistics.shape[1:]:
            raise ValueError(
                f"{row['feats']}: its shape is {list(mel.shape)}, but the statistics have {statistics.shape[1]} bins"
            )
        paths = {key: Path(row[key]) for key in ARRAY_KEYS if row.get(key)}
        np.save(folder / f"{stem}_feats.npy", (mel - statistics[0]) / statistics[1])
        for key in paths if copy_waves else ["feats"]:
            if key != "feats":
                shutil.copyfile(paths[key], folder / f"{stem}_{key}.npy")
            paths[key] = (home or folder) / f"{stem}_{key}.npy"
        written.append({"utt_id": row["utt_id"], **paths})
    write_metadata(folder, written, home)
