import io
import json
import os
import shutil
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import soundfile
from helpers import CORPUS, PHRASE, SHARED, needs_shared, pwgan, snapshot, write_wav

from processing import dump
from processing.corpus import dev_ids
from processing.mel import MelDefinition
from processing.voice import held_note
from pwgan import load_corpus


def ids(splits):
    return {name: list(rows["utt_id"]) for name, rows in splits.items()}


@needs_shared
def test_prepare_reproduces_the_recipes_dump(tmp_path):
    assert pwgan("prepare", CORPUS, "-o", tmp_path) == 0
    reference = SHARED / "reference" / "dump"
    for path in reference.rglob("*.npy"):
        ours, theirs = np.load(tmp_path / path.relative_to(reference)), np.load(path)
        assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
        if "9002000004" not in path.name:
            np.testing.assert_allclose(ours, theirs, atol=1e-4 if "raw" in path.parts else 3e-4, rtol=0)
        elif "wave" in path.name:  # resampled, and the recipe fills its last sample with zero
            assert np.sort(np.abs(ours - theirs))[-2] < 0.03
    for path in reference.rglob("metadata.jsonl"):
        for ours, theirs in zip(
            dump.read_metadata(tmp_path / path.relative_to(reference)), dump.read_metadata(path), strict=True
        ):
            assert all(ours[key] == value for key, value in theirs.items() if key not in ("feats", "wave"))


@pytest.mark.parametrize("inside", ["", "segments"])
def test_opencpop_has_the_recipes_splits_however_its_lists_are_saved(inside, tmp_path):
    corpus = shutil.copytree(CORPUS, tmp_path / "corpus")
    for path in corpus.rglob("*.txt"):
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"  \r\n\r\n"))
    splits, skipped = load_corpus(corpus / inside)
    assert ids(splits) == {"train": ["9001000001", "9001000002"], "dev": ["9002000003"], "test": ["9002000004"]}
    assert len(skipped) == 105


def test_a_title_above_a_list_is_refused_since_it_would_shift_the_splits(tmp_path):
    listed = shutil.copytree(CORPUS, tmp_path / "corpus") / "segments/test.txt"
    listed.write_bytes(b"# exported today\n" + listed.read_bytes())
    with pytest.raises(ValueError, match=r"test\.txt, line 1"):
        load_corpus(tmp_path / "corpus")


def test_a_dump_has_relative_paths_training_statistics_and_f0(recordings, tmp_path):
    np.save(recordings / "take 0.f0.npy", np.full(141, 333.0))
    assert pwgan("prepare", recordings, "-o", tmp_path / "dump") == 0
    moved = (tmp_path / "dump").rename(tmp_path / "moved")
    rows = {
        row["utt_id"]: row
        for split in ("train", "dev")
        for row in dump.read_metadata(moved / split / "raw" / dump.METADATA)
    }
    assert str(tmp_path) not in (moved / "train/norm/metadata.jsonl").read_text()
    normalised = np.concatenate(
        [np.load(row["feats"]) for row in dump.read_metadata(moved / "train/norm/metadata.jsonl")]
    )
    np.testing.assert_allclose([normalised.mean(0) + 1, normalised.std(0)], 1, atol=1e-4)
    np.testing.assert_allclose(np.load(rows["take 0"]["f0"]), 333, rtol=1e-6)
    assert np.median(np.load(rows["take 4"]["f0"])[50:]) == pytest.approx(440, rel=0.02)
    assert (moved / "alignment.png").read_bytes().startswith(b"\x89PNG")


