import json
import re
import shutil
import signal
import socket
import time

import numpy as np
import pytest
import torch
from helpers import (
    CORPUS,
    DATA,
    PHRASE,
    PHRASE_MEL,
    SHARED,
    needs_shared,
    pwgan,
    python,
    sets,
    start,
    tiny_training,
    write_wav,
)
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from modeling_pwgan.spectral import Spectral
from processing.files import locked
from processing.mel import MelDefinition, log_mel
from processing.voice import held_note
from pwgan import DEFAULT_MODEL, PWGanDiscriminator, PWGanModel
from pwgan.evaluation.tracker import track_pitch
from pwgan.model_folder import load_model
from pwgan.training import checkpoints, step
from pwgan.training.augmentation import make_batch
from pwgan.training.clips import DataSource, load_data
from pwgan.training.config import OptimizerConfig, build_config, learning_rate, read_preset, read_settings
from pwgan.training.crops import CropSampler
from pwgan.training.loop import choose_precision
from pwgan.training.monitor import Monitor
from pwgan.training.muon import Muon
from pwgan.training.planning import Request, new_model_config, plan_new_run

NOISE, SINGING = tiny_training("noise", "opencpop"), tiny_training("harmonic", "singing")


def train(data, run, *flags):
    return pwgan("train", "--data", data, "-o", run, *flags)


def last_checkpoint(run):
    return checkpoints.list_checkpoints(run)[-1]


def logged(run):
    return EventAccumulator(str(run / "logs"), {"scalars": 0}).Reload()


def curve(run, name):
    return [event.value for event in logged(run).Scalars(name)]


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("noise", "opencpop"),
        ("harmonic_stack", "singing"),
        ("hifigan", "hifigan_v1"),
        ("melgan", "mb_melgan"),
        ("style_melgan", "style_melgan"),
        ("vocos", "vocos"),
    ],
)
def test_every_generator_learns_and_then_meets_its_discriminator(name, preset, recordings, tmp_path):
    steps = 30
    flags = sets(log_every=1, discriminator_start=steps - 3, loss__adversarial=1, generator_optimizer__warmup_steps=0)
    flags += [*tiny_training(name, preset), "--learning-rate", 2e-3, "--max-steps", steps]
    if name == "melgan":  # a narrow, deep one stays under the loss's floor for hundreds of steps
        flags += sets(model__channels=192, model__stacks=1)
    assert train(recordings, tmp_path, *flags) == 0
    totals = curve(tmp_path, "generator/total")
    assert np.mean(totals[-10:-2]) < np.mean(totals[:4]) and len(curve(tmp_path, "discriminator/total")) == 2
    assert logged(tmp_path).Tags()["audio"] and logged(tmp_path).Tags()["images"]
    assert (tmp_path / "discriminator" / "model.safetensors").exists()
    saved, latest = load_model(str(tmp_path)), checkpoints.load_generator(last_checkpoint(tmp_path))
    rounding = 1e-6 if torch.cuda.is_available() else 0  # the saved model's weight norms were folded on that device
    torch.testing.assert_close(saved(PHRASE_MEL[:9], seed=0), latest(PHRASE_MEL[:9], seed=0), rtol=0, atol=rounding)


@pytest.mark.parametrize(
    "flags", [NOISE, SINGING, tiny_training("hifigan", "hifigan_v1")], ids=["noise", "harmonic", "hifigan"]
)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stopped_and_resumed_runs_end_bit_identical(flags, number, recordings, tmp_path, monkeypatch, capsys):
    flags = [*flags, "--max-steps", 7, *sets(discriminator_start=3, loss__adversarial=1, gradient_accumulation=2)]
    flags += ["--ngpu", 0]  # a GPU sums in no fixed order
    assert train(recordings, tmp_path / "straight", *flags) == 0

    def interrupted(state, batches):
        if state.step in (1, 4):
            signal.raise_signal(number)
        return step.train_step(state, batches)

    monkeypatch.setattr("pwgan.training.loop.train_step", interrupted)
    assert train(recordings, tmp_path / "stopped", *flags) == 128 + number
    moved = (tmp_path / "stopped").rename(tmp_path / "moved")
    assert [train(recordings, moved, *flags) for _ in range(2)] == [128 + number, 0]
    assert re.findall(r"Resuming from step (\d+)", capsys.readouterr().err) == ["2", "5"]
    assert last_checkpoint(moved).read_bytes() == last_checkpoint(tmp_path / "straight").read_bytes()


