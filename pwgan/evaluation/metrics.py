"""How far a resynthesis is from its recording."""

import importlib.util
from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.signal

from processing.audio import resample
from processing.mel import MelDefinition, log_mel

from ..training.losses import stft_distance
from .tracker import Track, track_pitch

RATE = 24000  # every model is scored at this rate and on this mel, whatever its own
MEL = MelDefinition()
GROSS_RATIO = 0.2
PESQ_MAX_SECONDS = 30  # its C code holds a fixed number of utterances

TITLES = {
    "pesq": "PESQ ↑",
    "mel_error_db": "mel error (dB) ↓",
    "stft_distance": "STFT distance ↓",
    "f0_error_cents": "F0 error (cents) ↓",
    "gross_pitch_percent": "gross pitch errors (%) ↓",
    "voicing_error_percent": "voicing errors (%) ↓",
    "periodicity_error": "periodicity error ↓",
    "hnr_change_db": "HNR change (dB) → 0",
    "rtf": "real-time factor ↓",
}


@dataclass
class Analysis:
    """A waveform at `RATE`, with what the scores and the pictures need."""

    wave: np.ndarray
    mel: np.ndarray
    track: Track

    @classmethod
    def of(cls, wave: np.ndarray) -> "Analysis":
        return cls(wave, log_mel(wave, MEL), track_pitch(wave, RATE))


def pesq_score(real: np.ndarray, fake: np.ndarray) -> float | None:
    """Wide-band PESQ at 16 kHz. None without the optional package, or where it finds nothing to score."""
    if importlib.util.find_spec("pesq") is None or not (real.any() and fake.any()):
        return None
    import pesq

    pair = (resample(wave[: PESQ_MAX_SECONDS * RATE], RATE, 16000) for wave in (real, fake))
    score = pesq.pesq(16000, *pair, "wb", pesq.PesqError.RETURN_VALUES)
    return score if score > 0 else None


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def compare(real: Analysis, fake: Analysis) -> dict[str, float | None]:
    """None where a score has no frames to stand on."""
    theirs, ours = real.track, fake.track
    both = (theirs.f0 > 0) & (ours.f0 > 0)
    ratio = ours.f0[both] / theirs.f0[both]
    gross, audible = np.abs(ratio - 1) > GROSS_RATIO, theirs.audible
    spread = _mean(np.square(ours.periodicity - theirs.periodicity)[audible])
    return {
        "pesq": pesq_score(real.wave, fake.wave),
        "mel_error_db": MEL.distance_db(real.mel, fake.mel),
        "stft_distance": stft_distance(fake.wave, real.wave),
        "f0_error_cents": _mean(np.abs(1200 * np.log2(ratio[~gross]))),
        "gross_pitch_percent": _mean(100.0 * gross),
        "voicing_error_percent": _mean(100.0 * ((theirs.f0 > 0) != (ours.f0 > 0))),
        "periodicity_error": spread and spread**0.5,
        "hnr_change_db": _mean((ours.harmonics_to_noise - theirs.harmonics_to_noise)[theirs.f0 > 0]),
    }


def summarise(values: list[float | None], weights: list[float] | None = None) -> dict[str, float] | None:
    """The mean over clips, with a 95% bootstrap interval."""
    pairs = zip(values, weights or [1.0] * len(values), strict=True)
    if not len(known := np.array([pair for pair in pairs if pair[0] is not None])):
        return None
    draws = (np.random.default_rng(draw).choice(known, len(known)) for draw in range(1000))
    mean, *means = (np.average(rows[:, 0], weights=rows[:, 1]) for rows in (known, *draws))
    low, high = np.percentile(means, [2.5, 97.5]).tolist()
    return {"mean": float(mean), "low": low, "high": high, "clips": len(known)}


def smooth_mel(mel: np.ndarray, kind: str) -> np.ndarray:
    """Ways for a log10 mel to lose detail as an acoustic model's does. Only `gaussian` is like what training uses."""
    if kind == "median":  # over 5 frames
        return scipy.ndimage.median_filter(mel, (5, 1), mode="nearest")
    if kind == "rate":  # averaged down to a third of the frame rate, and interpolated back
        coarse = scipy.ndimage.uniform_filter1d(mel, 3, axis=0, mode="nearest")[::3]
        return np.stack(
            [np.interp(np.arange(len(mel)) / 3, np.arange(len(coarse)), band) for band in coarse.T], 1
        ).astype(np.float32)
    if kind == "cepstrum":  # the finest quarter of each frame's detail dropped
        return scipy.fft.idct(
            scipy.fft.dct(mel, norm="ortho")[:, : mel.shape[1] * 3 // 4], n=mel.shape[1], norm="ortho"
        )
    if kind == "bands":  # resampled to three quarters as many, and back
        fewer = scipy.signal.resample_poly(mel, 3, 4, axis=1, padtype="edge")
        return scipy.signal.resample_poly(fewer, 4, 3, axis=1, padtype="edge")[:, : mel.shape[1]]
    if kind == "rank":  # the weaker half of the clip's principal components dropped
        axes = np.linalg.svd(mel - (mean := mel.mean(0)), full_matrices=False).Vh[: mel.shape[1] // 2]
        return (mel - mean) @ axes.T @ axes + mean
    if kind == "dct":  # `cepstrum`, and the faster half of the changes over time dropped too
        kept = scipy.fft.dctn(mel, norm="ortho")[: -(-len(mel) // 2), : mel.shape[1] * 3 // 4]
        return scipy.fft.idctn(kept, s=mel.shape, norm="ortho")
    if kind == "savgol":  # parabolas through 5 frames, then through 5 bands
        fitted = scipy.signal.savgol_filter(mel, 5, 2, axis=0, mode="nearest")
        return scipy.signal.savgol_filter(fitted, 5, 2, axis=1, mode="nearest")
    if kind == "wiener":  # detail under 2 dB lost among 3 frames and 3 bands, and stronger detail weakened
        mean, square = (scipy.ndimage.uniform_filter(mel**power, 3, mode="nearest") for power in (1, 2))
        return mel - (mel - mean) * 0.01 / np.maximum(square - mean**2, 0.01)
    if kind == "median2d":  # over 3 frames and 3 bands
        return scipy.ndimage.median_filter(mel, 3, mode="nearest")
    return scipy.ndimage.gaussian_filter(mel, (1.0, 0.5), mode="nearest")
