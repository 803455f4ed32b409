import json
import math
import shutil

import librosa
import numpy as np
import pytest
import soundfile
import soxr
from helpers import PHRASE, PHRASE_MEL, decibels, needs, pwgan, python, read_wav, sung, write_wav

from processing.audio import read_audio
from processing.mel import MelDefinition, log_mel
from processing.pitch import clean_f0
from processing.voice import held_note

MEL = PHRASE_MEL[:150].numpy()


@pytest.fixture
def render(tmp_path, tiny_folder):
    """Save a mel, synthesise it, and return the float waveform, or None on failure."""

    def run(mel, *flags, f0=None, model=tiny_folder):
        np.save(tmp_path / "clip.npy", mel)
        if f0 is not None:
            np.save(tmp_path / "clip.f0.npy", f0)
        failed = pwgan("synthesize", tmp_path / "clip.npy", "-o", tmp_path / "out", "--model", model, "--float", *flags)
        return None if failed else read_wav(tmp_path / "out" / "clip.wav")

    return run


def test_a_recording_comes_back_as_itself(tmp_path, capsys):
    assert pwgan("synthesize", write_wav(tmp_path / "a.flac", PHRASE), "-o", tmp_path / "out") == 0
    assert (
        MelDefinition().distance_db(PHRASE_MEL.numpy(), log_mel(read_wav(tmp_path / "out/a.wav"), MelDefinition()))
        < 1.2
    )
    assert "real-time factor" in capsys.readouterr().err


def test_the_demo(tmp_path):
    assert pwgan("demo", "-o", tmp_path) == 0
    assert read_wav(tmp_path / "demo.wav").std() == pytest.approx(PHRASE.std(), rel=0.1)
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_bundled_model_starts_without_torch_and_reports_to_nobody(tmp_path):
    script = """
import os, sys
del os.environ["ORT_DISABLE_TELEMETRY"]
from pwgan import cli
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and "onnxruntime" not in sys.modules
assert cli.main(sys.argv[1:]) == 0 and "onnxruntime" in sys.modules and "torch" not in sys.modules"""
    (home := tmp_path / "home").mkdir()
    words = "synthesize", write_wav(tmp_path / "a.wav"), "-o", tmp_path / "out", "--device", "cpu"
    python("-c", script, *words, env={"HOME": str(home), "XDG_CACHE_HOME": str(home)})
    assert not list(home.iterdir())  # its telemetry would keep a device id here


def test_the_bundled_graph_is_the_bundled_model(render, default_model, capsys):
    """If this fails, export the model again, as its card says."""
    mel, f0 = sung(150)
    expected = default_model(mel, f0=f0, seed=0)
    for flags, engine, most in (((), "CPUExecutionProvider", -60), (["--torch"], "torch on cpu", -120)):
        assert decibels(render(mel.numpy(), "--device", "cpu", *flags, f0=f0.numpy(), model="default"), expected) < most
        assert engine in capsys.readouterr().err


def test_a_gpu_or_another_type_keeps_the_bundled_model_in_torch(render, monkeypatch, capsys):
    render(MEL[:9], "--dtype", "bfloat16", model="default")
    assert "with torch" in capsys.readouterr().err
    monkeypatch.setattr(shutil, "which", lambda name: name == "nvidia-smi")
    render(MEL[:9], model="default")
    assert "with torch" in capsys.readouterr().err


def test_help_imports_no_torch():
    assert "torch" not in python("-X", "importtime", "-m", "pwgan", "--help").replace("torch's", "")


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_U8", 8000, 1),
        ("b.WAV", "PCM_16", 44100, 2),
        ("c d.e.wav", "PCM_24", 192000, 6),
        ("歌.wav", "PCM_32", 48000, 3),
        ("f.wav", "FLOAT", 24000, 2),
        ("g.Flac", "PCM_24", 96000, 2),
        ("h.ogg", "VORBIS", 32000, 2),
        ("i.mp3", "MPEG_LAYER_III", 44100, 2),
    ],
)
def test_any_recording_gives_its_decoded_samples(name, subtype, rate, channels, tmp_path, monkeypatch):
    monkeypatch.setattr("processing.audio.BLOCK_VALUES", 5000)
    wave = soxr.resample(PHRASE[:12000], 24000, rate)[:, None] * np.linspace(0.3, 1, channels)
    decoded = soundfile.read(path := write_wav(tmp_path / name, wave, rate, subtype=subtype), always_2d=True)[0].mean(1)
    assert decibels(read_audio(path, 24000), librosa.resample(decoded, orig_sr=rate, target_sr=24000)) < -90