def test_an_early_stops_model_does_not_compete_for_best(recordings, tmp_path, monkeypatch):
    def interrupted(state, batches):
        if state.step == 1:
            signal.raise_signal(signal.SIGTERM)
        return step.train_step(state, batches)

    monkeypatch.setattr("pwgan.training.loop.train_step", interrupted)
    monkeypatch.setattr(Monitor, "score", lambda self, model, step, device: {"stft_distance": step})  # ever worse
    for status, best in ((128 + signal.SIGTERM, 2), (0, 4)):
        assert train(recordings, tmp_path, *NOISE, "--max-steps", 6, "--eval-every", 4) == status
        assert json.loads((tmp_path / "training.json").read_text())["step"] == best


@pytest.mark.parametrize("new", ["train/b", "dev/b"])
def test_the_best_model_is_not_replaced_by_a_worse_one_when_the_data_changes(new, tmp_path):
    for name in ("train/a", "dev/a"):
        write_wav(tmp_path / f"data/{name}.wav")
    assert train(tmp_path / "data", run := tmp_path / "run", "--max-steps", 1, *sets(pitch_batch_size=4)) == 0
    best = (run / "model.safetensors").read_bytes()
    write_wav(tmp_path / f"data/{new}.wav", PHRASE[30000:50000])
    assert train(tmp_path / "data", run, "--max-steps", 3, "--learning-rate", 20) == 0
    assert (run / "model.safetensors").read_bytes() == best and len(curve(run, "dev/stft_distance")) == 2


def test_dev_scores_pass_over_a_silent_opening(tmp_path):
    errors = []
    dither = np.random.default_rng(0).integers(-1, 2, 8 * 24000) / 32768
    for name, opening in (("prompt", dither[:0]), ("late", dither * 0), ("dithered", dither)):
        data = write_wav(tmp_path / name / "a.wav", np.r_[opening, PHRASE]).parent
        assert train(data, run := tmp_path / f"{name}-run", "--max-steps", 1, *sets(pitch_batch_size=4)) == 0
        errors += curve(run, "dev/mel_error_db")
    assert errors[1] == pytest.approx(errors[0], rel=0.3)
    assert errors[2] == pytest.approx(errors[1], rel=0.05)


@pytest.mark.parametrize(
    ("dev", "split"), [(PHRASE[:24000], "dev"), (PHRASE[9000:9300], "training"), (PHRASE / 100, "training")]
)
def test_a_scrap_or_a_faint_dev_clip_does_not_choose_the_model(dev, split, tmp_path, capsys):
    write_wav(tmp_path / "data/train/a.wav", PHRASE)
    write_wav(tmp_path / "data/dev/b.wav", dev)
    assert train(tmp_path / "data", tmp_path / "run", *NOISE, "--max-steps", 1) == 0
    assert f"Step 1: {split} mel_error_db" in capsys.readouterr().err
    assert f"{split} clips; lower is better" in (tmp_path / "run/README.md").read_text()


def test_a_finished_run_keeps_its_model_and_card_until_it_trains_again(recordings, tmp_path, capsys):
    assert train(recordings, run := tmp_path / "run", *NOISE, "--max-steps", 2) == 0
    card = (run / "README.md").read_text()
    assert train(recordings, run, *NOISE, "--max-steps", 2, "--learning-rate", 0.25) == 0
    write_wav(recordings / "one more.wav")
    assert train(recordings, run, *NOISE, "--max-steps", 2) == 1
    assert "raise --max-steps" in capsys.readouterr().err and (run / "README.md").read_text() == card
    (run / "README.md").write_text(card + "My notes.")
    assert train(recordings, run, *NOISE, "--max-steps", 3) == 0
    assert "changed the data" in capsys.readouterr().err
    assert (run / "README.edited-1.md").read_text() == card + "My notes."


def test_a_new_or_corrected_f0_file_is_changed_data(tmp_path, capsys):
    data = write_wav(tmp_path / "data/a.wav", wave := held_note(220, 24000, 1.0)).parent
    assert train(data, run := tmp_path / "run", *SINGING, "--max-steps", 1) == 0
    for steps, hz in ((1, 220.0), (2, 221.0)):
        np.save(data / "a.f0.npy", np.full(len(log_mel(wave, MelDefinition())), hz))
        assert train(data, run, *SINGING, "--max-steps", steps) == 1 and "changed data" in capsys.readouterr().err
        assert train(data, run, *SINGING, "--max-steps", steps + 1) == 0
    assert train(data, run, *SINGING, "--max-steps", 3) == 0


