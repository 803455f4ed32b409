import numpy as np
import pytest
from helpers import PHRASE, PHRASE_MEL, decibels

from processing.postprocess import PostProcessing, loudness
from processing.voice import held_note


def tone(hz, rate=24000):
    return np.sin(2 * np.pi * hz * np.arange(2 * rate) / rate).astype(np.float32)


def processed(wave, **steps):
    return PostProcessing(**steps).after(wave, 24000)[0]


def test_everything_is_off_by_default():
    assert processed(PHRASE) is PHRASE and PostProcessing().before(PHRASE_MEL) is PHRASE_MEL


def test_filters_keep_the_band_between_them_in_place():
    kept = processed(tone(20) + tone(1000) + tone(10000), high_pass=100, low_pass=4000)
    assert decibels(kept[6000:-6000], tone(1000)[6000:-6000]) < -60


def test_declick_mends_a_spike_and_spares_a_low_voice():
    clean = held_note(70, 24000, 1.0)
    np.testing.assert_array_equal(processed(clean, declick=True), clean)
    clicked = clean + 0.8 * (np.arange(24000) == 9000)
    assert np.abs(processed(clicked, declick=True) - clean).max() < 0.1


def test_the_gate_mutes_only_what_is_quiet():
    gated = processed(np.r_[tone(440), tone(440) * 1e-4], gate=-60)
    assert np.abs(gated[52000:]).max() < 1e-9 and decibels(gated[:48000], tone(440)) < -80


def test_fades_levels_and_rate():
    assert processed(np.ones(2400, np.float32), fade=10)[[0, 240, 2159, 2399]].tolist() == [0, 1, 1, 0]
    assert np.abs(processed(PHRASE, peak=-6, output_rate=44100)).max() == pytest.approx(10 ** (-6 / 20))
    assert np.abs(processed(tone(997), loudness=-23)).max() == pytest.approx(
        0.1, rel=0.02
    )  # BS.1770: -3.01 LUFS at full scale
    assert decibels(processed(tone(440), output_rate=48000)[999:-999], tone(440, 48000)[999:-999]) < -80


def test_loudness_is_met_where_the_gain_lifts_a_quiet_stretch_over_the_gate():
    wave = np.r_[tone(997) * 6e-4, np.tile(tone(997), 4) * 3e-4]
    assert loudness(processed(wave, loudness=-23), 24000) == pytest.approx(-23, abs=0.02)


def test_silence_and_a_single_frame_pass_every_step():
    steps = {"declick": True, "high_pass": 50, "low_pass": 8000, "gate": -60, "fade": 50, "loudness": -23}
    assert not processed(np.zeros(128, np.float32), **steps).any()
    assert processed(tone(440)[:128], **steps).std() > 0.01


def test_mel_smoothing_is_over_time_alone():
    mel = np.zeros((21, 3), np.float32)
    mel[10, 1] = 1
    smooth = PostProcessing(smooth_mel=1).before(mel)
    assert smooth[10, 1] == pytest.approx(0.3989, abs=1e-3) and not smooth[:, [0, 2]].any()