def test_bad_files_are_named_and_the_others_written(tmp_path, tiny_folder, capsys):
    folder = write_wav(tmp_path / "in" / "good.wav").parent
    (folder / "empty.wav").touch()
    (folder / "cut.npy").write_bytes(b"\x93NUMPY\x01")
    (folder / "._good.wav").write_bytes(b"\0\5")
    write_wav(folder / "nan.wav", np.full(900, np.nan), subtype="FLOAT")
    write_wav(folder / "slow.wav", rate=10)
    np.save(folder / "objects.npy", np.array([{}]))
    assert pwgan("synthesize", folder, tmp_path / "absent.wav", "-o", tmp_path / "out", "--model", tiny_folder) == 1
    errors = capsys.readouterr().err
    assert all(name in errors for name in ("empty.wav", "cut.npy", "nan.wav", "slow.wav", "objects.npy", "absent.wav"))
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["good.wav"]


def test_a_clip_that_exhausts_memory_is_named_and_the_others_written(tmp_path, tiny_folder, capsys, monkeypatch):
    def render(model, mel, *rest):
        return mel.new_zeros(1, mel.shape[1] * 128 if mel.shape[1] < 50 else 2**60)

    monkeypatch.setattr("modeling_pwgan.generator_pwgan.PWGanGenerator._render_clips", render)
    clips = write_wav(tmp_path / "long.wav"), write_wav(tmp_path / "short.wav", PHRASE[:2000])
    assert pwgan("synthesize", *clips, "-o", tmp_path / "out", "--model", tiny_folder) == 1
    assert "long.wav: " in capsys.readouterr().err and (tmp_path / "out/short.wav").exists()


def test_outputs_overwrite_neither_each_other_nor_inputs(tmp_path, tiny_folder, capsys):
    inputs = [write_wav(tmp_path / "in" / name) for name in ("a.wav", "A.flac", "sub/a.wav", "a-2.wav")]
    assert pwgan("synthesize", *inputs, "-o", tmp_path / "out", "--model", tiny_folder) == 0
    assert len({path.name.lower() for path in (tmp_path / "out").iterdir()}) == 4
    before = inputs[0].read_bytes()
    (tmp_path / "link").symlink_to(tmp_path / "in")
    assert pwgan("synthesize", inputs[0], "-o", tmp_path / "link", "--model", tiny_folder) == 1
    assert inputs[0].read_bytes() == before and "overwrite an input" in capsys.readouterr().err


def test_a_recording_in_the_output_folder_is_kept_and_earlier_outputs_are_replaced(tmp_path, tiny_folder, capsys):
    np.save(tmp_path / "song.npy", MEL)
    before, command = write_wav(song := tmp_path / "song.wav").read_bytes(), ["synthesize", "--model", tiny_folder]
    assert pwgan(*command, tmp_path / "song.npy", "-o", tmp_path) == 1
    assert song.read_bytes() == before and f"{song} is not marked" in capsys.readouterr().err
    song.unlink()
    for output in (tmp_path / "out", tmp_path):
        for _ in range(2):  # the second run must not take the first one's output for an input
            assert pwgan(*command, tmp_path, "-o", output) == 0
        assert [path.name for path in tmp_path.rglob("*.wav")] == ["song.wav"]
        assert (output / "song.wav").read_bytes()[36:40] == b"data"  # simple readers expect the samples at byte 44
        (output / "song.wav").unlink()


def test_a_folders_recordings_in_other_formats_are_named(tmp_path, tiny_folder, capsys):
    write_wav(tmp_path / "a.wav").with_name("memo.M4A").touch()
    assert pwgan("synthesize", tmp_path, "-o", tmp_path / "out", "--model", tiny_folder) == 0
    assert "memo.M4A: convert it" in capsys.readouterr().err


def test_an_id_cannot_leave_the_output_folder(tmp_path, tiny_folder):
    np.save(tmp_path / "m.npy", MEL)
    rows = [json.dumps({"utt_id": name, "feats": "m.npy"}) for name in ("../x", str(tmp_path / "y"), "..")]
    (tmp_path / "metadata.jsonl").write_bytes(("\ufeff" + "  \r\n\r\n".join(rows)).encode())
    assert pwgan("synthesize", tmp_path / "metadata.jsonl", "-o", tmp_path / "out", "--model", tiny_folder) == 0
    assert [path.parent.name for path in tmp_path.rglob("*.wav")] == ["out"] * 3


