import json
import re
import shutil
import zipfile
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from helpers import DATA, PHRASE, PHRASE_MEL, TINY, decibels, pwgan, python, read_wav, snapshot, sung, tiny, write_wav

pytest.importorskip("optimum", reason="needs the export extra")

import onnx

from processing.mel import MelDefinition, log_mel
from processing.voice import held_note
from pwgan import OnnxVocoder
from pwgan.deploy.export import export
from pwgan.deploy.graphs import describe
from pwgan.deploy.openutau import package_name
from pwgan.deploy.quantize import note_with_tail, read_calibration
from pwgan.evaluation.tracker import track_pitch

MEL = MelDefinition()


def assert_matches(model, ours, expected):
    if model.uses_f0:
        assert decibels(ours, expected) < -60
    else:
        np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    calibration = write_wav(tmp_path_factory.mktemp("data") / "a.wav", read_wav(DATA / "reference/features/sung.wav"))
    write_wav(calibration.with_name("b.wav"), PHRASE)
    python("export.py", "default", "-o", folder, "--openutau", "--int8", "--calibration", calibration.parent)
    return folder


@pytest.mark.parametrize("name", [*TINY, "default"])
def test_every_generator_matches_torch_at_any_length_and_streamed(name, default_model, tmp_path, request):
    model = default_model if name == "default" else tiny(name)
    folder = request.getfixturevalue("exported") if name == "default" else export(model, tmp_path) or tmp_path
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for batch, frames in ((1, 1), (3, 37), (1, 5000)):
        mel, f0 = (values.unflatten(0, (batch, frames)) for values in sung(batch * frames))
        noise = torch.randn(batch, frames * 128, generator=torch.Generator().manual_seed(0))
        (ours,) = session.run(None, {"input_features": mel.numpy(), "f0": f0.numpy(), "noise": noise.numpy()})
        assert_matches(model, ours, model(mel, f0=f0, noise=noise))
    first, second = (session.run(None, {"input_features": PHRASE_MEL[None, :20].numpy()})[0] for _ in range(2))
    assert first.shape == (1, 2560) and np.array_equal(first, second) != model.uses_noise
    if model.can_stream:
        runtime, (mel, f0) = OnnxVocoder(folder / "model.onnx"), sung(90)
        for size in (1, 7, 200):
            pieces = runtime.stream(zip(mel.split(size), f0.split(size), strict=True), seed=5)
            assert_matches(model, np.concatenate(list(pieces)), model(mel, f0=f0, seed=5))


def test_hifigan_changes_layout_only_around_its_upsamplers(tmp_path):
    export(model := tiny("hifigan"), tmp_path)
    kinds = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert kinds.count("Squeeze") == 2 * len(model.upsamples) + 1


def test_ten_minutes_do_not_drift(tmp_path):
    export(model := tiny("harmonic"), tmp_path)
    mel, f0 = sung(112_500)
    ours = OnnxVocoder(tmp_path / "model.onnx")(mel.numpy(), f0.numpy(), seed=0)
    assert decibels(ours[-24000:], model(mel, f0=f0, seed=0)[-24000:]) < -60


def test_the_command_imports_neither_torch_nor_transformers(exported, tmp_path):
    output = python(
        "-X",
        "importtime",
        "-m",
        "pwgan",
        "synthesize",
        write_wav(tmp_path / "a.wav"),
        "-o",
        tmp_path / "onnx",
        "--model",
        exported / "model.onnx",
    )
    assert not re.search(r"\| +(torch|transformers)$", output, re.MULTILINE)
    assert pwgan("synthesize", tmp_path / "a.wav", "-o", tmp_path / "torch", "--torch") == 0
    assert decibels(read_wav(tmp_path / "onnx/a.wav"), read_wav(tmp_path / "torch/a.wav")) < -30


