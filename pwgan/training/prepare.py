"""`pwgan prepare`: a corpus to the recipe's dump."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from processing import dump
from processing.builders import load_corpus
from processing.corpus import SPLITS
from processing.files import locked, read_array, staged
from processing.mel import MelDefinition

from ..labels import check_unit, completed_f0
from ..messages import notice, report_skipped
from ..model_folder import quiet_libraries
from ..plots import alignment_figure, picture_bytes

PICTURE_SECONDS = 4
COPY_SLACK_NS = 2 * 10**9  # some file systems round times to two seconds


def check_replaceable(output: Path, parts: list[str]) -> None:
    """Only what an earlier `prepare` left is replaced: not the recipe's own dump, nor features changed since."""
    is_ours = (output / dump.DEFINITION).exists()
    for folder in (output / part for part in parts):
        stamps = output / dump.DEFINITION, folder / dump.NORMALISED_BY  # each is written after its features
        latest = max((stamp.stat().st_mtime_ns for stamp in stamps if stamp.exists()), default=0) + COPY_SLACK_NS
        for path in sorted(folder.glob("[!.]*")):
            if not is_ours or path.stat().st_mtime_ns > latest or path.suffix not in (".npy", ".jsonl"):
                raise ValueError(f"{path} is not as pwgan wrote it, and would be lost: choose another output folder")


def _in_hz(rows: Iterable[dump.Row], definition: MelDefinition, skipped: list[str]) -> list[dump.Row]:
    """Without the clips whose F0 is in another unit."""
    kept = []
    for row in rows:
        try:
            if row["f0"]:
                f0, mel, wave = (read_array(Path(row[key])) for key in ("f0", "feats", "wave"))  # mapped, mostly unread
                check_unit(f0, mel, wave, definition)
            kept.append(row)
        except ValueError as error:
            skipped.append(f"{row['utt_id']}: {error}")
    return kept


def _place(row: dump.Row, folder: Path, definition: MelDefinition) -> dump.Row:
    row |= {key: Path(row[key]).replace(folder / Path(row[key]).name) for key in dump.ARRAY_KEYS if row[key]}
    given, row["f0"] = np.load(row["f0"]) if row["f0"] else None, folder / f"{row['utt_id']}_f0.npy"
    if given is None or not given.all():
        np.save(row["f0"], completed_f0(given, np.load(row["wave"]), definition))
    return row


def prepare(
    corpus: str, output: Path, definition: MelDefinition, workers: int | None = None, normalise: bool = True
) -> None:
    """Without `normalise`, stop after `raw/`, as the recipe's first command does."""
    quiet_libraries()
    parts = [f"{split}/{kind}" for split in SPLITS for kind in ("raw", "norm")]
    check_replaceable(output, parts)
    with locked(output), staged(output, [*parts, f"train/{dump.STATISTICS}"]) as stage:
        with tempfile.TemporaryDirectory(dir=stage) as cache:
            loaded, skipped = load_corpus(corpus, definition, Path(cache), workers)
            splits = {split: _in_hz(clips, definition, skipped) for split, clips in loaded.items()}
            report_skipped(skipped)
            if len(splits["train"]) == 0:
                raise ValueError(f"{corpus}: no training clip is usable")
            rows = {}
            for split, clips in splits.items():
                (folder := stage / split / "raw").mkdir(parents=True)
                rows[split] = [_place(row, folder, definition) for row in tqdm(clips, f"F0 of {split}", disable=None)]
                dump.write_metadata(folder, rows[split])
        if normalise:
            statistics = dump.compute_statistics(np.load(row["feats"]) for row in rows["train"])
            np.save(stage / "train" / dump.STATISTICS, statistics)
            for split in rows:
                dump.write_normalised(rows[split], statistics, stage / split / "norm")
        dump.write_definition(stage, definition)
        first, frames = rows["train"][0], PICTURE_SECONDS * definition.sampling_rate // definition.hop_length
        mel, wave = np.load(first["feats"])[:frames], np.load(first["wave"])[: frames * definition.hop_length]
        (stage / "alignment.png").write_bytes(picture_bytes(alignment_figure(mel, wave, definition)))
    minutes = sum(row["num_samples"] for split in rows.values() for row in split) / definition.sampling_rate / 60
    counts = ", ".join(f"{len(clips)} {split}" for split, clips in rows.items())
    notice(f"Wrote {counts} clips ({minutes:.1f} minutes) to {output}; skipped {len(skipped)}.")