def test_loud_output_is_turned_down_and_never_wraps(tmp_path):
    loud = write_wav(tmp_path / "loud.wav", PHRASE[:24000] * 10, subtype="FLOAT")
    for folder, flags in (("int", []), ("float", ["--float"])):
        assert pwgan("synthesize", loud, "-o", tmp_path / folder, *flags) == 0
    exact = read_wav(tmp_path / "float/loud.wav")
    assert np.abs(exact).max() > 2
    np.testing.assert_allclose(read_wav(tmp_path / "int/loud.wav"), exact / np.abs(exact).max(), atol=1e-4)


def test_mels_as_users_save_them(render):
    clean = render(MEL)
    for mel in (MEL.T, np.asfortranarray(MEL), MEL.astype(np.float64), MEL[None], MEL.T[None], MEL.astype(">f4")):
        np.testing.assert_array_equal(render(mel), clean)
    assert decibels(render(MEL.astype(np.float16)), clean) < -50
    for base, factor in (("e", math.log(10)), ("2", math.log2(10)), ("db", 20)):
        np.testing.assert_array_equal(render(MEL.astype(np.float64) * factor, "--log-base", base), clean)


def test_padding_is_rendered_as_silence(render):
    def padded(value, frames):
        return np.pad(MEL, ((2, frames), (0, 0)), constant_values=value)

    for frames in (3, 400):
        clean = render(padded(-10, frames), model="default")
        assert np.abs(clean).max() < 1
        for value in (0, math.log(1e-5), -100):
            np.testing.assert_array_equal(render(padded(value, frames), model="default"), clean)


def test_silence_stays_digital_silence_under_peak_normalisation(tmp_path):
    silence = write_wav(tmp_path / "a.wav", np.zeros(6400))
    assert pwgan("synthesize", silence, "-o", tmp_path / "out", "--peak", -1) == 0
    assert not read_wav(tmp_path / "out/a.wav").any()


@pytest.mark.parametrize(
    ("mel", "cause"),
    [
        (MEL * math.log(10), "natural-log"),
        (MEL * 20, "decibel"),
        ((MEL - MEL.mean(0)) / MEL.std(0), "normalised"),
        ((MEL - MEL.min()) / np.ptp(MEL) * 8 - 4, "[-4, 4]"),
        (10**MEL, "linear"),
        (np.pad(10**MEL, ((0, 50), (0, 0))), "linear"),
        (np.pad(MEL * math.log(10), ((0, 50), (0, 0))), "natural-log"),
        (MEL[:, :64], "80 mel bins"),
        (np.where(MEL < -4, -np.inf, MEL), "infinity"),
        (np.stack([MEL, MEL]), "[frames, 80]"),
    ],
)
def test_a_wrong_mel_is_refused_with_its_likely_cause(mel, cause, render, capsys):
    assert render(mel) is None
    assert cause in (error := capsys.readouterr().err) and "clip.npy" in error


def test_f0_with_gaps_or_off_by_a_frame_gives_the_clean_result(render, capsys):
    clean, gaps = np.full(150, 221.0), np.arange(150) % 40 < 9
    expected = render(MEL, f0=clean, model="default")
    assert not np.array_equal(render(MEL, f0=clean + 2, model="default"), expected)
    for f0 in (
        np.where(gaps, 0, clean),
        np.where(gaps, np.nan, clean),
        clean[:-2],
        np.r_[clean, 221.0],
        clean[:, None],
    ):
        np.testing.assert_array_equal(render(MEL, f0=f0, model="default"), expected)
    for f0, cause in ((clean[:75], "75 frames"), (np.log(clean), "log F0"), (-clean, "Hz"), (clean * np.inf, "Hz")):
        assert render(MEL, f0=f0, model="default") is None
        assert cause in (error := capsys.readouterr().err) and "clip.f0.npy" in error


def test_notes_that_an_f0_file_leaves_out_follow_the_pitch_head(render, default_model, capsys):
    low, high = (log_mel(held_note(hz, 24000, 0.5), MelDefinition()) for hz in (220, 330))
    f0 = np.r_[np.full(len(low), 220.0), np.zeros(len(high))]
    sung_on = render(np.r_[low, high], "--torch", f0=f0, model="default")
    assert decibels(sung_on, default_model(np.r_[low, high], f0=f0, seed=0).numpy()) < -60
    soft = np.r_[low, np.tile(high - 1, (3, 1)), high - 4]
    assert not clean_f0(np.pad(f0, (0, len(soft) - len(f0))), soft, MelDefinition())[len(low) :].any()
    paused = np.r_[low, high - 2]
    np.testing.assert_array_equal(*(render(paused, f0=track, model="default") for track in (f0, f0 * 0 + 220)))
    assert render(paused, f0=np.where(f0, f0, -1), model="default") is None
    assert "unvoiced frames must be 0 or NaN" in capsys.readouterr().err