def test_the_cards_snippet_runs_and_its_credits_follow(exported, monkeypatch):
    monkeypatch.chdir(exported)
    card, names = (exported / "README.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    assert names["waveform"].shape == (1, 12800) and "CC BY-SA" in card


def test_int8_is_half_the_size_and_keeps_a_note_and_its_tail_clean(exported):
    assert (exported / "model_quantized.onnx").stat().st_size <= (exported / "model.onnx").stat().st_size / 2
    mel = note_with_tail(MEL)
    exact, int8 = (OnnxVocoder(exported / name)(mel, seed=0) for name in ("model.onnx", "model_quantized.onnx"))
    assert (
        track_pitch(int8, 24000).harmonics_to_noise[10:70].mean()
        > track_pitch(exact, 24000).harmonics_to_noise[10:70].mean() - 3
    )
    assert int8[-3000:].std() == pytest.approx(exact[-3000:].std(), rel=0.1)
    streamed = OnnxVocoder(exported / "model_streaming_quantized.onnx")(mel, seed=0)
    assert MEL.distance_db(mel, log_mel(streamed, MEL)) < MEL.distance_db(mel, log_mel(exact, MEL)) + 0.1


def test_int8_cannot_saturate_on_any_processor(exported):
    weights = onnx.load(path := exported / "model_quantized.onnx").graph.initializer
    most = max(
        np.abs(onnx.numpy_helper.to_array(one)).max() for one in weights if one.data_type == onnx.TensorProto.INT8
    )
    assert 0 < 2 * 255 * int(most) < 2**15  # two products share a 16-bit sum
    mel, noise = PHRASE_MEL[:100].numpy(), np.random.default_rng(0).standard_normal(12800, np.float32)
    (plain,) = onnxruntime.InferenceSession(path).run(None, {"input_features": mel[None], "noise": noise[None]})
    assert MEL.distance_db(log_mel(OnnxVocoder(path)(mel, noise=noise), MEL), log_mel(plain[0], MEL)) < 0.2


def test_a_failed_check_or_gate_replaces_nothing(recordings, tmp_path, monkeypatch, capsys):
    export(tiny("noise"), tmp_path / "out")
    before, command = snapshot(tmp_path / "out"), ["export", DATA / "noise_model", "-o", tmp_path / "out"]
    monkeypatch.setattr("pwgan.deploy.quantize.MAX_DISTANCE_DB", 1e-6)
    monkeypatch.setattr("pwgan.deploy.quantize.MAX_GROUPS", 2)
    assert pwgan(*command, "--int8", "--calibration", recordings) == 1 and "int8" in capsys.readouterr().err
    monkeypatch.setattr("pwgan.deploy.export.MAX_ERROR", 1e-12)
    assert pwgan(*command) == 1 and "from torch" in capsys.readouterr().err
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["model.onnx", "model_quantized.onnx", "pwgan_vocoder.oudep"])
def test_a_graph_from_elsewhere_is_kept(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=f"{name} would be overwritten"):
        export(tiny("noise"), tmp_path, for_openutau=True)
    assert snapshot(tmp_path) == {name: b"mine"}


def test_exporting_again_replaces_only_its_own_files(tmp_path):
    export(model := tiny("vocos"), tmp_path, for_openutau=True)
    shutil.copy(package := tmp_path / "pwgan_vocoder.oudep", backup := tmp_path / "pwgan_backup.oudep")
    export(model, tmp_path)
    assert backup.exists() and not package.exists() and not list(tmp_path.glob("README.*.md"))
    (card := tmp_path / "README.md").write_text(edited := card.read_text() + "My licence.")
    export(model, tmp_path)
    assert (tmp_path / "README.edited-1.md").read_text() == edited != card.read_text()
    (tmp_path / "model_quantized.onnx").write_text("mine")
    with pytest.raises(ValueError, match="model_quantized.onnx would be overwritten"):
        export(model, tmp_path)


