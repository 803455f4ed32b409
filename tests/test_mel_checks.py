import math

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
from helpers import PHRASE, SHARED, needs_shared

from processing.audio import read_audio, resample
from processing.mel import MelDefinition, log_mel
from processing.mel_checks import check_plausible
from processing.voice import held_note

OPENCPOP = MelDefinition()
OPENUTAU = MelDefinition(
    44100, 2048, 512, num_mel_bins=128, fmin=40, fmax=16000, log_base="e", mel_floor=1e-5, center=False
)


def refused(mel, definition=OPENCPOP):
    try:
        check_plausible(mel, definition)
    except ValueError:
        return True
    return False


def valid_versions(wave, definition):
    rate, mel = definition.sampling_rate, log_mel(wave, definition)
    waves = wave * 1e-5, np.clip(wave * 100, -1, 1), resample(resample(wave, rate, 8000), 8000, rate)
    rough = mel + np.random.default_rng(0).normal(0, 0.05, mel.shape)
    return [
        mel,
        mel[:1],
        mel[50:70],
        rough,
        scipy.ndimage.gaussian_filter(mel, 1.5),
        *(log_mel(one, definition) for one in waves),
    ]


@pytest.mark.parametrize("definition", [OPENCPOP, OPENUTAU, MelDefinition(n_fft=2048, hop_length=300, win_length=1200)])
def test_synthetic_mels_are_never_refused(definition):
    rate, random = definition.sampling_rate, np.random.default_rng(0)
    turns = 2 * np.pi * np.arange(rate) / rate
    waves = [held_note(hz, rate, 1.0, cents) for hz in (55, 70, 94, 220, 1400) for cents in (0, 80)]
    waves += [
        shape(hz * turns) for shape in (np.sin, scipy.signal.square, scipy.signal.sawtooth) for hz in (47, 110, 468.75)
    ]
    waves += [np.zeros(rate), np.ones(rate), random.uniform(-1, 1, rate), 1.0 * (np.arange(rate) % 512 == 0)]
    mels = [log_mel(wave, definition) for wave in waves] + valid_versions(resample(PHRASE, 24000, rate), definition)
    mels += [random.normal(-4, 1, (100, definition.num_mel_bins)), np.full((100, definition.num_mel_bins), -4.0)]
    assert [index for index, mel in enumerate(mels) if refused(mel, definition)] == []


@needs_shared
def test_real_mels_are_never_refused_and_wrong_ones_nearly_always():
    waves = [read_audio(path, 24000) for path in sorted(SHARED.glob("audio/*/*"))]
    assert sum(refused(mel) for wave in waves for mel in valid_versions(wave, OPENCPOP)) == 0
    mels = [log_mel(wave, OPENCPOP) for wave in waves]
    mean, scale = np.concatenate(mels).mean(0), np.concatenate(mels).std(0)
    for spoil in (
        lambda mel: mel * 20,
        lambda mel: 10**mel,
        lambda mel: (mel - mean) / scale,
        lambda mel: (mel * 1.6 + 4).clip(-4, 4),
    ):
        assert all(refused(spoil(mel)) for mel in mels)
    assert sum(not refused(mel * math.log(10)) for mel in mels) <= 3  # held vowels whose peaks are all broad