def test_bad_clips_are_counted_and_named_and_short_ones_kept(recordings, tmp_path, capsys):
    (recordings / "empty.wav").touch()
    (recordings / "notes.txt").write_text("hello")
    (recordings / "._take 0.wav").write_bytes(b"\0\5\x16")
    (recordings / "cut.flac").write_bytes(write_wav(tmp_path / "whole.flac").read_bytes()[:60])
    write_wav(recordings / "silent.wav", np.zeros(5000))
    write_wav(recordings / "nan.wav", np.full(5000, np.nan), subtype="FLOAT")
    write_wav(recordings / "short.wav", PHRASE[5000:5100])
    (recordings / os.fsdecode("歌.wav".encode("shift_jis"))).touch()
    assert pwgan("prepare", recordings, "-o", tmp_path / "dump") == 0
    said = capsys.readouterr().err
    assert "Skipped 7" in said and all(
        name in said for name in ("empty.wav", "notes.txt", "._take", "cut.flac", "silent.wav", "nan.wav")
    )
    assert len(list(tmp_path.glob("dump/*/raw/short_feats.npy"))) == 1
    assert (
        pwgan("train", "--data", recordings, "-o", tmp_path / "run", "--max-steps", 2, "--set", "pitch_batch_size=4")
        == 0
    )
    assert "not finite" not in capsys.readouterr().err


def test_the_cache_follows_the_files_and_the_mel(recordings):
    def state(definition=None):
        rows = load_corpus(recordings, definition)[0]["train"]
        return rows[0]["feats"], sum(rows["num_frames"])

    first = state()
    assert state() == first and state(MelDefinition(fmin=80))[0] != first[0]
    for path in recordings.iterdir():
        write_wav(path, PHRASE[:6400])
    assert state()[1] == 4 * 51


@pytest.mark.parametrize("has_links", [True, False])
def test_an_edited_corpus_shares_its_other_clips_with_the_earlier_cache(has_links, recordings, tmp_path, monkeypatch):
    def clips():
        splits = load_corpus(recordings, cache_dir=tmp_path / "cache")[0]
        return {row["utt_id"]: row for rows in splits.values() for row in rows}

    def refuse(*_):
        raise PermissionError

    np.save(recordings / "take 0.f0.npy", np.full(141, 333.0))
    before, (earlier,) = clips(), tmp_path.glob("cache/*/*/")
    write_wav(recordings / "take 1.wav", PHRASE[:6400])
    np.save(recordings / "take 2.f0.npy", np.full(141, 222.0))
    recordings = recordings.rename(tmp_path / "moved")
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    after = clips()
    shared = {name for name, row in after.items() if Path(row["wave"]).stat().st_nlink == 2}
    assert shared == ({"take 0", "take 3", "take 4"} if has_links else set())
    mel = np.load(before["take 3"]["feats"])
    shutil.rmtree(earlier)
    np.testing.assert_array_equal(np.load(after["take 3"]["feats"]), mel)
    assert [after[f"take {number}"]["num_frames"] for number in (0, 1)] == [141, 51] and not after["take 3"]["f0"]
    assert [round(np.load(after[f"take {number}"]["f0"])[50]) for number in (0, 2)] == [333, 222]


@pytest.mark.parametrize("deleted", ["take 1_feats.npy", "*_f0.npy", "*.npy", "*.arrow", "dataset_info.json"])
@pytest.mark.parametrize("edited", [False, True])
def test_a_partly_deleted_cache_is_made_whole(deleted, edited, recordings, tmp_path):
    def arrays():
        splits, skipped = load_corpus(recordings, cache_dir=tmp_path / "cache")
        rows = [row for rows in splits.values() for row in rows]
        return [np.load(row[key]).tobytes() for row in rows for key in dump.ARRAY_KEYS if row[key]], skipped

    np.save(recordings / "take 0.f0.npy", np.full(141, 333.0))
    before, files = arrays(), list((tmp_path / "cache").rglob(deleted))
    assert files
    for path in files:
        path.unlink()
    if edited:
        (recordings / "take 3.wav").touch()
    assert arrays() == before


def test_an_f0_file_is_used_or_named(recordings, tiny_folder, tmp_path, capsys):
    for name in ("take 0.F0.npy", "take 1.wav.f0.npy"):
        np.save(recordings / name, np.full(141, 333.0))
    splits, (skipped,) = load_corpus(recordings)
    assert [row["utt_id"] for rows in splits.values() for row in rows if row["f0"]] == ["take 0"]
    assert "take 1.wav.f0.npy: it is no clip's F0 file" in skipped
    assert pwgan("synthesize", recordings, "-o", tmp_path / "out", "--model", tiny_folder) == 0
    assert f"Skipped 1:\n  {skipped}" in capsys.readouterr().err


