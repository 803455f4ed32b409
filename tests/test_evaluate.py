import json
import os
import shutil

import numpy as np
import pytest
from helpers import PHRASE, SHARED, needs, needs_shared, pwgan, write_wav

from processing.audio import read_audio
from processing.excerpts import excerpt_start
from processing.mel import MelDefinition
from processing.voice import held_note
from pwgan import PWGanConfig, PWGanModel
from pwgan.arguments import SMOOTHINGS
from pwgan.engines import Engine
from pwgan.evaluation.evaluate import EvaluationOptions, _resynthesise
from pwgan.evaluation.metrics import Analysis, compare, smooth_mel, summarise
from pwgan.evaluation.tracker import track_pitch
from pwgan.inputs import Input

MARKUP = "<img src=x onerror=document.title=1>{{7}}&"


@pytest.mark.parametrize("hz", [65, 110, 440, 1400])
def test_the_tracker_finds_a_known_pitch(hz):
    assert np.abs(1200 * np.log2(track_pitch(held_note(hz, 24000, 1.0), 24000).f0[5:-5] / hz)).max() < 2


@needs_shared
@needs("parselmouth")
def test_the_tracker_agrees_with_praat():
    import parselmouth

    for path in SHARED.glob("audio/dev/*"):
        ours = track_pitch(wave := read_audio(path, 24000)[:120_000], 24000).f0
        praat = parselmouth.Sound(wave.astype(float), 24000).to_pitch(0.01, 60, 1600)
        theirs = np.nan_to_num([praat.get_value_at_time(step / 100) for step in range(len(ours))])
        both = (ours > 0) & (theirs > 0)
        assert both.sum() > 0.9 * (theirs > 0).sum() and np.mean(np.abs(ours[both] / theirs[both] - 1) < 0.03) > 0.95


def test_each_score_measures_its_own_fault():
    real = Analysis.of(note := held_note(220, 24000, 1.0))
    assert all(value == 0 for name, value in compare(real, real).items() if name != "pesq")
    assert compare(real, Analysis.of(note / 2))["mel_error_db"] == pytest.approx(6.02, abs=0.05)
    assert compare(real, Analysis.of(held_note(220 * 2 ** (30 / 1200), 24000, 1.0)))["f0_error_cents"] == pytest.approx(
        30, abs=1
    )
    assert compare(real, Analysis.of(held_note(330, 24000, 1.0)))["gross_pitch_percent"] == 100
    noise = np.random.default_rng(0).normal(0, 0.1, 24000).astype(np.float32)
    assert compare(real, Analysis.of(noise))["voicing_error_percent"] > 95
    assert compare(real, Analysis.of(note + noise / 3))["periodicity_error"] > 0.05


def test_the_interval_is_the_usual_one():
    summary = summarise([None, *np.random.default_rng(0).normal(5, 1, 100)])
    assert summary["clips"] == 100 and summary["high"] - summary["low"] == pytest.approx(2 * 1.96 / 10, rel=0.2)
    assert summarise([0.1, None, 5.0], [9.99, 1, 0.01])["mean"] == pytest.approx(1.049 / 10)


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("evaluation")
    write_wav(folder / "in" / f"{MARKUP}.wav", PHRASE[:36000])
    write_wav(folder / "in" / "tiny.wav", PHRASE[5000:5100])
    (folder / "in" / "empty.wav").touch()
    write_wav(folder / "in" / "silent.wav", np.resize([0, 1 / 32768], 24000))
    assert (
        pwgan("evaluate", folder / "in", "-o", folder, "--model", "default", "--model", tiny_folder, "--no-notes") == 1
    )
    return folder


def test_scores_rank_the_models_and_name_what_was_skipped(evaluation):
    scores = json.loads((evaluation / "scores.json").read_text())
    trained, untrained = (model["summary"]["mel_error_db"]["mean"] for model in scores["models"].values())
    assert trained < untrained / 3 and scores["skipped"] == ["empty", "silent"]
    assert str(evaluation) not in (page := (evaluation / "report.html").read_text())
    assert "on 1 of the clips" in page  # a scrap has no pitch


def test_scores_start_at_the_voice_after_room_noise_and_a_click(tmp_path):
    room = np.random.default_rng(0).normal(0, 1e-3, 3 * 24000)
    room[9000:9050] = 0.3
    voice = held_note(220, 24000, 1.0)
    write_wav(tmp_path / "in/prompt.wav", voice)
    write_wav(tmp_path / "in/late.wav", np.r_[room, voice])
    config = PWGanConfig(source="harmonic", layers=0, sampling_rate=22050, fmax=11025)
    PWGanModel(config).save_pretrained(tmp_path / "other-rate")  # for which the recording is read again
    flags = ["--model", tmp_path / "other-rate", "--seconds", 1, "--no-notes"]
    assert pwgan("evaluate", tmp_path / "in", "-o", tmp_path, *flags) == 0
    clips = json.loads((tmp_path / "scores.json").read_text())["models"]["other-rate"]["clips"]
    assert clips["late"]["mel_error_db"] == pytest.approx(clips["prompt"]["mel_error_db"], rel=0.15)
    assert clips["late"]["voicing_error_percent"] < 50 and clips["late"]["f0_error_cents"] is not None


