"""`datasets` builders that turn a corpus into features.

A row has the keys of the recipe's `metadata.jsonl`. Its arrays are .npy files in the cache, so that a training crop
reads only its own bytes and memory does not grow with the corpus. `datasets` swaps this module's `Path` for a
subclass, so nothing here may test for it.
"""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from .audio import open_audio, read_audio
from .corpus import SPLITS, Listing, Recording, find_segments, list_folder, list_opencpop, with_dev
from .dataset_audio import audio_table, content_digest, is_dataset, load_dataset, our_splits, read_row
from .dump import ARRAY_KEYS
from .files import file_digest, is_hub_id, link_files, read_array, unique_names
from .mel import MelDefinition, fit_to_frames, log_mel
from .pitch import f0_beside, read_f0

TEXT_COLUMNS, COUNT_COLUMNS = ("utt_id", "feats", "wave", "f0", "problem"), ("num_samples", "num_frames")
CLIPS = "clips"  # a folder for each, named after all that its arrays depend on


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:20]


def _contents(recording: Path, track: Path | None) -> list[str]:
    with open_audio(recording):  # refuses a file past the limits before all of it is read
        return [file_digest(path) for path in (recording, track) if path]


@dataclass
class CorpusConfig(datasets.BuilderConfig):
    fingerprint: str = ""  # of the files and the mel definition; it keys the cache


class CorpusBuilder(datasets.GeneratorBasedBuilder):
    BUILDER_CONFIG_CLASS = CorpusConfig
    VERSION = datasets.Version("1.2.0")  # raised when decoding changes, so that no older cache is used

    def __init__(
        self, source: Any, definition: MelDefinition, cache_dir: Path | None = None, workers: int | None = None
    ) -> None:
        self.definition, self.workers = definition, workers or os.cpu_count()
        self.listing, state = self.list_recordings(source)
        if not any(recording.split == "train" for recording in self.listing.recordings):
            raise ValueError(f"{source}: found no recordings to train on")
        root = Path(cache_dir or datasets.config.HF_DATASETS_CACHE).resolve()
        fingerprint = _digest(str(root), definition, state)
        super().__init__(cache_dir=str(root), config_name=fingerprint, fingerprint=fingerprint)

    def list_recordings(self, source: Any) -> tuple[Listing, object]:
        """The recordings, and something that changes whenever one of them does."""
        raise NotImplementedError

    def read(self, recording: Recording) -> np.ndarray:
        assert not isinstance(recording.source, tuple)
        return read_audio(recording.source, self.definition.sampling_rate)

    def _info(self) -> datasets.DatasetInfo:
        kinds = dict.fromkeys(TEXT_COLUMNS, "string") | dict.fromkeys(COUNT_COLUMNS, "int64")
        return datasets.DatasetInfo(
            features=datasets.Features({name: datasets.Value(kind) for name, kind in kinds.items()})
        )

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        earlier = Path(self.cache_dir).parent.parent.glob(f"*/{self.VERSION}/{CLIPS}/*")
        self.earlier_clips = {folder.name: folder for folder in earlier}
        present = {recording.split for recording in self.listing.recordings}
        return [datasets.SplitGenerator(split, gen_kwargs={"split": split}) for split in SPLITS if split in present]

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, Any]]]:  # type: ignore[override]
        recordings = sorted((one for one in self.listing.recordings if one.split == split), key=lambda one: one.utt_id)
        with ThreadPoolExecutor(self.workers) as pool:  # decoding, resampling and the FFT all release the GIL
            yield from enumerate(pool.map(self._extract, recordings))

    def _arrays(self, recording: Recording, track: Path | None) -> dict[str, np.ndarray]:
        wave = self.read(recording)
        if (peak := np.abs(wave).max()) == 0:
            raise ValueError("it is silent")
        wave = wave / max(peak, np.float32(1))
        mel = log_mel(wave, self.definition)
        f0 = read_f0(track, mel, self.definition) if track else None
        arrays = {"feats": mel, "wave": fit_to_frames(wave, len(mel), self.definition.hop_length)}
        return arrays if f0 is None else arrays | {"f0": f0}

    def _extract(self, recording: Recording) -> dict[str, Any]:
        row: dict[str, Any] = dict.fromkeys((*TEXT_COLUMNS, *COUNT_COLUMNS)) | {"utt_id": recording.utt_id}
        file = None if isinstance(recording.source, tuple) else recording.source
        track = file and f0_beside(file)
        names = {key: f"{recording.utt_id}_{key}.npy" for key in ARRAY_KEYS if track or key != "f0"}
        try:
            digest = _digest(self.definition, recording.utt_id, _contents(file, track) if file else self.config.name)
            folder = Path(self._output_dir, CLIPS, digest)  # `datasets` moves it to `cache_dir` when all is written
            is_linked = link_files(self.earlier_clips.get(digest), folder, names.values())
            arrays = {} if is_linked else self._arrays(recording, track)
        except (ValueError, OSError) as error:
            problem = f"{file or recording.utt_id}: {error}"
            return row | {"problem": problem.encode(errors="backslashreplace").decode()}  # Arrow takes only UTF-8
        folder.mkdir(parents=True, exist_ok=True)
        for key, array in arrays.items():
            np.save(folder / names[key], array)
        row |= {key: str(Path(self.cache_dir, CLIPS, digest, names[key])) for key in arrays or names}
        frames = len(read_array(folder / names["feats"]))
        return row | {"num_samples": frames * self.definition.hop_length, "num_frames": frames}

    def _cached_splits(self) -> Any:
        """None if some of their files have been deleted, as by a clean-up of old ones."""
        try:
            splits = self.as_dataset() if self.info.splits else {}
        except FileNotFoundError:
            return None
        paths = (path for rows in splits.values() for key in ARRAY_KEYS for path in rows[key] if path)
        return splits if splits and all(map(os.path.exists, paths)) else None

    def _prepared_splits(self) -> Any:
        try:
            self.download_and_prepare()
            if splits := self._cached_splits():
                return splits
            self.download_and_prepare(download_mode="reuse_cache_if_exists")  # builds it again
        except datasets.exceptions.DatasetGenerationError as error:
            raise error.__cause__ or error from None  # such as a full disk
        return self.as_dataset()

    def load(self) -> tuple[datasets.DatasetDict, list[str]]:
        """The usable clips by split, and a line for each one that was skipped."""
        splits, skipped = datasets.DatasetDict(), list(self.listing.skipped)
        for name, rows in self._prepared_splits().items():
            problems = list(rows["problem"])
            skipped += [problem for problem in problems if problem]
            usable = [index for index, problem in enumerate(problems) if not problem]
            splits[str(name)] = rows.select(usable, keep_in_memory=True).remove_columns("problem")
        return splits, skipped