def test_a_changed_setting_is_applied_or_refused(recordings, tmp_path, capsys):
    assert train(recordings, tmp_path, *NOISE, "--max-steps", 2) == 0
    assert train(recordings, tmp_path, *NOISE, "--max-steps", 4, "--learning-rate", 0.25) == 0
    assert curve(tmp_path, "generator/learning_rate")[-1] == 0.25
    for flags, cause in (
        (sets(model__layers=4), "model.layers"),
        (sets(features__fmin=80), "features.fmin"),
        (["--from", "default"], "--from"),
        (["--set", "seed=["], "--set seed: not valid YAML"),
    ):
        assert train(recordings, tmp_path, *NOISE, *flags) == 1 and cause in capsys.readouterr().err


def test_a_non_finite_loss_never_steps_or_saves(recordings, tmp_path, monkeypatch, capsys):
    assert train(recordings, tmp_path, *NOISE, "--max-steps", 2) == 0
    good = last_checkpoint(tmp_path)
    monkeypatch.setattr("pwgan.training.losses.stft_loss", lambda fake, *_: (fake.sum() * torch.nan, fake.sum()))
    assert train(recordings, tmp_path, "--max-steps", 100, "--save-every", 1) == 1
    assert last_checkpoint(tmp_path) == good and "not finite" in capsys.readouterr().err


def test_a_time_limit_drives_the_schedule(recordings, tmp_path):
    assert (
        train(
            recordings,
            tmp_path,
            *SINGING,
            "--max-minutes",
            0.15,
            *sets(log_every=1, generator_optimizer={"warmup_steps": 0, "learning_rate": 3e-3}),
        )
        == 0
    )
    rates = curve(tmp_path, "generator/learning_rate")
    assert rates[0] == pytest.approx(3e-3) and rates[-1] < rates[0] / 2


