"""The recipe's command lines, as its scripts type them."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import CORPUS, DATA, needs, pwgan, read_wav, snapshot, tiny_training

from processing.dump import read_definition, read_metadata
from pwgan import OnnxVocoder
from pwgan.convert.convert import read_peer_model
from pwgan.settings import read_yaml
from pwgan.training.checkpoints import list_checkpoints, read_header

CASE = DATA / "reference/paddle-pwgan"


def typed(line):
    return pwgan(*shlex.split(line))


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    """A working folder after stage 0."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(CORPUS, "Opencpop")
    shutil.copy(CASE / "default.yaml", "default.yaml")
    assert not typed(
        "preprocess --rootdir=~/Opencpop/segments --dataset=opencpop --dumpdir=dump"
        " --dur-file=Opencpop/segments/transcriptions.txt --config=default.yaml --cut-sil=False --num-cpu=2"
    )
    assert not typed('compute_statistics --metadata=dump/train/raw/metadata.jsonl --field-name="feats"')
    for split in ("train", "dev", "test"):
        assert not typed(
            f"normalize --metadata=dump/{split}/raw/metadata.jsonl --dumpdir=dump/{split}/norm "
            "--stats=dump/train/feats_stats.npy"
        )
    return tmp_path


def test_stage_0_in_three_commands_equals_prepare(experiment):
    assert not typed("prepare Opencpop -o ours")
    ours, theirs = snapshot(experiment / "ours"), snapshot(experiment / "dump")
    assert {name: theirs[name] for name in ours} == ours
    assert not typed(
        "normalize --metadata dump/dev/raw/metadata.jsonl --dumpdir light --stats "
        "dump/train/feats_stats.npy --skip-wav-copy"
    )
    assert read_metadata(experiment / "light/metadata.jsonl")[0]["wave"].samefile("dump/dev/raw/9002000003_wave.npy")


def test_train_and_synthesize(experiment):
    assert not typed(
        "train --train-metadata=dump/train/norm/metadata.jsonl --dev-metadata=dump/dev/norm/metadata.jsonl"
        " --config=default.yaml --output-dir=exp/default --ngpu=0"
    )
    common = "synthesize --config=default.yaml --test-metadata=dump/test/norm/metadata.jsonl --generator-type=pwgan"
    common += " --ngpu=0"
    assert not typed(f"{common} --checkpoint=exp/default/checkpoints/snapshot_iter_4.pdz --output-dir=exp/default/test")
    assert not typed("synthesize dump/test/raw --model exp/default -o ours --device cpu")
    np.testing.assert_allclose(read_wav("exp/default/test/9002000004.wav"), read_wav("ours/9002000004.wav"), atol=1e-4)
    assert not typed(f"{common} --checkpoint={CASE}/snapshot_iter_4.pdz --output-dir=theirs --float")
    expected = read_peer_model(CASE).generator(np.load("dump/test/raw/9002000004_feats.npy"), seed=0)
    np.testing.assert_allclose(read_wav("theirs/9002000004.wav"), expected, atol=1e-4)


def test_flags_are_ignored_with_a_notice_or_refused(experiment, capsys):
    assert not typed("compute_statistics --metadata dump/train/raw/metadata.jsonl --use-relative-path True --verbose 1")
    assert "ignored: --use-relative-path, --verbose" in capsys.readouterr().err
    for line, cause in (
        ("preprocess --rootdir Opencpop --dumpdir dump --cut-sil true", "--cut-sil"),
        ("train --data dump -o run --ngpu 2", "accelerate launch"),
        ("run Opencpop -o run --ngpu 2 --stop-stage 1", "accelerate launch"),
        (f"synthesize dump/test -o out --checkpoint {CASE} --generator-type hifigan", "not a hifigan"),
        (
            "normalize --metadata dump/dev/raw/metadata.jsonl --dumpdir dump/dev/raw --stats "
            "dump/train/feats_stats.npy",
            "another folder",
        ),
    ):
        assert typed(line) == 1 and cause in capsys.readouterr().err


def test_only_the_last_stages_need_the_export_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    command = ["run", CORPUS, "-o", tmp_path, *tiny_training("noise", "opencpop"), "--max-steps", 1]
    for words in (command, ["export", "default", "-o", tmp_path]):
        assert pwgan(*words) == 1 and ".[export]" in capsys.readouterr().err
    assert pwgan(*command, "--stop-stage", 2) == 0 and (tmp_path / "test/9002000004.wav").exists()


@needs("optimum")
def test_export_and_quantise(experiment):
    assert not typed(
        "dygraph_to_static --type=voc --voc=pwgan_opencpop --voc_config=default.yaml "
        f"--voc_ckpt={CASE}/snapshot_iter_4.pdz"
        f" --voc_stat={CASE}/feats_stats.npy --inference_dir=inference/"
    )
    io = np.load(CASE / "io.npz")
    wave = OnnxVocoder("inference/pwgan_opencpop/model.onnx")(io["logmel"], noise=io["noise"][0, 0])
    np.testing.assert_allclose(wave, io["wave"][:, 0], atol=1e-4)
    assert not typed(f"export {DATA / 'noise_model'} -o inference/pwgan_opencpop")
    assert not typed(
        "PTQ_static --dev-metadata=dump/dev/raw/metadata.jsonl --inference_dir inference --model_name "
        "pwgan_opencpop --onnx_format=True"
    )
    assert len(OnnxVocoder("inference/pwgan_opencpop_quant/model_quantized.onnx")(io["logmel"])) == 64 * 128
    assert not typed("synthesize dump/test/raw --model inference/pwgan_opencpop_quant -o out")
    quantised = Path("inference/pwgan_opencpop_quant")
    (users_own := quantised / "model_streaming_quantized.onnx").write_bytes(b"another tool's graph")
    assert typed("PTQ_static --dev-metadata=dump --inference_dir inference --model_name pwgan_opencpop") == 1
    again = "export --type=voc --voc=pwgan_opencpop --inference_dir=inference --voc_ckpt="
    assert not typed(f"{again}{DATA / 'noise_model'}") and (quantised / "model_quantized.onnx").exists()
    assert not typed(f"{again}{CASE}") and list(quantised.glob("*.onnx")) == [users_own]
    assert users_own.read_bytes() == b"another tool's graph"