def test_rarer_containers_in_a_folder_are_recordings(tmp_path):
    kinds = {"aifc": "AIFF", "au": "AU", "bwf": "WAV", "rf64": "RF64", "wave": "WAV"}
    for suffix, kind in kinds.items():
        write_wav(tmp_path / f"{suffix}.{suffix}", format=kind)
    splits, skipped = load_corpus(tmp_path)
    assert not skipped and [row["num_frames"] for rows in splits.values() for row in rows] == [94] * len(kinds)


def test_the_dev_split_is_small_and_stable():
    names = [f"clip{number}" for number in range(100)]
    assert len(dev := dev_ids(names)) == 4 and dev_ids(names[::-1]) == dev
    assert len(dev_ids([*names, "one more"]) & dev) >= 3 and dev_ids(["alone"]) == set()


@pytest.mark.parametrize("long", ["a", "b"])
def test_a_long_take_is_not_held_out_for_a_scrap(long, tmp_path):
    for name in "ab":
        write_wav(tmp_path / f"{name}.wav", PHRASE[: 48000 if name == long else 6000])
    assert ids(load_corpus(tmp_path)[0])["train"] == [long]


def test_renders_and_labels_in_midi_numbers_stay_out_of_a_dump(tmp_path, capsys):
    for name in "abc":
        write_wav(tmp_path / f"in/{name}.wav", held_note(220, 24000, 1.0))
    assert pwgan("synthesize", tmp_path / "in/a.wav", "-o", tmp_path / "in/out") == 0
    np.save(tmp_path / "in/b.f0.npy", np.full(188, 57.0))
    assert pwgan("prepare", tmp_path / "in", "-o", tmp_path / "dump") == 0
    assert sorted(path.name[0] for path in tmp_path.glob("dump/*/raw/*_feats.npy")) == ["a", "c"]
    said = capsys.readouterr().err
    assert "a.wav: pwgan rendered it" in said and "b: the F0 must be in Hz" in said


def test_folders_named_after_splits_keep_them(tmp_path):
    for name in ("Train/a", "Train/b", "extra/c", "test/d"):
        write_wav(tmp_path / f"{name}.wav")
    found = ids(load_corpus(tmp_path)[0])
    assert found["test"] == ["test_d"] and len(found["dev"]) == 1 and len(found["train"]) == 2
    write_wav(tmp_path / "validation/e.wav")
    assert ids(load_corpus(tmp_path)[0]) == {
        "train": ["Train_a", "Train_b", "extra_c"],
        "dev": ["validation_e"],
        "test": ["test_d"],
    }
    shutil.rmtree(tmp_path / "Train")
    assert set(load_corpus(tmp_path)[0]) == {"train", "dev"}


def test_a_hugging_face_dataset_of_audio(tmp_path):
    def encoded(start):
        soundfile.write(file := io.BytesIO(), PHRASE[start : start + 16000], 48000, format="FLAC")
        return {"bytes": file.getvalue(), "path": "a.flac"}

    info = datasets.DatasetInfo(features=datasets.Features({"sound": datasets.Audio()}))
    tables = {name: pa.table({"sound": [encoded(0), encoded(9000)]}) for name in ("train", "validation")}
    datasets.DatasetDict({name: datasets.Dataset(table, info) for name, table in tables.items()}).save_to_disk(
        tmp_path / "saved"
    )
    assert pwgan("prepare", tmp_path / "saved", "-o", tmp_path / "dump") == 0
    rows = [json.loads(line) for line in (tmp_path / "dump/dev/raw/metadata.jsonl").read_text().splitlines()]
    assert [row["num_frames"] for row in rows] == [63, 63]
    (clone := tmp_path / "clone" / "data").mkdir(parents=True)
    for name, rows in datasets.load_from_disk(tmp_path / "saved").items():
        rows.with_format("arrow").to_parquet(clone / f"{name}-00000-of-00001.parquet")
    assert pwgan("prepare", clone.parent, "-o", tmp_path / "cloned") == 0
    assert snapshot(tmp_path / "cloned") == snapshot(tmp_path / "dump")
    for file in (next(clone.iterdir()), next(tmp_path.glob("saved/train/*.arrow"))):
        file.write_bytes(file.read_bytes()[:2000])
        with pytest.raises(ValueError, match=f"{file.parent.parent.name}: the dataset cannot be read"):
            load_corpus(file.parent.parent)
    arrays = datasets.Dataset.from_dict({"audio": [{"array": PHRASE[:6400].tolist(), "sampling_rate": 12000}]})
    assert load_corpus(arrays)[0]["train"][0]["num_frames"] == 101