def test_f0_in_midi_numbers_or_cents_is_named_but_extreme_pitches_are_sung(render, default_model, capsys):
    notes = 69 + 12 * np.log2(default_model.estimate_f0(MEL).numpy() / 440)
    for f0, unit in ((notes.round(), "MIDI"), (100 * notes, "cents"), (100 * notes - 349, "cents")):
        assert render(MEL, f0=f0, model="default") is None
        assert unit in (error := capsys.readouterr().err) and "clip.f0.npy" in error
    assert render(MEL, f0=notes) is not None  # this model ignores F0
    rest = np.full((400, 80), -10, np.float32)
    assert render(np.r_[MEL, rest], f0=np.r_[notes, np.zeros(400)], model="default") is None
    for hz in (39, 55, 62, 70, 1800, 4100):  # on silence, the pitch head hears about MIDI's 61
        note = log_mel(held_note(hz, 24000, 1.0), MelDefinition())
        f0 = np.r_[np.full(len(note), hz), np.zeros(400)]
        assert render(np.r_[note, rest], f0=f0, model="default") is not None


@pytest.mark.parametrize("model", ["griffin-lim", pytest.param("world", marks=needs("pyworld"))])
def test_the_baselines(model, tmp_path):
    assert pwgan("synthesize", write_wav(tmp_path / "a.wav"), "-o", tmp_path / "out", "--model", model) == 0
    ours = log_mel(read_wav(tmp_path / "out/a.wav"), MelDefinition())
    assert MelDefinition().distance_db(MEL[:90], ours) < {"griffin-lim": 2, "world": 5}[model]


def test_world_says_what_it_needs(render, capsys):
    assert render(MEL, model="world") is None
    assert "recording" in (error := capsys.readouterr().err) or ".[world]" in error


def test_user_errors_are_one_message(tmp_path, tiny_folder, capsys):
    wav, broken = write_wav(tmp_path / "a.wav"), shutil.copytree(tiny_folder, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut")
    (tmp_path / "x.onnx").write_bytes(b"cut")
    for flags, cause in (
        (["--model", tmp_path / "absent"], "no such model"),
        (["--model", broken], "damaged"),
        (["--model", tmp_path / "x.onnx"], "x.onnx"),
        (["--device", "cuda:99"], "not available"),
        (["--high-pass", "20000"], "--high-pass"),
        (["-o", wav], "a.wav"),
    ):
        assert pwgan("synthesize", wav, "-o", tmp_path / "out", *flags) == 1
        assert cause in (error := capsys.readouterr().err) and error.count("\n") == 1


def test_a_clip_past_the_limit_is_refused_without_being_read(tmp_path, tiny_folder, capsys):
    np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", np.float32, (20_000_000, 80))  # sparse on disk
    assert pwgan("synthesize", tmp_path / "huge.npy", "-o", tmp_path / "out", "--model", tiny_folder) == 1
    assert "limit of 2 hours" in capsys.readouterr().err


@pytest.mark.parametrize(("rate", "hours", "limit"), [(4000, 2.01, "2 hours"), (400_000, 1e-5, "384000 Hz")])
def test_a_recording_past_a_limit_is_refused_before_torch_loads(rate, hours, limit, tmp_path):
    path = write_wav(tmp_path / "a.flac", np.zeros(round(rate * hours * 3600), np.int16), rate)
    output = python("-X", "importtime", "-m", "pwgan", "synthesize", path, "-o", tmp_path / "out", status=1)
    assert f"{path}: " in output and limit in output and " torch\n" not in output


def test_an_audio_folders_recordings_are_rendered_once(tmp_path):
    write_wav(tmp_path / "a.wav")
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "a.wav", "text": "la"}\n')
    for folder in ("first", "second", "first"):
        assert pwgan("synthesize", tmp_path, "-o", tmp_path / folder) == 0
        assert [path.name for path in (tmp_path / folder).iterdir()] == ["a.wav"]
    assert pwgan("synthesize", tmp_path / "first", "-o", tmp_path / "again") == 0


@pytest.mark.parametrize("name", ["demo.wav", "demo.png"])
def test_the_demo_replaces_only_its_own_files(name, tmp_path):
    for _ in range(2):
        assert pwgan("demo", "-o", tmp_path) == 0
    (tmp_path / name).write_text("mine")
    assert pwgan("demo", "-o", tmp_path) == 1 and (tmp_path / name).read_text() == "mine"
