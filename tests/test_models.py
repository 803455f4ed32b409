import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import DATA, PHRASE_MEL, STREAMING, TINY, decibels, python, sung, tiny
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel

from modeling_pwgan import FAMILIES
from modeling_pwgan.pqmf import join_bands, split_bands
from modeling_pwgan.timeline import Timeline
from processing.mel import MelDefinition, log_mel
from processing.voice import held_note
from pwgan import (
    DEFAULT_MODEL,
    HiFiGanConfig,
    MelGanConfig,
    OnnxVocoder,
    PWGanConfig,
    PWGanDiscriminator,
    PWGanFeatureExtractor,
    PWGanModel,
)
from pwgan.training.state import add_weight_norm


def streamed(model, mel, f0, size):
    chunks = mel.split(size) if f0 is None else zip(mel.split(size), f0.split(size), strict=True)
    return torch.cat(list(model.stream(chunks, seed=3)))


def in_one_pass(model, mel, f0):
    noise = torch.from_numpy(np.random.default_rng(3).standard_normal(len(mel) * model.config.hop_length, np.float32))
    with torch.no_grad():
        return model.render(mel[None], f0[None], noise[None], Timeline(model.config.hop_length))[0]


def test_the_defaults_are_the_recipe():
    counts = [
        sum(weight.numel() for weight in kind(PWGanConfig()).parameters()) for kind in (PWGanModel, PWGanDiscriminator)
    ]
    gains = [30 * (128 + 128 + 64 + 64) + 64 + 80 + 4 + 64 + 1, 9 * 64 + 1]  # the recipe counts weight norm's too
    assert [count + gain for count, gain in zip(counts, gains, strict=True)] == [1_346_042, 99_842]


@pytest.mark.parametrize("name", [*STREAMING, "default"])
def test_a_clip_is_the_same_whole_tiled_batched_and_streamed(name, default_model):
    model, (mel, f0) = default_model if name == "default" else tiny(name), sung(230)
    expected = in_one_pass(model, mel, f0)
    if name != "default":
        model.tile_frames = 50
    assert decibels(model(mel, f0=f0, seed=3), expected) < -70
    for size in (1, 7, 200):
        assert decibels(streamed(model, mel, f0, size), expected) < -70
    mels, mask = pad_sequence([mel, sung(260)[0]], True, float("nan")), torch.arange(260) < torch.tensor([[230], [260]])
    batch = model(mels, mask, pad_sequence([f0, sung(260)[1]], True), seed=3)
    assert decibels(batch[0, : len(expected)], expected) < -70
    assert not batch[0, len(expected) :].any()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("melgan", {}),
        ("hifigan", {}),
        ("hifigan", {"use_additional_convs": False, "resblock_kernel_sizes": [7, 1, 3]}),
        ("hifigan", {"resblock_dilations": [[], [1, 2], []]}),
    ],
)
def test_tiles_that_stay_apart_from_their_past_give_the_same_clip(name, options, monkeypatch):
    monkeypatch.setattr("modeling_pwgan.timeline.WORTH_FREEING", 0)
    model, (mel, f0) = tiny(name, **options), sung(130)
    expected, model.tile_frames = in_one_pass(model, mel, f0), 40
    assert decibels(model(mel), expected) < -100
    assert decibels(torch.cat(list(model.stream(mel.split([1, 60, 5, 61, 3])))), expected) < -100


@pytest.mark.parametrize("name", ["noise", "tracked"])
def test_a_stream_keeps_its_latency_with_a_reused_buffer_and_f0_in_some_chunks(name):
    model, (mel, f0), buffer, pieces = tiny(name), sung(120), torch.empty(2, 80), []
    f0[:30], f0[62:66], f0[90:] = 0, 0, 0

    def chunks():
        for start in range(0, 120, 2):
            assert start * 128 - sum(map(len, pieces)) <= model.latency
            buffer.copy_(mel[start : start + 2])
            yield (buffer, f0[start : start + 2]) if f0[start] else buffer

    for piece in model.stream(chunks(), seed=3):
        pieces.append(piece)
    assert decibels(torch.cat(pieces), model(mel, f0=f0, seed=3)) < -50  # the pitch head's rounding adds up


