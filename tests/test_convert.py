import json
import os
import pickle
import shutil

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import DATA, SHARED, needs_shared, pwgan, python

from pwgan.convert.convert import find_checkpoint
from pwgan.convert.unpickling import unpickle
from pwgan.model_folder import load_discriminator, load_model

PADDLE, MELGAN = DATA / "reference/paddle-pwgan", DATA / "reference/kb-mb_melgan"
OTHERS = ["paddle-hifigan", "paddle-mb_melgan", "paddle-style_melgan", "kb-pwgan", "kb-hifigan", "kb-style_melgan"]


def converted(source, output, *flags):
    assert pwgan("convert", source, "-o", output, *flags) == 0
    return load_model(str(output))


@pytest.mark.parametrize(
    "case",
    [PADDLE, MELGAN, *(pytest.param(SHARED / "reference" / name, marks=needs_shared) for name in OTHERS)],
    ids=lambda case: case.name,
)
def test_every_reference_case_converts_and_matches(case, tmp_path):
    io, is_style = np.load(case / "io.npz"), "style" in case.name
    noise = None if "noise" not in io else io["noise"][0] if is_style else io["noise"][0, 0]
    wave = converted(case, tmp_path)(io["logmel"], noise=noise)
    np.testing.assert_allclose(wave, io["wave"][:, 0], atol=2e-4 if is_style else 1e-5, rtol=0)
    assert load_discriminator(str(tmp_path))(torch.zeros(1, 4096)).isfinite().all()


def test_an_unversioned_config_gets_the_old_pqmf_cutoff(tmp_path):
    (config := tmp_path / "old.yml").write_text((MELGAN / "config.yml").read_text().replace("version: 0.6.2a", ""))
    io = np.load(MELGAN / "io.npz")
    np.testing.assert_allclose(
        converted(MELGAN, tmp_path / "out", "--config", config)(io["logmel"]), io["wave_no_version"][:, 0], atol=1e-5
    )


def test_an_experiment_in_the_recipes_layout_gives_its_latest_snapshot(tmp_path):
    for source, target in (
        ("snapshot_iter_4.pdz", "exp/default/checkpoints/snapshot_iter_10.pdz"),
        ("io.npz", "exp/default/checkpoints/snapshot_iter_9.pdz"),
        ("default.yaml", "exp/default/default.yaml"),
        ("feats_stats.npy", "dump/train/feats_stats.npy"),
    ):
        (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PADDLE / source, tmp_path / target)
    assert (
        converted(tmp_path / "exp/default", tmp_path / "out").config.mean
        == np.load(PADDLE / "feats_stats.npy")[0].tolist()
    )


def test_a_converted_model_fine_tunes_with_its_discriminator(recordings, tmp_path):
    converted(MELGAN, tmp_path / "model")
    assert (
        pwgan(
            "train",
            "--data",
            recordings,
            "-o",
            tmp_path / "run",
            "--from",
            tmp_path / "model",
            "--max-steps",
            2,
            "--batch-size",
            2,
        )
        == 0
    )
    before, after = (load_discriminator(str(tmp_path / name)).critics[0].layers[0].weight for name in ("model", "run"))
    assert 0 < (after - before).abs().max() < 0.01


def test_converting_again_keeps_an_edited_card(tmp_path):
    for _ in range(2):
        converted(MELGAN, tmp_path)
    assert not list(tmp_path.glob("README.*.md"))
    (card := tmp_path / "README.md").write_text(edited := card.read_text() + "My licence.")
    converted(MELGAN, tmp_path)
    assert (tmp_path / "README.edited-1.md").read_text() == edited != card.read_text()


def test_convert_pushes(hub, tmp_path):
    python(
        "-m", "pwgan", "convert", PADDLE, "-o", tmp_path / "out", "--push-to-hub", "org/old", "--public", env=hub.env
    )
    assert {"model.safetensors", "discriminator/model.safetensors", "README.md"} <= hub.repositories["org/old"].keys()
    assert not hub.private["org/old"]
    generator = hub.repositories["org/old"]["model.safetensors"]
    del hub.repositories["org/old"]["discriminator/model.safetensors"]
    push = "import sys, pwgan; pwgan.PWGanDiscriminator.from_pretrained(sys.argv[1]).push_to_hub('org/old')"
    python("-c", push, tmp_path / "out", env=hub.env)
    files = hub.repositories["org/old"]
    assert files["model.safetensors"] == generator and "discriminator/model.safetensors" in files


def test_torchs_old_file_format(tmp_path):
    weights = {"a": torch.randn(3, 4).t(), "b": torch.arange(5)[2:]}
    torch.save({"generator": weights}, tmp_path / "g", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(unpickle(tmp_path / "g")["generator"], weights)
    (tmp_path / "g").write_bytes((tmp_path / "g").read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        unpickle(tmp_path / "g")


@pytest.mark.parametrize("name", ["plain.pdz", "zip.pkl", "old.pkl"])
def test_a_pickle_that_names_another_type_runs_nothing(name, tmp_path, capsys):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    if name == "plain.pdz":
        (tmp_path / name).write_bytes(pickle.dumps({"generator_params": MakesAFolder()}))
    else:
        torch.save({"model": MakesAFolder()}, tmp_path / name, _use_new_zipfile_serialization=name == "zip.pkl")
    assert pwgan("convert", tmp_path / name, "-o", tmp_path / "out") == 1
    assert "mkdir" in capsys.readouterr().err and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("residual_channels: 8", "residual_channels: 16", "is [360, 8, 3], but the config needs [360, 16, 3]"),
        ("layers: 30", "layers: 24", "stacked over 30 layers"),
        ("n_shift: 128", "n_shift: 300", "128, but hop_length is 300"),
        ("  dropout: 0.0", "  drop_out: 0.0", "did you mean `generator_params.dropout`"),
        ("\nwindow: hann", "\nwindow: hamming", "hamming"),
    ],
)
def test_a_wrong_config_names_the_cause(old, new, cause, tmp_path, capsys):
    (config := tmp_path / "wrong.yaml").write_text((PADDLE / "default.yaml").read_text().replace(old, new))
    assert pwgan("convert", PADDLE, "-o", tmp_path / "out", "--config", config) == 1
    assert cause in (error := capsys.readouterr().err) and "wrong.yaml" in error


