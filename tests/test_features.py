import math

import librosa
import numpy as np
import pytest
import torch
from helpers import DATA, PHRASE, SHARED, decibels, needs_shared, read_wav
from hypothesis import given
from hypothesis import strategies as st

from modeling_pwgan import graph_fourier
from modeling_pwgan.spectral import Spectral
from modeling_pwgan.timeline import Timeline
from processing.mel import MelDefinition, filter_bank, fit_to_frames, log_mel
from pwgan import PWGanFeatureExtractor

FEATURES = DATA / "reference" / "features"
DEFINITIONS = [
    MelDefinition(),
    MelDefinition(n_fft=2048, hop_length=300, win_length=1200, fmin=80, fmax=7600),
    MelDefinition(22050, 1024, 256, fmin=0, fmax=8000, log_base="e", mel_floor=1e-5, magnitude_eps=1e-9, center=False),
    MelDefinition(n_fft=1024, hop_length=256, num_mel_bins=100, mel_scale="htk", mel_norm=None, power=2, log_base=2),
]


@pytest.mark.parametrize(
    "path", [FEATURES / "paddle.npz", pytest.param(SHARED / "reference/features/kb.npz", marks=needs_shared)]
)
def test_features_match_the_peers(path):
    ours = PWGanFeatureExtractor()(read_wav(FEATURES / "sung.wav"), sampling_rate=24000)["input_features"][0]
    np.testing.assert_allclose(ours, np.load(path)["logmel"], atol=1e-4, rtol=0)


def test_filters_and_padded_wave_match_the_recipe():
    reference = np.load(FEATURES / "paddle.npz")
    np.testing.assert_allclose(filter_bank(MelDefinition()), reference["mel_basis"], atol=1e-8)
    np.testing.assert_array_equal(fit_to_frames(read_wav(FEATURES / "sung.wav"), 188, 128), reference["wave"])


@pytest.mark.parametrize("mel", DEFINITIONS)
def test_both_log_mels_match_librosa(mel):
    wave = PHRASE[5000 : 5000 + 40 * mel.hop_length]
    padded = np.pad(wave, mel.offset, "reflect")
    spectrum = librosa.stft(padded, n_fft=mel.n_fft, hop_length=mel.hop_length, win_length=mel.win_length, center=False)
    options = {"fmin": mel.fmin, "fmax": mel.fmax, "htk": mel.mel_scale == "htk", "norm": mel.mel_norm}
    bank = librosa.filters.mel(sr=mel.sampling_rate, n_fft=mel.n_fft, n_mels=mel.num_mel_bins, **options)
    energy = bank @ (np.abs(spectrum) ** 2 + mel.magnitude_eps) ** (mel.power / 2)
    expected = np.log(np.maximum(energy, mel.mel_floor)).T / math.log(mel.log_base)
    np.testing.assert_allclose(log_mel(wave, mel), expected, atol=2e-3)
    np.testing.assert_allclose(Spectral.of(mel).log_mel(torch.from_numpy(wave)[None])[0], expected[:40], atol=2e-3)


@given(st.sampled_from(DEFINITIONS), st.integers(1, 12))
def test_the_stft_inverts_at_any_length(mel, frames):
    spectral, timeline = Spectral.of(mel), Timeline(mel.hop_length)
    wave = torch.randn(2, frames * mel.hop_length, 1, generator=torch.Generator().manual_seed(frames))
    torch.testing.assert_close(spectral.istft(spectral.stft(wave, timeline), timeline), wave, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [2, 7, 30, 75, 512, 1021, 1200, 2048])
def test_a_graphs_fourier_transform_is_torchs(size):
    frames, spectrum = torch.randn(5, size), torch.randn(5, 2, size // 2 + 1)
    expected = torch.view_as_real(torch.fft.rfft(frames)).mT.flatten(1)
    assert decibels(graph_fourier.rfft(frames, size), expected) < -120
    expected = torch.fft.irfft(torch.complex(*spectrum.unbind(1)), size)
    assert decibels(graph_fourier.irfft(spectrum, size), expected) < -120


@pytest.mark.parametrize("mel", DEFINITIONS)
def test_a_graph_frames_and_overlaps_as_torch_does(mel, monkeypatch):
    spectral, timeline, wave = Spectral.of(mel), Timeline(mel.hop_length), torch.randn(2, 9 * mel.hop_length, 1)
    spectrum = spectral.stft(wave, timeline)
    monkeypatch.setattr(torch.jit, "is_tracing", lambda: True)
    assert decibels(spectral.stft(wave, timeline), spectrum) < -120
    assert decibels(spectral.istft(spectrum, timeline), wave) < -110


def test_a_batch_is_padded_masked_and_trimmed_again():
    extractor, clips = PWGanFeatureExtractor(), [PHRASE[:1000], PHRASE[:3000], PHRASE[500:501]]
    inputs = extractor(clips, sampling_rate=24000, return_tensors="pt")
    assert inputs["attention_mask"].sum(1).tolist() == [8, 24, 1]
    np.testing.assert_array_equal(inputs["input_features"][0, :8], extractor(clips[0])["input_features"][0])
    assert list(map(len, extractor.batch_decode(torch.zeros(3, 24 * 128), inputs["attention_mask"]))) == [
        1024,
        3072,
        128,
    ]
    with pytest.raises(ValueError, match="batch axis"):
        extractor.batch_decode(torch.zeros(128))


@pytest.mark.parametrize(
    ("audio", "rate", "cause"),
    [
        (PHRASE, 16000, "16000 Hz.*24000 Hz"),
        (np.zeros((1000, 2)), None, "mix it to mono"),
        (np.zeros(1000, np.int16), None, "floats"),
        (PHRASE * 32768, None, "divide 16-bit ones"),
        (np.full(1000, np.nan), None, "NaN"),
        (np.zeros(0), None, "empty"),
    ],
)
def test_the_extractor_refuses_wrong_audio(audio, rate, cause):
    with pytest.raises(ValueError, match=cause):
        PWGanFeatureExtractor()(audio, sampling_rate=rate)


def test_the_extractor_round_trips_and_refuses_a_misspelt_setting(tmp_path):
    PWGanFeatureExtractor(np.arange(80), np.ones(80), **DEFINITIONS[2].to_dict()).save_pretrained(tmp_path)
    loaded = PWGanFeatureExtractor.from_pretrained(tmp_path)
    assert (loaded.definition, loaded.mean) == (DEFINITIONS[2], list(range(80)))
    with pytest.raises(ValueError, match="hop_size"):
        PWGanFeatureExtractor(hop_size=256)
