"""Which recordings a corpus holds, and in which split."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .audio import find_files, without_renders
from .files import read_lines, unique_names
from .pitch import f0_beside, is_f0_file, unmatched_f0

SPLITS = ("train", "dev", "test")
SPLIT_OF_NAME = dict.fromkeys(("validation", "valid", "val", "eval", "dev"), "dev") | {"train": "train", "test": "test"}
OPENCPOP_DEV_LINES = 106
MAX_DEV_CLIPS, MAX_DEV_SHARE = 16, 2 / 3


@dataclass(frozen=True)
class Recording:
    utt_id: str
    split: str
    source: Path | tuple[str, int]  # a file, or a dataset's split and row


def file_state(path: Path) -> tuple[int, int, int] | None:
    stat = path.stat() if path.exists() else None
    return stat and (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@dataclass
class Listing:
    recordings: list[Recording]
    skipped: list[str] = field(default_factory=list)  # "name: cause"

    def file_states(self) -> list[object]:
        """What changes when a file, its F0 or its split does."""
        states: list[object] = []
        for recording in self.recordings:
            assert isinstance(recording.source, Path)
            for path in (recording.source, f0_beside(recording.source)):
                states.append((recording.utt_id, recording.split, path and (str(path.resolve()), file_state(path))))
        return states


def dev_ids(ids: Sequence[str]) -> set[str]:
    """One clip in 25, chosen by a hash of its id, so that neither order nor place matters."""
    count = min(MAX_DEV_CLIPS, max(1, len(ids) // 25), len(ids) - 1)
    return set(sorted(ids, key=lambda name: hashlib.sha256(name.encode()).digest())[:count])


def _size(source: Path | tuple[str, int]) -> int:
    return 0 if isinstance(source, tuple) or not source.exists() else source.stat().st_size


def with_dev(ids: Sequence[str], splits: Sequence[str], sources: Sequence[Path | tuple[str, int]]) -> list[Recording]:
    """Where the corpus has no dev split, a few training clips become one."""
    rows = list(zip(ids, splits, sources, strict=True))
    sizes = {one: _size(source) for one, split, source in rows if split == "train"}
    dev = set() if "dev" in splits else dev_ids(list(sizes))
    if sum(sizes[one] for one in dev) > MAX_DEV_SHARE * sum(sizes.values()):  # one long take among scraps
        dev = set(sorted(sizes, key=sizes.__getitem__)[: len(dev)])
    return [Recording(one, "dev" if one in dev else split, source) for one, split, source in rows]


def find_segments(root: Path) -> Path | None:
    """Opencpop's `segments/`, from the corpus's root or from itself."""
    layouts = (folder for folder in (root / "segments", root) if (folder / "wavs").is_dir())
    return next(
        (
            folder
            for folder in layouts
            if (folder / "transcriptions.txt").is_file() and (folder / "train.txt").is_file()
        ),
        None,
    )


def _ids(path: Path) -> list[str]:
    """A line that is no clip's is an error: in test.txt it would move the border between dev and test."""
    ids = {number: line.partition("|")[0].strip() for number, line in read_lines(path) if line.strip("|")}
    for number, utt_id in ids.items():
        if not utt_id or re.search(r'[\t,;"`#=]', utt_id):
            raise ValueError(f"{path}, line {number}: expected `id|lyrics|...`, but it starts with {utt_id[:40]!r}")
    return list(ids.values())


def list_opencpop(segments: Path) -> Listing:
    """The recipe's splits: train.txt, then the first 106 lines of test.txt as dev and the rest as test."""
    transcribed, held_out = set(_ids(segments / "transcriptions.txt")), _ids(segments / "test.txt")
    splits = _ids(segments / "train.txt"), held_out[:OPENCPOP_DEV_LINES], held_out[OPENCPOP_DEV_LINES:]
    files = {path.stem: path for path in find_files(segments / "wavs")[0]}
    found, skipped = dict[str, str](), []
    for split, ids in zip(SPLITS, splits, strict=True):
        for utt_id in ids:
            if utt_id in found:
                skipped.append(f"{utt_id}: listed again, in {split}")
            elif utt_id not in transcribed:
                skipped.append(f"{utt_id}: not in transcriptions.txt")
            elif utt_id not in files:
                skipped.append(f"{utt_id}: no recording in wavs/")
            else:
                found[utt_id] = split
    named = zip(unique_names(found), found.items(), strict=True)
    return Listing([Recording(name, split, files[utt_id]) for name, (utt_id, split) in named], skipped)


def list_folder(folder: Path) -> Listing:
    paths, others = find_files(folder)
    unmatched = unmatched_f0(others, paths)
    paths, skipped = without_renders(paths)
    skipped += unmatched + [f"{path.relative_to(folder)}: not a recording" for path in others if not is_f0_file(path)]
    ids = unique_names(path.relative_to(folder).with_suffix("").as_posix() for path in paths)
    tops = [path.relative_to(folder).parts[0].lower() for path in paths]
    named = SPLIT_OF_NAME if "train" in tops else {}
    return Listing(with_dev(ids, [named.get(top, "train") for top in tops], paths), skipped)