def test_an_open_vocoder_keeps_its_model_when_the_folder_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(model := tiny("hifigan"), tmp_path / "live")
    vocoder, mel = OnnxVocoder("live/model.onnx", "cpu", 2), sung(901)[0]
    monkeypatch.chdir("live")
    assert sum(map(len, vocoder.stream([mel[:9]]))) == 9 * 128
    export(tiny("hifigan", channels=48), tmp_path / "live")
    assert decibels(vocoder(mel.numpy()), model(mel)) < -100


def test_voices_keep_different_package_names_in_any_script():
    names = [package_name(model) for model in ("My-Voice", "歌姫", "歌手")]
    assert names[0] == "pwgan_my_voice" and len(set(names)) == 3
    assert all(re.fullmatch("pwgan_[a-z0-9_]+", name) for name in names)


def test_f0_and_noise_are_checked_as_in_torch(exported):
    vocoder, (mel, f0) = OnnxVocoder(exported / "model.onnx"), (part.numpy() for part in sung(9))
    for wrong in (np.log(f0), -f0, f0 * np.inf):
        with pytest.raises(ValueError, match="must be in Hz"):
            vocoder(mel, wrong)
        with pytest.raises(ValueError, match="must be in Hz"):
            list(vocoder.stream([(mel, wrong)]))
    with pytest.raises(ValueError, match="noise holds NaN"):
        vocoder(mel, noise=np.full(9 * 128, np.nan))
    np.testing.assert_array_equal(vocoder(mel, f0 * np.nan, seed=0), vocoder(mel, seed=0))


def test_another_exports_streaming_graph_is_not_used(tmp_path):
    export(model := tiny("noise"), tmp_path / "a")
    export(tiny("causal"), tmp_path / "b")
    (tmp_path / "b/model_streaming.onnx").replace(tmp_path / "a/model_streaming.onnx")
    vocoder, mel = OnnxVocoder(tmp_path / "a/model.onnx"), sung(2100)[0]
    assert_matches(model, vocoder(mel.numpy(), seed=0), model(mel, seed=0))
    with pytest.raises(ValueError, match="model_streaming.onnx beside it"):
        vocoder.stream([mel])


def test_a_graph_alone_renders_in_bounded_parts_or_warns(exported, tmp_path):
    export(tiny("noise"), tmp_path)
    (tmp_path / "model_streaming.onnx").unlink()
    vocoder = OnnxVocoder(tmp_path / "model.onnx", "cpu", 1)
    vocoder.session = mock.Mock(wraps=vocoder.session)
    vocoder(sung(5000)[0].numpy())
    assert max(call.args[1]["input_features"].shape[1] for call in vocoder.session.run.call_args_list) < 1300
    with pytest.warns(UserWarning, match="memory grows"):
        OnnxVocoder(shutil.copy(exported / "model.onnx", tmp_path))(sung(2100)[0].numpy())


def test_a_diverged_model_is_not_exported(tmp_path):
    (model := tiny("vocos")).get_parameter(next(iter(model.state_dict()))).data.fill_(torch.nan)
    with pytest.raises(ValueError, match="renders NaN"):
        export(model, tmp_path)
    assert not snapshot(tmp_path)


@pytest.mark.parametrize("cents", [-50, -25, 0, 25, 50])
def test_the_openutau_package_holds_a_note_and_follows_f0(exported, cents):
    with zipfile.ZipFile(exported / "pwgan_default.oudep") as package:
        about, vocoder = (yaml.safe_load(package.read(name)) for name in ("oudep.yaml", "vocoder.yaml"))
        session = onnxruntime.InferenceSession(package.read(vocoder["model"]))
        assert 'session.run(None, {"mel": mel, "f0": ' in package.read("README.md").decode()
    assert about["id"] == about["name"] == "pwgan_default"
    assert (vocoder["pitch_controllable"], vocoder["mel_base"], vocoder["hop_size"]) == (False, "10", 128)
    assert [slot.name for slot in session.get_inputs()] == ["mel", "f0"]
    mel, hz = log_mel(held_note(220, 24000, 2.0), MEL)[None], 220 * 2 ** (cents / 1200)
    (wave,) = session.run(None, {"mel": mel, "f0": np.full(mel.shape[:2], hz, np.float32)})
    fundamental = np.abs(np.fft.rfft(wave[0] * np.hanning(wave.shape[1]), 480_000))[:6000].argmax() / 20
    assert abs(1200 * np.log2(fundamental / hz)) < 2
    if abs(cents) <= 25:  # further out, the passes pull the upper harmonics back to the mel's
        assert abs(1200 * np.log2(np.median(track_pitch(wave[0], 24000).f0) / hz)) < 10


