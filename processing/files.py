"""Reading text and arrays, naming outputs, and writing so that a crash leaves the last good result whole."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import unicodedata
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

MAX_TEXT_BYTES = 256 << 20
MAX_NAME_BYTES = 200
UNSAFE_CHARACTERS = r'[\\/:*?"<>|\x00-\x1f]' if os.name == "nt" else r"[\\/\x00-\x1f]"


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the name of the file at fault in front of a ValueError."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith(f"{source}:"):
            raise
        raise ValueError(f"{source}: {error}") from error


def read_text(path: Path) -> str:
    with naming(path):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError(f"text files are limited to {MAX_TEXT_BYTES >> 20} MB")
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(f"not UTF-8 text ({error.reason} at byte {error.start}): save it as UTF-8") from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    return [(number, text) for number, line in enumerate(read_text(path).split("\n"), 1) if (text := line.strip())]


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"not valid JSON ({error})") from error


def read_json(path: Path) -> dict[str, Any]:
    with naming(path):
        if not isinstance(values := parse_json(read_text(path)), dict):
            raise ValueError("expected a JSON object")
        return values


def read_array(path: Path) -> np.ndarray:
    """A memory-mapped .npy of real numbers, so that its shape can be checked before it is read."""
    with naming(path):
        try:
            array = np.lib.format.open_memmap(path, "r")
        except (ValueError, EOFError) as error:
            raise ValueError(f"not a whole .npy file of numbers ({error})") from error
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            raise ValueError("it is larger than the memory limit, and far past the limit for a clip") from error
        if array.dtype.kind not in "fiu":
            raise ValueError(f"expected real numbers, not {array.dtype}")
        return array


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def link_files(source: Path | None, folder: Path, names: Iterable[str]) -> bool:
    """Make `folder` anew, of hard links to all these files in `source`. Where that fails, there is no `folder`."""
    shutil.rmtree(folder, ignore_errors=True)
    if source is None:
        return False
    try:
        folder.mkdir(parents=True)
        for name in names:
            os.link(source / name, folder / name)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        return False
    return True


def safe_name(name: str) -> str:
    """A file name without folders, whatever the id held."""
    name = re.sub(UNSAFE_CHARACTERS, "_", name).lstrip(".") or "_"
    return name.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")


def unique_names(names: Iterable[str]) -> list[str]:
    """Safe names that differ even where case does not count. Repeats get -2, -3 and so on."""

    def key(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    wanted = [safe_name(name) for name in names]
    taken, counts, unique = set(map(key, wanted)), dict[str, int](), []
    for name in wanted:
        count = counts.get(key(name), 0) + 1
        while count > 1 and key(f"{name}-{count}") in taken:
            count += 1
        counts[key(name)] = count
        unique.append(name if count == 1 else f"{name}-{count}")
        taken.add(key(unique[-1]))
    return unique


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        if durable:
            _flush(partial)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_array(path: Path, array: np.ndarray) -> None:
    with atomic_file(path) as partial, partial.open("wb") as file:
        np.save(file, array)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold an output folder for one run. The lock dies with the process."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"{folder}: another run is writing to this folder") from None
    with lock:
        yield


@contextlib.contextmanager
def staged(folder: Path, whole: Iterable[str] = ()) -> Iterator[Path]:
    """Yield an empty folder whose files move into the locked `folder` if the block succeeds.

    Files of the same names are replaced and others stay, except at the paths in `whole`: those are replaced
    as a whole, or removed if the block did not write them.
    """
    stage, old = folder / ".staging", folder / ".replaced"
    for leftover in (stage, old):
        shutil.rmtree(leftover, ignore_errors=True)
    stage.mkdir()
    try:
        yield stage
        units = [Path(name) for name in whole]
        files = [path.relative_to(stage) for path in sorted(stage.rglob("*")) if path.is_file()]
        loose = [name for name in files if not any(name.is_relative_to(unit) for unit in units)]
        for name in loose:
            _flush(stage / name)
        old.mkdir()
        for number, name in enumerate([*loose, *units]):  # the files that mark the folder as ours come first
            source, target = stage / name, folder / name
            if name in units and (target.is_dir() or (target.exists() and not source.exists())):
                target.replace(old / str(number))
            if source.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                source.replace(target)
    finally:
        for leftover in (stage, old):
            shutil.rmtree(leftover, ignore_errors=True)


def is_hub_id(name: str) -> bool:
    """Whether this can only be meant as `org/name`. A mistyped local path is never sent to the Hub."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).parent.exists()