@needs("optimum")
def test_all_five_stages_are_safe_to_repeat(tmp_path, capsys):
    command = [
        "run",
        CORPUS,
        "-o",
        tmp_path,
        "--from",
        DATA / "noise_model",
        "--max-steps",
        2,
        "--batch-size",
        2,
        "--crop-frames",
        32,
    ]
    assert pwgan(*command, "--stage", 2) == 1 and "stages before 2" in capsys.readouterr().err
    assert pwgan(*command) == 0
    first = snapshot(tmp_path)
    assert {
        "model/model.safetensors",
        "test/9002000004.wav",
        "inference/model.onnx",
        "inference/model_quantized.onnx",
    } <= first.keys()
    assert pwgan(*command, "--stop-stage", 3) == 0
    again = snapshot(tmp_path)
    assert all(
        again[name] == first[name] for name in first if name.endswith((".npy", ".safetensors", ".wav", "model.onnx"))
    )


def test_fine_tuning_does_not_wait_out_the_recipes_delay_again(experiment):
    settings = read_yaml(CASE / "default.yaml") | {"discriminator_train_start_steps": 100_000}
    Path("recipe.yaml").write_text(yaml.safe_dump(settings))
    assert not typed(f"convert {CASE} -o old")
    for folder, flags, delay in (
        ("tuned", "--from old --max-steps 2", 0),
        ("tuned", "--max-steps 3", 0),
        ("waiting", "--from old --max-steps 1 --set discriminator_start=7", 7),
        ("new", "--max-steps 1", 100_000),
    ):
        assert not typed(f"train --config recipe.yaml --data dump -o {folder} {flags}")
        assert read_header(list_checkpoints(Path(folder))[-1])["settings"]["discriminator_start"] == delay
    assert Path("tuned/discriminator").is_dir()


def test_a_listed_file_is_read_unless_the_whole_dump_was_copied(experiment):
    def list_absolutely(metadata, **changes):
        (row,) = read_metadata(metadata)
        metadata.write_text(json.dumps({key: str(value) for key, value in (row | changes).items()}))

    list_absolutely(metadata := experiment / "dump/test/norm/metadata.jsonl")
    shutil.copytree("dump", "copy")
    own = Path("copy/test/norm/9002000004_feats.npy").absolute()
    assert read_metadata(own.with_name("metadata.jsonl"))[0]["feats"].samefile(own)
    list_absolutely(metadata, feats=own)
    assert read_metadata(metadata)[0]["feats"].samefile(own)
    own.with_name("metadata.jsonl").unlink()
    metadata.write_text(json.dumps({"utt_id": "a", "feats": str(own)}))
    assert read_metadata(metadata)[0]["feats"].samefile(own)


def test_features_that_the_models_statistics_normalised(experiment, capsys):
    shutil.copytree(CASE, "theirs")
    np.save("theirs/feats_stats.npy", other := np.load("dump/train/feats_stats.npy") * [[1.1], [0.8]])
    for raw in Path("dump").glob("*/raw/*_feats.npy"):
        np.save(raw.parent.with_name("norm") / raw.name, (np.load(raw) - other[0]) / other[1])
    for stamp in Path("dump").glob("*/norm/normalised_by_stats.npy"):  # the recipe leaves none
        stamp.unlink()
    for kind in ("raw", "norm"):
        assert not typed(f"synthesize dump/test/{kind} --checkpoint theirs -o {kind} --float")
    np.testing.assert_allclose(read_wav("norm/9002000004.wav"), read_wav("raw/9002000004.wav"), atol=1e-4)
    for line in ("synthesize dump/test/norm -o out", "train --train-metadata dump/train/norm/metadata.jsonl -o run"):
        assert typed(line) == 1 and "other statistics" in capsys.readouterr().err
    Path("dump/test/raw/9002000004_feats.npy").write_bytes(b"damaged")
    assert not typed("synthesize dump/test/norm -o out --no-mel-check")


def test_a_slip_between_raw_and_norm_loses_nothing(experiment, capsys):
    before = snapshot(experiment / "dump")
    for line, cause in (
        ("compute_statistics --metadata dump/train/norm/metadata.jsonl", "normalised already"),
        (
            "normalize --metadata dump/dev/raw/metadata.jsonl --dumpdir dump/train/raw --stats "
            "dump/train/feats_stats.npy",
            "would be lost",
        ),
    ):
        assert typed(line) == 1 and cause in capsys.readouterr().err
    assert snapshot(experiment / "dump") == before


def test_a_resumed_run_prepares_its_own_mel(tmp_path):
    command = ["run", CORPUS, "-o", tmp_path, "--stop-stage", 1, "--max-steps"]
    assert pwgan(*command, 1, *tiny_training("noise", "opencpop"), "--set", "features.fmin=80") == 0
    assert pwgan(*command, 2) == 0 and read_definition(tmp_path / "dump").fmin == 80