@pytest.mark.parametrize("gaps", ["pauses", "single frames", "single frames of sound", "low bands", "every other band"])
def test_digital_silence_beside_sound_brings_no_burst(gaps, default_model):
    mel, frame, band = sung(240)[0].numpy(), np.arange(240)[:, None], np.arange(80)
    silent = {
        "pauses": frame % 60 >= 30,
        "single frames": frame % 20 == 0,
        "single frames of sound": frame % 20 > 0,
        "low bands": band < 10,
        "every other band": band % 2 == 0,
    }[gaps]
    for model in (default_model, OnnxVocoder(f"{DEFAULT_MODEL}/model_streaming.onnx", "cpu")):
        wave = np.asarray(model(np.where(silent, np.float32(-10), mel), seed=0))
        assert log_mel(wave, MelDefinition()).max() < mel.max() + 0.15  # 3 dB


def test_a_stream_takes_pairs_from_a_data_loader(default_model):
    mel, f0 = sung(40)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(mel, f0), batch_size=20)
    for model in (default_model, OnnxVocoder(f"{DEFAULT_MODEL}/model_streaming.onnx", "cpu")):
        assert decibels(np.concatenate(list(model.stream(loader, seed=0))), default_model(mel, f0=f0, seed=0)) < -60
        with pytest.raises(ValueError, match=r"\[frames, 80\], not \[1, 40, 80\]"):
            list(model.stream([[mel[None], f0[None]]]))


def test_from_the_mel_alone_a_stream_has_the_same_spectrum(default_model):
    mel = sung(230)[0]
    whole = log_mel(default_model(mel, seed=3).numpy(), MelDefinition())
    for size in (1, 7, 200):
        assert (
            MelDefinition().distance_db(
                whole, log_mel(streamed(default_model, mel, None, size).numpy(), MelDefinition())
            )
            < 0.05
        )


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("frames", [1, 2])
def test_the_shortest_clips(name, frames):
    model, (mel, f0) = tiny(name), sung(frames)
    wave = model(mel, f0=f0, seed=3)
    assert wave.shape == (frames * 128,) and wave.isfinite().all() and wave.any()
    if model.can_stream:
        assert decibels(streamed(model, mel, f0, 1), wave) < -70


@given(st.sampled_from([[4, 5, 3, 5], [2, 2], [1, 7], [64]]), st.booleans(), st.integers(0, 3), st.integers(1, 9))
def test_frame_rate_conditioning_equals_the_plain_upsampler(scales, causal, window, frames):
    options = {
        "hop_length": int(np.prod(scales)),
        "upsample_scales": scales,
        "use_causal_conv": causal,
        "aux_context_window": window,
    }
    model, (mel, f0) = tiny("noise", **options), sung(frames)
    tuned, in_pieces = in_one_pass(model, mel, f0), streamed(model, mel, None, 2)
    model.stack.upsampler.factorises = False
    for wave in (tuned, in_pieces):
        torch.testing.assert_close(wave, in_one_pass(model, mel, f0), atol=1e-5, rtol=0)


def test_a_causal_model_does_not_look_ahead():
    model, (mel, _) = tiny("causal"), sung(40)
    before, after = model(mel, seed=0), model(torch.cat([mel[:25], mel[25:] - 1]), seed=0)
    assert torch.equal(before[: 25 * 128], after[: 25 * 128]) and not torch.equal(before, after)
    assert model.latency == 0


@pytest.mark.parametrize(
    "mel",
    [
        {"n_fft": 2048, "hop_length": 300, "win_length": 1200, "fmin": 80, "fmax": 7600},
        {
            "n_fft": 1024,
            "hop_length": 256,
            "mel_scale": "htk",
            "mel_norm": None,
            "power": 2,
            "log_base": "e",
            "center": False,
        },
    ],
)
def test_an_untrained_harmonic_source_matches_any_mel(mel):
    definition, model = MelDefinition(**mel), PWGanModel(PWGanConfig(source="harmonic", layers=0, **mel)).eval()
    features = log_mel(held_note(220, 24000, 1.0), definition)
    wave = model(features, f0=np.full(len(features), 220), seed=0).numpy()
    assert definition.distance_db(features, log_mel(wave, definition)) < 1