def test_the_cache_follows_a_datasets_audio_and_not_its_file_names(tmp_path):
    def frames(source):
        return load_corpus(source)[0]["train"][0]["num_frames"]

    for samples in (6400, 12800):
        rows = datasets.Dataset.from_dict({"audio": [str(write_wav(tmp_path / "a.wav", PHRASE[:samples]))]})
        rows.cast_column("audio", datasets.Audio(decode=False)).save_to_disk(saved := tmp_path / str(samples))
        assert frames(rows) == frames(saved) == samples // 128 + 1
    assert load_corpus(saved)[0]["train"][0]["feats"] == load_corpus(saved)[0]["train"][0]["feats"]


def test_datasets_as_users_lay_them_out(tmp_path):
    wave, table = PHRASE[:6400], datasets.Dataset.from_dict
    encoded = write_wav(tmp_path / "a.wav", wave, subtype="FLOAT").read_bytes()
    for audio in (wave.tolist(), {"array": wave.tolist()}, encoded):
        (row,) = load_corpus(table({"audio": [audio], "sampling_rate": [24000]}))[0]["train"]
        np.testing.assert_array_equal(np.load(row["wave"])[:6400], wave)
    for audio, cause in (
        (wave.tolist(), "`sampling_rate`"),
        ({"array": [wave.tolist()] * 2, "sampling_rate": 24000}, "mono floats"),
        ({"array": [1000] * 6400, "sampling_rate": 24000}, "mono floats"),
    ):
        assert cause in load_corpus(table({"audio": [audio]}))[1][0]

    rows = table({"audio": [encoded]})
    splits, (skipped,) = load_corpus(dict.fromkeys(("train.clean", "testing", "invalidated"), rows))
    assert ids(splits) == {"train": ["train.clean-0000000"], "test": ["testing-0000000"]} and "invalidated" in skipped
    assert sum(map(len, load_corpus(dict.fromkeys(("alto", "tenor"), rows))[0].values())) == 2

    stems = table({name: [str(tmp_path / "a.wav")] for name in ("mixture", "vocals")})
    stems = stems.cast(datasets.Features(dict.fromkeys(stems.features, datasets.Audio(decode=False))))
    with pytest.raises(ValueError, match="mixture, vocals"):
        load_corpus(stems)
    assert len(load_corpus(stems.rename_column("vocals", "audio"))[0]["train"]) == 1

    write_wav(tmp_path / "clone/sample.wav", wave[:999])
    rows.to_parquet(tmp_path / "clone/data/train-00000-of-00001.parquet")
    assert ids(load_corpus(tmp_path / "clone")[0]) == {"train": ["train-0000000"]}


def test_prepare_repeats_exactly_and_never_replaces_other_files(recordings, tmp_path, capsys):
    assert pwgan("prepare", recordings, "-o", tmp_path / "dump") == 0
    first = snapshot(tmp_path / "dump")
    assert pwgan("prepare", recordings, "-o", tmp_path / "dump") == 0 and snapshot(tmp_path / "dump") == first
    for kind in ("norm", "raw"):
        os.utime(predicted := next(tmp_path.glob(f"dump/train/{kind}/*_feats.npy")), (time.time() + 60,) * 2)
        assert pwgan("prepare", recordings, "-o", tmp_path / "dump") == 1 and str(predicted) in capsys.readouterr().err
    mine = write_wav(tmp_path / "mine/train/raw/precious.wav")
    assert pwgan("prepare", recordings, "-o", tmp_path / "mine") == 1
    assert mine.exists() and "precious.wav" in capsys.readouterr().err