def test_a_count_in_before_a_long_pause_is_not_the_excerpt():
    wave = np.r_[held_note(880, 24000, 0.24), np.zeros(12 * 24000), held_note(220, 24000, 9.0)]
    assert excerpt_start(wave, 24000, 10) == pytest.approx(12.24, abs=0.1)


def test_models_and_clips_of_one_name_are_told_apart(tmp_path, tiny_folder, capsys):
    for singer in ("alto", "bass"):
        write_wav(tmp_path / "in" / singer / "01.wav")
    mine = shutil.copytree(tiny_folder, tmp_path / "exp/default")
    command = ["evaluate", tmp_path / "in", "--no-notes", "--model", mine, "--model", "default", "-o"]
    for _ in range(2):
        assert pwgan(*command, tmp_path) == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert list(scores["models"]) == ["exp default", "default"] and list(scores["excerpts"]) == ["alto 01", "bass 01"]
    broken = PWGanModel.from_pretrained(mine).requires_grad_(False)
    broken.stack.last.weight.fill_(np.nan)
    broken.save_pretrained(mine)
    assert pwgan(*command, tmp_path) == 1 and "the output of exp default" in capsys.readouterr().err
    (tmp_path / "scores.json").write_text("{}")
    assert pwgan(*command, tmp_path) == 1 and "scores.json would be overwritten" in capsys.readouterr().err


def test_smoothing_is_the_same_in_any_log_base(tmp_path):
    path, seen = write_wav(tmp_path / "a.wav"), []

    def render(features, seed):
        seen.append(features.mel)
        return features.wave

    for base in (10, np.e):
        engine, real = Engine(MelDefinition(log_base=base), None, "", render), Analysis.of(read_audio(path, 24000))
        _resynthesise(Input("a", path), real, 0, engine, EvaluationOptions(smooth="wiener"))
    np.testing.assert_allclose(seen[0], seen[1] / np.log(10), atol=2e-3)


@pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("chromedriver")), reason="needs Chromium and its driver"
)
def test_the_report_in_a_browser(evaluation, tmp_path):
    from selenium import webdriver
    from selenium.webdriver.support.wait import WebDriverWait

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = """headless disable-gpu disable-quic no-first-run disable-background-networking
        disable-component-update disable-sync"""
    for flag in [*quiet.split(), *(["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path)})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get((evaluation / "report.html").as_uri())
        assert [title.text for title in browser.find_elements("tag name", "h3")] == [MARKUP, "tiny"]
        assert browser.execute_script("return [...document.images].map(image => image.naturalWidth)") == [1000, 1000]
        assert (
            WebDriverWait(browser, 20).until(
                lambda _: browser.execute_script("return document.getElementById('a').duration")
            )
            > 0
        )
        assert "default" not in browser.find_element("id", "trial").text
        for choice in ("a", "b", "none", "a", "a", "b"):
            browser.find_element("id", f"choose-{choice}").click()
        browser.find_element("id", "save").click()
        WebDriverWait(browser, 20).until(lambda _: (tmp_path / "ab-test.json").exists())
        assert "default: preferred in" in browser.find_element("id", "tally").text and browser.title == "Vocoder report"
        assert browser.get_log("browser") == []
    first, second, third, *_ = json.loads((tmp_path / "ab-test.json").read_text())["answers"]
    assert (first["preferred"], second["preferred"], third["preferred"]) == (first["a"], second["b"], None)


@pytest.mark.parametrize("kind", SMOOTHINGS)
@pytest.mark.parametrize("bins", [80, 77])
def test_smoothing_loses_detail_and_keeps_shape_and_level(kind, bins):
    mel = np.random.default_rng(0).normal(-3, 0.3, (200, bins)).astype(np.float32)
    smooth = smooth_mel(mel, kind)
    assert smooth.shape == mel.shape and smooth.mean() == pytest.approx(mel.mean(), abs=0.01)
    assert smooth.std() < 0.92 * mel.std()
    for silence in (np.full((frames, bins), -10, np.float32) for frames in (1, 9)):
        np.testing.assert_allclose(smooth_mel(silence, kind), silence, atol=0.02)