def test_unknown_f0_is_left_to_the_pitch_head(default_model):
    mel = sung(100)[0]
    own = default_model.estimate_f0(mel)
    for gap in (0.0, float("nan")):
        assert (
            decibels(
                default_model(mel, f0=own.where(torch.arange(100) % 3 == 0, gap), seed=0), default_model(mel, seed=0)
            )
            < -60
        )


LONG_CLIP = """
import resource, sys, numpy as np, torch
from processing.mel import MelDefinition, log_mel
from processing.voice import held_note
from pwgan import PWGanModel
from pwgan.evaluation.tracker import track_pitch
model = PWGanModel.from_pretrained(sys.argv[1])
loop = torch.from_numpy(log_mel(held_note(187.5 * 1.25, 24000, 2.0), MelDefinition())[40:240])
model(loop.repeat(10, 1), seed=0)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
wave = model(mel := loop.repeat(563, 1), seed=0)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000 - (mel.nbytes + wave.nbytes) / 1e6)
print(*(np.median(track_pitch(part.numpy(), 24000).f0) for part in (wave[:24000], wave[-24000:])))
"""


@pytest.mark.parametrize("source", ["harmonic", "noise"])
def test_ten_minutes_take_bounded_memory_and_do_not_drift(source, tiny_folder):
    output = python("-c", LONG_CLIP, DEFAULT_MODEL if source == "harmonic" else tiny_folder)
    megabytes, first, last = map(float, output.split()[-3:])
    assert megabytes < 300
    if source == "harmonic":
        assert abs(1200 * np.log2([first / 234.375, last / 234.375])).max() < 2


@pytest.mark.parametrize("name", ["noise", "harmonic_stack", "hifigan"])
def test_one_model_serves_threads_and_interleaved_streams(name):
    model, clips = tiny(name), [sung(frames)[0] for frames in (30, 45, 60, 75)]
    alone = [model(mel, seed=seed) for seed, mel in enumerate(clips)]
    with ThreadPoolExecutor(4) as pool:
        for index, wave in enumerate(pool.map(lambda index: model(clips[index % 4], seed=index % 4), range(16))):
            assert torch.equal(wave, alone[index % 4])
    streams = [model.stream(mel.split(5), seed=seed) for seed, mel in enumerate(clips)]
    pieces = [[next(stream, torch.zeros(0)) for stream in streams] for _ in range(40)]
    for seed, (mel, row) in enumerate(zip(clips, zip(*pieces, strict=True), strict=True)):
        assert torch.equal(torch.cat(row), torch.cat(list(model.stream(mel.split(5), seed=seed))))


@pytest.mark.parametrize("name", TINY)
def test_bfloat16_stays_close(name):
    model, (mel, f0) = tiny(name), sung(40)
    expected = model(mel, f0=f0, seed=0)
    assert decibels(model.bfloat16()(mel, f0=f0, seed=0), expected) < (-8 if name == "style_melgan" else -25)


OTHER_DEFAULT_TYPE = """
import sys, torch
from helpers import TINY, sung, tiny
models, (mel, f0) = {name: tiny(name) for name in TINY}, sung(30)
torch.set_default_dtype(getattr(torch, sys.argv[1]))
torch.save({name: model(mel, seed=0) for name, model in models.items()}, sys.argv[2])
"""


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_torchs_default_type_changes_nothing(dtype, tmp_path):
    python("-c", OTHER_DEFAULT_TYPE, dtype, tmp_path / "waves.pt", cwd=DATA.parent)  # caches must start empty
    for name, wave in torch.load(tmp_path / "waves.pt").items():
        assert torch.equal(wave, tiny(name)(sung(30)[0], seed=0)), name