WIDE = {"layers": 10, "stacks": 1, "residual_channels": 64, "gate_channels": 128, "skip_channels": 64}


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("noise", WIDE),
        ("noise", WIDE | {"layers": 3, "kernel_size": 5, "hop_length": 300, "upsample_scales": [4, 5, 3, 5]}),
        ("causal", {"layers": 9, "stacks": 1, "kernel_size": 3}),
        ("general", {}),
        ("causal", WIDE | {"layers": 7, "kernel_size": 2, "bias": False}),
        ("hifigan", {}),
        ("hifigan", {"channels": 256, "upsample_kernel_sizes": [40, 8, 4, 4]}),
        ("melgan", {}),
        ("melgan", {"channels": 256}),
        ("vocos", {}),
    ],
)
def test_an_export_sounds_the_same_in_any_chunks_and_on_any_threads(name, sizes, tmp_path):
    export(model := tiny(name, **sizes), tmp_path)
    expected = model(mel := sung(901)[0], seed=3)
    for threads in (1, 2, 4):
        runtime = OnnxVocoder(tmp_path / "model.onnx", "cpu", threads)
        assert runtime._workers(len(mel)) == (threads > 1) * threads
        assert decibels(runtime(mel.numpy(), seed=3), expected) < -100
    long = sung(2100)[0]  # past what the whole-clip graph takes at once
    assert decibels(OnnxVocoder(tmp_path / "model.onnx", "cpu", 1)(long.numpy(), seed=3), model(long, seed=3)) < -100
    assert decibels(np.concatenate(list(runtime.stream(mel.split(13), seed=3))), expected) < -100


def test_a_wide_stack_has_a_streaming_int8_graph(recordings, tmp_path):
    export(model := tiny("noise", **WIDE | {"layers": 2}), tmp_path, recordings)
    wave = OnnxVocoder(tmp_path / "model_streaming_quantized.onnx")(PHRASE_MEL.numpy(), seed=0)
    assert MEL.distance_db(log_mel(wave, MEL), log_mel(model(PHRASE_MEL, seed=0).numpy(), MEL)) < 0.5


def test_a_clip_that_cannot_fit_is_refused_by_name(tmp_path, capsys):
    export(tiny("style_melgan"), tmp_path)
    graph = onnx.load(path := tmp_path / "model.onnx")
    about = json.loads(graph.metadata_props[0].value)
    describe(graph, about | {"peak_bytes_per_frame": about["peak_bytes_per_frame"] * 10**10})
    onnx.save(graph, path)
    assert pwgan("synthesize", write_wav(tmp_path / "long.wav"), "-o", tmp_path / "out", "--model", path) == 1
    assert re.search(r"long\.wav: .* GB for this clip", capsys.readouterr().err)


def test_calibration_keeps_room_noise_and_passes_over_digital_silence(tmp_path):
    room = np.random.default_rng(0).normal(0, 1e-4, 24000)
    for name in "ab":
        write_wav(tmp_path / f"{name}.wav", np.r_[np.zeros(4 * 24000), room, PHRASE], subtype="FLOAT")
    _, opening = read_calibration(tmp_path, MelDefinition())
    assert opening[5:150].max(1).min() > -5 and opening[5:150].max() < -3
    with pytest.raises(ValueError, match="no clip in it can be used"):
        read_calibration(write_wav(tmp_path / "silent.wav", np.zeros(24000)), MelDefinition())
