"""The recipe's command lines, as its scripts type them."""

import shlex
import shutil
import sys

import numpy as np
import pytest
from helpers import CORPUS, DATA, needs, pwgan, read_wav, snapshot, tiny_training

from processing.dump import read_metadata
from pwgan import OnnxVocoder
from pwgan.convert.convert import read_peer_model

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