def test_another_models_config_and_missing_statistics(tmp_path, capsys):
    assert pwgan("convert", PADDLE, "-o", tmp_path / "out", "--config", MELGAN / "config.yml") == 1
    assert "describes a melgan" in capsys.readouterr().err
    assert (
        pwgan(
            "convert",
            shutil.copytree(PADDLE, tmp_path / "bare", ignore=shutil.ignore_patterns("*.npy")),
            "-o",
            tmp_path / "out",
        )
        == 1
    )
    assert "--stats" in capsys.readouterr().err


def write_original_hifigan(folder, mel):
    """One stage in the HiFi-GAN authors' layout, whose block reads two of its three dilations; returns its output."""
    shapes = {"conv_pre": (8, 80, 7), "ups.0": (8, 4, 256), "conv_post": (1, 4, 7)}
    shapes |= {f"resblocks.0.convs.{index}": (4, 4, 3) for index in range(2)}
    source, weights = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = torch.randn(shape, generator=source) / 20
        weights[f"{name}.bias"] = torch.randn(shape[name == "ups.0"], generator=source)
    config = {"resblock": "2", "resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3, 5]]}
    config |= {"upsample_rates": [128], "upsample_kernel_sizes": [256], "upsample_initial_channel": 8}
    config |= {"num_mels": 80, "n_fft": 512, "hop_size": 128, "win_size": 512, "sampling_rate": 24000}
    (folder / "config.json").write_text(json.dumps(config | {"fmin": 0, "fmax": 8000}))
    torch.save({"generator": weights}, folder / "g_00000010")

    def layer(name, x, run=F.conv1d, **options):
        return run(x, weights[f"{name}.weight"], weights[f"{name}.bias"], **options)

    x = F.leaky_relu(layer("conv_pre", mel.T, padding=3), 0.1)
    x = layer("ups.0", x, F.conv_transpose1d, stride=128, padding=64)
    for index, step in enumerate((1, 3)):
        x = x + layer(f"resblocks.0.convs.{index}", F.leaky_relu(x, 0.1), padding=step, dilation=step)
    return layer("conv_post", F.leaky_relu(x), padding=3).tanh()[0]


def test_the_original_hifigans_layout(tmp_path, capsys):
    expected = write_original_hifigan(tmp_path, mel := torch.linspace(-6, 0, 400).view(5, 80))
    torch.testing.assert_close(converted(tmp_path, tmp_path / "out")(mel), expected)
    assert pwgan("demo", "-o", tmp_path / "demo", "--model", tmp_path) == 1
    assert "`pwgan convert`" in capsys.readouterr().err
    (critics := tmp_path / "do_00000010").write_bytes((tmp_path / "g_00000010").read_bytes()[:999])
    assert pwgan("convert", tmp_path, "-o", tmp_path / "out") == 1
    assert capsys.readouterr().err.startswith(f"pwgan: error: {critics}: refused")
    np.save(tmp_path / "mel.npy", mel.numpy())
    assert pwgan("synthesize", tmp_path / "mel.npy", "--checkpoint", tmp_path, "-o", tmp_path / "waves") == 0
    assert pwgan("train", "--config", tmp_path / "config.json", "--data", tmp_path, "-o", tmp_path / "run") == 1
    assert "--preset hifigan_v1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names",
    [
        ["checkpoints/snapshot_iter_400000.pdz", "snapshot_iter_5000.pdz"],
        ["checkpoint-v2-500000steps.pkl", "checkpoint-400000steps.pkl"],
        ["snapshot_iter_900.pdz", "20240101_snapshot_iter_80.pdz"],
        ["generator_v2", "generator_v2.md5", "generator_v3.py"],
    ],
)
def test_a_folders_latest_checkpoint_is_taken(names, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    for name in names:
        (tmp_path / name).touch()
    assert find_checkpoint(tmp_path) == tmp_path / names[0]


def test_a_renamed_checkpoint_converts_and_differing_statistics_need_a_choice(tmp_path, capsys):
    shutil.copytree(PADDLE, folder := tmp_path / "theirs")
    renamed = (folder / "snapshot_iter_4.pdz").rename(folder / "best.bak")
    shutil.copy(folder / "feats_stats.npy", folder / "same_stats.npy")
    converted(renamed, tmp_path / "out")
    assert "statistics: feats_stats.npy" in capsys.readouterr().err
    assert pwgan("convert", tmp_path / "out", "-o", tmp_path / "again") == 1
    assert "model folder already" in capsys.readouterr().err
    with h5py.File(folder / "stats.h5", "w") as file:
        file["mean"], file["scale"] = np.load(folder / "feats_stats.npy") + 1
    assert pwgan("convert", renamed, "-o", tmp_path / "out") == 1 and "--stats" in capsys.readouterr().err