def test_an_empty_batch_may_have_a_mask():
    assert tiny("noise")(torch.zeros(0, 5, 80), torch.zeros(0, 5)).shape == (0, 5 * 128)


def test_windows_that_do_not_overlap_stream_as_the_whole_clip():
    model, mel = tiny("vocos", hop_length=512), sung(12)[0]
    assert decibels(streamed(model, mel, None, 2), model(mel)) < -80


@pytest.mark.parametrize("cast", [False, True])
def test_bfloat16_leaves_a_trained_stacks_quiet_bands_quiet(cast):
    model, mel = PWGanModel.from_pretrained(DATA / "noise_model"), PHRASE_MEL[:200]
    waves = [model(mel, seed=0)]
    with torch.autocast("cpu", torch.bfloat16, enabled=not cast):
        waves.append((model.bfloat16() if cast else model)(mel, seed=0))
    exact, rounded = (log_mel(wave.numpy(), MelDefinition()).clip(-6) for wave in waves)
    assert 0 < 20 * np.abs(exact - rounded).mean() < 0.5  # int8's gate, in dB


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"input_features": torch.zeros(5, 79)}, "80.*79"),
        ({"input_features": torch.full((5, 80), torch.inf)}, "infinity"),
        ({"f0": torch.ones(4) * 100}, "one value per frame"),
        ({"f0": torch.ones(5)}, "Hz"),
        ({"noise": torch.zeros(5)}, "output's shape"),
        ({"attention_mask": torch.tensor([0, 1, 1, 1, 1])}, "on the right"),
        ({"attention_mask": torch.tensor([0, 0, 0, 0, -1e4])}, "0 for padding"),
    ],
)
def test_forward_refuses_wrong_input(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        tiny("harmonic")(**{"input_features": torch.zeros(5, 80)} | arguments)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (PWGanConfig, {"hop_length": 300}, "128.*300"),
        (PWGanConfig, {"layers": 31}, "31.*3 stacks"),
        (PWGanConfig, {"mean": [0] * 79, "scale": [1] * 79}, "79.*80"),
        (PWGanConfig, {"fmax": 16000}, "16000.*24000"),
        (PWGanConfig, {"win_length": 1024}, "512.*1024"),
        (PWGanConfig, {"layers": 10**9, "stacks": 1}, "layers"),
        (PWGanConfig, {"layers": 60, "stacks": 1}, "receptive field"),
        (PWGanConfig, {"layers": 240, "stacks": 24, "residual_channels": 4096, "gate_channels": 4096}, "weights"),
        (HiFiGanConfig, {"use_causal_conv": True}, "no setting 'use_causal_conv'"),
        (PWGanConfig, {"sample_rate": 22050}, "did you mean 'sampling_rate'"),
        (HiFiGanConfig, {"resblock_kernel_sizes": [3]}, "1 resblock_kernel_sizes but 3"),
    ],
)
def test_an_inconsistent_or_huge_config_is_refused(kind, options, cause):
    with pytest.raises(ValueError, match=cause):
        AutoModel.from_config(kind(**options))


@pytest.mark.parametrize("name", TINY)
def test_saving_round_trips(name, tmp_path):
    (model := tiny(name)).save_pretrained(tmp_path)
    for loaded in (type(model).from_pretrained(tmp_path), AutoModel.from_pretrained(tmp_path)):
        assert type(loaded) is type(model)
        assert torch.equal(loaded(sung(9)[0], seed=0), model(sung(9)[0], seed=0))


@pytest.mark.parametrize("name", ["noise", "hifigan", "vocos"])
def test_a_generator_and_its_discriminator_share_a_folder_under_weight_norm(name, tmp_path):
    model = tiny(name)
    model.config.my_note = "kept"
    critic, wave = FAMILIES[TINY[name][0]][2](model.config), torch.randn(2, 2048)
    for network in (model, critic):
        add_weight_norm(network)
        for weight in network.parameters():
            weight.data *= 1.1
        network.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert decibels(loaded(sung(9)[0], seed=0), model(sung(9)[0], seed=0)) < -100 and loaded.config.my_note == "kept"
    assert not model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False).missing_keys
    scores = type(critic).from_pretrained(tmp_path).layer_outputs(wave[:, None])[-1][-1]
    torch.testing.assert_close(scores, critic.eval().layer_outputs(wave)[-1][-1])