def test_muon_steps_as_torchs_does():
    torch.manual_seed(0)
    first = [torch.randn(shape) for shape in ((16, 40), (40, 16), (16, 40))]
    ours, theirs = ([weight.clone() for weight in first] for _ in "ab")
    optimizers = Muon(ours, 0.1), torch.optim.Muon(theirs, 1e-3, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimizer in optimizers:
            optimizer.step()
    for before, one, other in zip(first, ours, theirs, strict=True):
        assert (one - other).norm() < 0.03 * (other - before).norm()  # bfloat16's rounding
        torch.testing.assert_close(optimizers[0].state[one], optimizers[1].state[other])


def test_schedules():
    recipe = build_config(read_preset("opencpop")).generator_optimizer
    assert [learning_rate(recipe, updates, 0) for updates in (0, 199_999, 200_000)] == [1e-4, 1e-4, 5e-5]
    config = OptimizerConfig(learning_rate=1, warmup_steps=3, milestones=[10, 20], gamma=0.1)
    assert [learning_rate(config, updates, 0) for updates in (0, 3, 10, 20)] == pytest.approx([0.25, 1, 0.1, 0.01])


def test_the_recipes_yaml_gives_the_presets_optimisers_and_losses():
    settings = read_settings(DATA / "reference/paddle-pwgan/default.yaml")
    theirs, ours = (
        build_config({key: value for key, value in settings.items() if key != "preset"}),
        build_config(read_preset("opencpop")),
    )
    for name in ("generator_optimizer", "discriminator_optimizer", "loss", "definition"):
        assert getattr(theirs, name) == getattr(ours, name)


def test_yaml_as_users_save_it(recordings, tmp_path, capsys):
    (path := tmp_path / "settings.yaml").write_bytes(
        b"\xef\xbb\xbf\r\ngenerator_optimizer: \t\r\n\r\n  learning_rate: 1e-4  \r\nmax_steps: 1e3\r\n"
    )
    assert (
        config := build_config(read_settings(path))
    ).generator_optimizer.learning_rate == 1e-4 and config.max_steps == 1000
    path.write_text("mixed_precision: no")
    assert build_config(read_settings(path)).mixed_precision == "no"
    bomb = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    for text, cause in (
        ("batchsize: 3", "did you mean `batch_size`"),
        ("model: {layer: 3}", "did you mean `model.layers`"),
        ("sampling_rate: 44100", "did you mean `features.sampling_rate`"),
        ("batch_size: many", "whole number"),
        ("batch_size: 0", "batch_size"),
        ("seed: 1\nseed: 2", "again"),
        ("seed: [", "not valid YAML"),
        (bomb, "limited"),
    ):
        path.write_text(text)
        assert train(recordings, tmp_path / "run", "--config", path) == 1
        assert cause in (error := capsys.readouterr().err) and "settings.yaml" in error


@pytest.mark.parametrize("fresh", [False, True])
def test_crops_keep_mel_wave_and_f0_aligned(fresh, recordings):
    definition, config = MelDefinition(), build_config({"crop_frames": 60, "augment": {"speed": 1}})
    sampler = CropSampler(load_data(DataSource(str(recordings)), definition, True).train, config, definition, 2, fresh)
    batch = make_batch(sampler[5], config.augment, Spectral.of(definition), sampler.margin, 2)
    assert batch.mel.shape == (8, 64, 80) and batch.wave.shape == (8, 60 * 128)
    for mel, wave, f0 in zip(batch.mel.numpy(), batch.wave.numpy(), batch.f0.numpy(), strict=True):
        assert definition.distance_db(mel[4:-4], log_mel(wave, definition)[2:]) < 0.01
        assert track_pitch(wave, 24000).f0[16] == pytest.approx(f0[30], rel=0.03)


def test_labels_in_midi_numbers_are_not_trained_on(tmp_path):
    definition, wave = MelDefinition(), held_note(220, 24000, 1.0)
    for name, label in (("a", 220.0), ("b", 57.0), ("c", 220.0)):
        write_wav(tmp_path / f"{name}.wav", wave)
        np.save(tmp_path / f"{name}.f0.npy", np.full(len(log_mel(wave, definition)), label))
    (skipped,) = load_data(DataSource(str(tmp_path)), definition, True).skipped
    assert skipped.startswith("b: the F0") and "MIDI" in skipped


@pytest.mark.parametrize("prepared", [False, True])
def test_notes_without_a_label_get_the_pitch_heads(prepared, tmp_path):
    wave = np.r_[held_note(220, 24000, 0.64), held_note(330, 24000, 0.64)]
    data = write_wav(tmp_path / "data/a.wav", wave).parent
    np.save(data / "a.f0.npy", np.repeat([221.0, 0], 120))
    if prepared:
        assert pwgan("prepare", data, "-o", data := tmp_path / "dump") == 0
        assert np.load(data / "train/raw/a_f0.npy").all()
    f0 = load_data(DataSource(str(data)), MelDefinition(), True).train[0].f0.read()
    np.testing.assert_allclose(f0[:120], 221, rtol=1e-6)
    np.testing.assert_allclose(f0[140:220], 330, rtol=0.02)


def test_crops_can_avoid_silence(tmp_path):
    write_wav(tmp_path / "a.wav", np.r_[PHRASE[:24000], np.zeros(24000)])
    clips, silent = load_data(DataSource(str(tmp_path)), MelDefinition(), False).train, []
    for avoid in (False, True):
        config = build_config({"crop_frames": 16, "batch_size": 60, "avoid_silence": avoid})
        silent.append(int((~CropSampler(clips, config, MelDefinition(), 0, False)[0].wave.any(1)).sum()))
    assert silent[0] > 15 and silent[1] <= 1


def test_singing_starts_from_the_bundled_model_where_the_mel_fits(recordings, tmp_path):
    name, brief = "pitch_head.network.first.weight", ["--max-steps", 1, "--set", "pitch_batch_size=4"]
    bundled = load_file(f"{DEFAULT_MODEL}/model.safetensors")[name]
    for run, flags, inherits in (
        ("a", [], True),
        ("b", ["--from", "scratch"], False),
        ("c", sets(features__mel_norm="null"), False),
    ):
        assert train(recordings, tmp_path / run, *brief, *flags) == 0
        assert torch.allclose(load_file(tmp_path / run / "model.safetensors")[name], bundled, atol=1e-3) == inherits
        assert ("CC BY-SA" in (tmp_path / run / "README.md").read_text()) == inherits


def test_fine_tuning_without_a_discriminator_on_predicted_mels(recordings, tiny_folder, tmp_path, capsys):
    assert pwgan("prepare", recordings, "-o", tmp_path / "dump") == 0
    (mels := tmp_path / "predicted").mkdir()
    for path in tmp_path.glob("dump/*/raw/*_feats.npy"):
        np.save(mels / path.name.replace("_feats", ""), np.load(path)[:-1] - 0.1)
    flags = ["--from", tiny_folder, "--max-steps", 3, "--batch-size", 2, *sets(discriminator_start=0)]
    assert train(tmp_path / "dump", tmp_path / "plain", *flags) == 0
    assert train(tmp_path / "dump", tmp_path / "tuned", *flags, "--mels", mels) == 0
    assert curve(tmp_path / "plain", "generator/stft") != curve(tmp_path / "tuned", "generator/stft")
    before, after = PWGanModel.from_pretrained(tiny_folder), PWGanModel.from_pretrained(tmp_path / "tuned")
    assert (
        after.config.mean == before.config.mean
        and 0 < (after.stack.conv.weight - before.stack.conv.weight).abs().max() < 0.01
    )
    assert PWGanDiscriminator.from_pretrained(tmp_path / "tuned")(torch.zeros(99)).shape == (99,)
    assert train(tmp_path / "dump", tmp_path / "tuned", "--max-steps", 4) == 1
    assert "trains on --mels" in capsys.readouterr().err
    assert train(tmp_path / "dump", tmp_path / "tuned", "--max-steps", 4, "--mels", mels) == 0
    for path in mels.iterdir():
        np.save(path, np.load(path) * 2.3)
    assert train(tmp_path / "dump", tmp_path / "wrong", *flags, "--mels", mels) == 1
    assert "other settings" in capsys.readouterr().err


def test_predicted_mels_as_users_save_them(tmp_path):
    data = write_wav(tmp_path / "data/a.wav", np.pad(PHRASE[:12800], (0, 6400))).parent
    mel = log_mel(PHRASE[:12800], MelDefinition())[:100] - 0.1
    clean = np.pad(mel, ((0, 50), (0, 0)), constant_values=-10)
    for saved in (clean, clean.T[None], np.pad(mel, ((0, 50), (0, 0))), np.pad(mel, ((0, 300), (0, 0)))):
        np.save(tmp_path / "a.npy", saved)
        (clip,) = load_data(DataSource(str(data), mels=tmp_path), MelDefinition(), False).train
        np.testing.assert_array_equal(clip.mel(0, 150), clean)


def test_a_dump_whose_mels_were_padded_before_they_were_normalised(tmp_path):
    data = write_wav(tmp_path / "data/a.wav", np.pad(PHRASE[:12800], (0, 6400))).parent
    assert pwgan("prepare", data, "-o", dump := tmp_path / "dump") == 0
    clean = np.load(dump / "train/raw/a_feats.npy")
    padded, (mean, scale) = (
        np.where(clean.max(1, keepdims=True) < -9.9, 0, clean),
        np.load(dump / "train/feats_stats.npy"),
    )
    assert not padded[-1].any()
    np.save(dump / "train/raw/a_feats.npy", padded)
    np.save(dump / "train/norm/a_feats.npy", (padded - mean) / scale)
    for source in (dump, dump / "train/norm/metadata.jsonl"):
        (clip,) = load_data(DataSource(str(source)), MelDefinition(), False).train
        np.testing.assert_allclose(clip.mel(), clean, atol=1e-5)


def test_a_few_wrong_mels_are_skipped_and_replaced_normalised_ones_are_not_ignored(recordings, tmp_path):
    assert pwgan("prepare", recordings, "-o", dump := tmp_path / "dump") == 0
    for path in dump.glob("*/norm/*_feats.npy"):
        np.save(path, np.load(path) + np.random.default_rng(0).normal(0, 0.2, np.load(path).shape))
    with pytest.raises(ValueError, match="choose norm/ or raw/"):
        load_data(DataSource(str(dump)), MelDefinition(), False)
    for kind in ("raw", "norm"):
        data = load_data(DataSource(str(dump / "train" / kind / "metadata.jsonl")), MelDefinition(), False)
        assert data.predicted == (kind == "norm")
    np.save(wrong := next(dump.glob("train/raw/*_feats.npy")), np.load(wrong) * 2.3)
    data = load_data(DataSource(str(dump)), MelDefinition(), False)
    assert len(data.train) == 3 and wrong.name in data.skipped[0]
    np.save(wrong, np.load(wrong) / 2.3 - 0.55)  # 11 dB, as far as another song can be
    assert wrong.name in load_data(DataSource(str(dump)), MelDefinition(), False).skipped[0]


@pytest.mark.parametrize("preset", ["singing", "openutau"])
def test_fine_tuning_takes_the_preset_of_the_models_mel(preset, recordings, tmp_path):
    config = build_config(read_preset(preset))
    PWGanModel(new_model_config(config)).save_pretrained(tmp_path)
    plan = plan_new_run(Request(DataSource(str(recordings)), tmp_path / "run", str(tmp_path)))
    assert (plan.preset, plan.config.loss) == (preset, config.loss)


@needs_shared
def test_the_recipes_dump_trains_as_it_is_with_the_full_preset(tmp_path):
    assert train(SHARED / "reference/dump", tmp_path, "--preset", "opencpop", "--max-steps", 1, "--batch-size", 1) == 0
    stored = np.load(SHARED / "reference/dump/train/feats_stats.npy")
    np.testing.assert_allclose(json.loads((tmp_path / "config.json").read_text())["scale"], stored[1], atol=1e-5)


def test_mixed_precision_and_loader_processes(recordings, tmp_path):
    flags = ["--data", recordings, *SINGING, "--max-steps", 3, "--ngpu", 0]
    python("-m", "pwgan", "train", *flags, "-o", tmp_path / "a", "--mixed-precision", "bf16", "--num-workers", 1)
    assert pwgan("train", *flags, "-o", tmp_path / "b") == 0
    ours, exact = (curve(tmp_path / run, "generator/total")[0] for run in "ab")
    assert ours != exact and ours == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize(
    ("preset", "asked", "launched", "expected"),
    [
        ("opencpop", "auto", "no", "bf16"),
        ("singing", "auto", "fp16", "fp16"),
        ("hifigan_v2", "auto", "bf16", "bf16"),
        ("hifigan_v2", "bf16", "no", "bf16"),
        *((preset, "auto", "no", "no") for preset in ("hifigan_v2", "mb_melgan", "style_melgan", "vocos")),
    ],
)
def test_a_gpu_takes_bfloat16_unasked_only_where_it_adds_no_hiss(preset, asked, launched, expected, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launched)
    assert choose_precision(build_config(read_preset(preset), {"mixed_precision": asked}), True) == expected


def test_output_folders_are_protected(recordings, tmp_path, capsys):
    with locked(tmp_path / "busy"):
        assert train(recordings, tmp_path / "busy", *NOISE) == 1 and "another run" in capsys.readouterr().err
    assert train(recordings, tmp_path / "model", *NOISE, "--max-steps", 1) == 0
    shutil.rmtree(tmp_path / "model/checkpoints")
    assert (
        train(recordings, tmp_path / "model", *NOISE, "--max-steps", 1) == 1
        and "overwritten" in capsys.readouterr().err
    )


@pytest.mark.parametrize("name", ["mel.py", "layers.py", "training.json", "discriminator"])
def test_a_users_file_with_the_name_of_a_models_is_kept(name, recordings, tmp_path, capsys):
    (tmp_path / name).write_text("mine")
    assert train(recordings, tmp_path, *NOISE, "--max-steps", 1) == 1 and f"{name} would be" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


def test_one_recording_is_not_taken_for_metadata(recordings, tmp_path, capsys):
    assert train(recordings / "take 0.wav", tmp_path / "run") == 1 and "give the folder" in capsys.readouterr().err


def test_a_name_with_markup_stays_text_in_the_card(recordings, tmp_path):
    corpus = recordings.rename(tmp_path / "<img src=x>|[a](b)")
    assert train(corpus, run := tmp_path / "```'<b>", *NOISE, "--max-steps", 1) == 0
    card = (run / "README.md").read_text()
    assert "<" not in card and "[a]" not in card and card.count("```") == 2 and str(tmp_path) not in card


def test_a_real_sigterm_saves_first(recordings, tmp_path):
    process = start("-m", "pwgan", "train", "--data", recordings, "-o", tmp_path / "run", *NOISE, "--save-every", 2)
    while not checkpoints.list_checkpoints(tmp_path / "run") and process.poll() is None:
        time.sleep(0.1)
    process.terminate()
    stopped_at = int(re.search(r"Stopped and saved at step (\d+)", process.communicate(timeout=120)[0])[1])
    assert checkpoints.read_header(last_checkpoint(tmp_path / "run"))["step"] == stopped_at


def test_loader_processes_end_with_a_killed_trainer(recordings, tmp_path):
    flags = [*NOISE, "--save-every", 2, "--num-workers", 1]
    process = start("-m", "pwgan", "train", "--data", recordings, "-o", tmp_path / "run", *flags)
    while not checkpoints.list_checkpoints(tmp_path / "run") and process.poll() is None:
        time.sleep(0.1)
    process.kill()
    process.communicate(timeout=60)  # each child holds the output open
    assert process.returncode == -signal.SIGKILL


def test_accelerate_trains_pushes_and_the_cards_snippet_runs(hub, tmp_path):
    flags = [
        "--data",
        CORPUS,
        "--output-dir",
        tmp_path / "run",
        *NOISE,
        "--max-steps",
        3,
        "--push-to-hub",
        "org/pwgan-opencpop",
    ]
    python("-m", "accelerate.commands.launch", "--cpu", "train.py", *flags, env=hub.env)
    files = hub.repositories["org/pwgan-opencpop"]
    assert hub.private["org/pwgan-opencpop"] and not any(
        name.startswith(("checkpoints", "logs", ".")) for name in files
    )
    snippet = re.search(r"```python\n(.*?)```", files["README.md"].decode(), re.DOTALL)[1]
    assert "'org/pwgan-opencpop'" in snippet
    assert python("-c", f"{snippet}\nprint(list(waveform.shape))", env=hub.env, cwd=tmp_path).endswith("[1, 24064]\n")


def test_a_model_that_pushes_again_keeps_its_credits_and_drops_an_old_discriminator(hub, recordings, tmp_path):
    hub.repositories["me/voice"] = {"discriminator/config.json": b"{}", "notes.txt": b"mine"}
    flags = ["--data", recordings, "--max-steps", 1, "--batch-size", 1, *sets(pitch_batch_size=1, phase_batch_size=1)]
    python("train.py", *flags, "-o", tmp_path / "first", "--push-to-hub", "voice", env=hub.env)
    assert "notes.txt" in (files := hub.repositories["me/voice"]) and "discriminator/config.json" not in files
    python("train.py", *flags, "-o", tmp_path / "second", "--from", "me/voice", env=hub.env)
    for card in (files["README.md"].decode(), (tmp_path / "second/README.md").read_text()):
        assert "license: cc-by-sa-4.0" in card and "PJS" in card


def test_a_crop_too_short_for_the_discriminator_is_named(recordings, tmp_path, capsys):
    flags = [*tiny_training("vocos", "vocos"), *sets(model__discriminator_fft_sizes=[2048]), "--crop-frames", 8]
    assert train(recordings, tmp_path / "run", *flags, "--max-steps", 2) == 1
    assert "crop_frames" in capsys.readouterr().err


TWO_PROCESSES = """
import os, sys, torch
from pwgan import cli
from pwgan.training import loop, step

def spy(state, batches):
    values = step.train_step(state, batches)
    weights = [weight for network in state.networks.values() for weight in network.module.parameters()]
    seen = batches[0].wave, torch.nn.utils.parameters_to_vector(weights)
    torch.save(seen, f"rank{os.environ['RANK']}-{state.step}.pt")
    return values

loop.train_step = spy
sys.exit(cli.main(sys.argv[1:]))
"""


def test_two_processes_keep_equal_weights_and_see_different_data(recordings, tmp_path):
    (tmp_path / "spy.py").write_text(TWO_PROCESSES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = ["--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", free.getsockname()[1]]
    flags = ["--data", recordings, "--output-dir", "run", *NOISE, "--max-steps", 4, *sets(discriminator_start=1)]
    python(
        "-m",
        "torch.distributed.run",
        *launch,
        "spy.py",
        "train",
        *flags,
        env={"ACCELERATE_USE_CPU": "true"},
        cwd=tmp_path,
    )
    (wave, weights), (other_wave, other_weights), (_, earlier) = (
        torch.load(tmp_path / f"rank{name}.pt") for name in ("0-3", "1-3", "0-2")
    )
    assert (
        torch.equal(weights, other_weights) and not torch.equal(weights, earlier) and not torch.equal(wave, other_wave)
    )
