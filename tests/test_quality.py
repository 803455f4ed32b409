"""What the bundled model scores. docs/quality.md has the current figures."""

from pathlib import Path

import numpy as np
import pytest
from helpers import SHARED, needs, needs_shared, pwgan, read_wav

from processing.audio import read_audio
from pwgan import DEFAULT_MODEL
from pwgan.engines import EngineOptions, load_engine
from pwgan.evaluation.metrics import pesq_score
from pwgan.evaluation.notes import check_notes
from pwgan.evaluation.tracker import track_pitch


def test_it_is_under_ten_megabytes():
    assert sum(path.stat().st_size for path in Path(DEFAULT_MODEL).iterdir()) < 10_000_000


def test_it_holds_every_note():
    assert [note for note in check_notes(load_engine("default", EngineOptions())) if not note["holds"]] == []


@needs_shared
@needs("pesq")
@pytest.mark.parametrize("with_f0", [False, True])
def test_pesq_on_singing_and_on_speech(with_f0, tmp_path):
    (folder := tmp_path / "dev").mkdir()
    for path in SHARED.glob("audio/dev/*"):
        (folder / path.name).symlink_to(path)
        if with_f0:
            f0 = track_pitch(wave := read_audio(path, 24000), 24000).f0
            np.save(folder / f"{path.stem}.f0.npy", f0[np.arange(len(wave) // 128) * 128 // 240])
    assert pwgan("synthesize", folder, "-o", tmp_path) == 0
    scores = {"speech": [], "singing": []}
    for path in SHARED.glob("audio/dev/*"):
        real = read_audio(path, 24000)[:240_000]
        scores["speech" if "ljspeech" in path.name else "singing"].append(
            pesq_score(real, read_wav(tmp_path / f"{path.stem}.wav")[: len(real)])
        )
    assert np.mean(scores["singing"]) >= 4.45 and np.mean(scores["speech"]) >= 4.4


@needs_shared
def test_recordings_as_published_work_as_they_are(tmp_path):
    assert pwgan("synthesize", SHARED / "audio/native", "-o", tmp_path) == 0
    for path in SHARED.glob("audio/native/*"):
        assert read_wav(tmp_path / path.name).std() == pytest.approx(read_audio(path, 24000).std(), rel=0.05)


@needs_shared
@needs("pesq")
def test_a_real_hifigan_resynthesises_with_its_own_mel(tmp_path):
    assert pwgan("convert", SHARED / "third_party/hifigan_lj_v2", "-o", tmp_path / "model") == 0
    clips = sorted(SHARED.glob("audio/dev/ljspeech*"))
    assert pwgan("synthesize", *clips, "-o", tmp_path, "--model", tmp_path / "model") == 0
    pairs = [(read_audio(path, 24000), read_audio(tmp_path / f"{path.stem}.wav", 24000)) for path in clips]
    # What transformers' own HiFi-GAN scores with these weights, on mels made by librosa.
    assert [pesq_score(real[: len(fake)], fake) for real, fake in pairs] == pytest.approx([2.88, 2.53, 2.80], abs=0.02)