class OpencpopBuilder(CorpusBuilder):
    """Opencpop, from its root or from `segments/`, in the recipe's splits."""

    def list_recordings(self, source: Any) -> tuple[Listing, object]:
        if (segments := find_segments(Path(source))) is None:
            raise ValueError(f"{source}: Opencpop needs wavs/, transcriptions.txt, train.txt and test.txt")
        return (listing := list_opencpop(segments)), listing.file_states()


class FolderBuilder(CorpusBuilder):
    """Every recording under a folder, with a few whole clips set aside as dev."""

    def list_recordings(self, source: Any) -> tuple[Listing, object]:
        return (listing := list_folder(Path(source))), listing.file_states()


class HubBuilder(CorpusBuilder):
    """A Hugging Face dataset of audio: its id, a folder of Parquet files or from `save_to_disk`, or the object."""

    def list_recordings(self, source: Any) -> tuple[Listing, object]:
        if isinstance(source, str | os.PathLike):
            source = load_dataset(str(source))
        given = {str(name): rows for name, rows in (source if isinstance(source, dict) else {"train": source}).items()}
        splits = our_splits(list(given))
        self.tables = {name: audio_table(given[name]) for name in splits}
        places = [(name, row) for name, rows in self.tables.items() for row in range(len(rows))]
        ids = unique_names(f"{name}-{row:07d}" for name, row in places)
        skipped = [f"the split {name}: it is not named train, dev or test" for name in given if name not in splits]
        listing = Listing(with_dev(ids, [splits[name] for name, _ in places], places), skipped)
        return listing, [(name, content_digest(rows)) for name, rows in self.tables.items()]

    def read(self, recording: Recording) -> np.ndarray:
        assert isinstance(recording.source, tuple)
        name, row = recording.source
        return read_row(self.tables[name], row, self.definition.sampling_rate)


def load_corpus(
    source: Any, definition: MelDefinition | None = None, cache_dir: Path | None = None, workers: int | None = None
) -> tuple[datasets.DatasetDict, list[str]]:
    """Features of Opencpop, a folder of recordings or a Hugging Face dataset; and what was skipped, with causes."""
    builder: type[CorpusBuilder] = HubBuilder
    if isinstance(source, str | os.PathLike):
        folder = Path(source)
        if folder.is_dir() and not is_dataset(folder):
            builder = OpencpopBuilder if find_segments(folder) else FolderBuilder
        elif not folder.is_dir() and (folder.exists() or not is_hub_id(str(source))):
            raise ValueError(
                f"{source}: {'give the folder that holds the recordings' if folder.exists() else 'no such folder'}"
            )
    return builder(source, definition or MelDefinition(), cache_dir, workers).load()