@pytest.mark.parametrize(("bands", "taps"), [(2, 62), (3, 62), (4, 62), (8, 62), (4, 126), (16, 254)])
def test_melgans_default_filter_bank_reconstructs(bands, taps):
    config = MelGanConfig(subbands=bands, pqmf_taps=taps, hop_length=4 * bands, upsample_scales=[4])
    wave = torch.randn(1, 4800, generator=torch.Generator().manual_seed(0))
    joined = join_bands(split_bands(wave, config.pqmf).mT, config.pqmf, Timeline(config.hop_length))
    assert decibels(joined[:, 300:-300], wave[:, 300:-300]) < -45 and MelGanConfig().pqmf_cutoff == 0.142


def test_f0_is_not_read_under_padding_and_the_pitch_head_checks_its_mel():
    model, (mel, f0), mask = tiny("harmonic"), sung(9), torch.arange(9) < 6
    assert torch.equal(model(mel, mask, f0.where(mask, -100), seed=0), model(mel, mask, f0, seed=0))
    with pytest.raises(ValueError, match="frames, 80"):
        model.estimate_f0(mel.T)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"stack.last.bias": None}, "missing"),
        ({"extra": torch.ones(1)}, "unexpected"),
        ({"stack.last.bias": torch.ones(2)}, "mismatched"),
    ],
)
def test_weights_that_do_not_fit_are_an_error(change, cause, tmp_path):
    tiny("noise").save_pretrained(tmp_path)
    weights = {
        name: value.clone()
        for name, value in (load_file(tmp_path / "model.safetensors") | change).items()
        if value is not None
    }
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=cause):
        PWGanModel.from_pretrained(tmp_path)


def test_a_folder_whose_two_mels_disagree_is_an_error(tmp_path):
    (model := tiny("noise")).save_pretrained(tmp_path)
    PWGanFeatureExtractor(model.config.mean, model.config.scale, fmin=80).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"fmin: 30.0 and 80.0"):
        PWGanModel.from_pretrained(tmp_path)


def test_loading_never_runs_a_folders_code(tmp_path):
    tiny("noise").save_pretrained(tmp_path)
    for module in json.loads((tmp_path / "config.json").read_text())["auto_map"].values():
        (tmp_path / f"{module.partition('.')[0]}.py").write_text("raise SystemExit('ran')")
    assert type(AutoModel.from_pretrained(tmp_path)) is PWGanModel


def test_a_stream_goes_on_when_the_model_starts_training():
    model, mel = tiny("noise", dropout=0.5), sung(24)[0]
    expected, pieces = model(mel, seed=0), model.stream(mel.split(4), seed=0)
    first = next(pieces)
    model.train()
    assert decibels(torch.cat([first, *pieces]), expected) < -80


def test_a_chunk_with_a_batch_axis_is_named_as_it_was_given():
    with pytest.raises(ValueError, match=r"\[frames, 80\], not \[1, 9, 80\]"):
        list(tiny("noise").stream([sung(9)[0][None]]))


def test_a_latent_is_never_cut_short():
    model = tiny("style_melgan", noise_channels=200)
    assert model(sung(2)[0], noise=torch.ones(200, 1)).shape == (256,)
    with pytest.raises(ValueError, match="latent of 200 values"):
        model(sung(1)[0], noise=torch.ones(200, 1))


def test_models_run_under_torch_compile():
    model, mel = tiny("noise").train(), sung(40)[0]
    critic = PWGanDiscriminator(model.config)

    def score(mel):
        return critic(model(mel, seed=0))

    assert decibels(torch.compile(score, backend="eager")(mel).detach(), score(mel).detach()) < -90
