"""Optional clean-up of a rendered waveform. Every step is off by default."""

import math
from dataclasses import dataclass

import numpy as np

from .audio import SILENT_PEAK, check_rate, resample

GATE_WINDOW, GATE_HOLD, LOUDNESS_BLOCK = 0.02, 0.06, 0.4  # seconds
FILTER_BLOCK = 1 << 22  # samples
LOUDNESS_PASSES, LOUDNESS_SLACK = 4, 0.01  # LU


@dataclass(frozen=True)
class PostProcessing:
    """Steps run in this order."""

    smooth_mel: float | None = None  # frames; the one step that comes before the model
    declick: bool = False
    high_pass: float | None = None  # Hz
    low_pass: float | None = None  # Hz
    gate: float | None = None  # dBFS
    fade: float | None = None  # ms
    output_rate: int | None = None
    peak: float | None = None  # dBFS
    loudness: float | None = None  # LUFS

    def check(self, rate: int) -> None:
        limits = {
            "smooth_mel": (0, 100),
            "high_pass": (1, rate / 2 - 1),
            "low_pass": (1, rate / 2 - 1),
            "fade": (0, 60_000),
        }
        for name, (least, most) in (limits | dict.fromkeys(("gate", "peak", "loudness"), (-150, 0))).items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise ValueError(f"--{name.replace('_', '-')} must be from {least:g} to {most:g}, not {value:g}")
        if self.high_pass and self.low_pass and self.high_pass >= self.low_pass:
            raise ValueError(
                f"--high-pass {self.high_pass:g} and --low-pass {self.low_pass:g} leave nothing between them"
            )
        check_rate(rate if self.output_rate is None else self.output_rate)

    def before(self, mel: np.ndarray) -> np.ndarray:
        if not self.smooth_mel:
            return mel
        from scipy.ndimage import gaussian_filter1d

        return gaussian_filter1d(mel, self.smooth_mel, axis=0, mode="nearest")

    def after(self, wave: np.ndarray, rate: int) -> tuple[np.ndarray, int]:
        if self.declick:
            wave = declick(wave, rate)
        for hz, kind in ((self.high_pass, "highpass"), (self.low_pass, "lowpass")):
            if hz:
                wave = butterworth(wave, rate, hz, kind)
        if self.gate is not None:
            wave = gate(wave, rate, self.gate)
        if self.fade:
            wave = fade(wave, round(self.fade * rate / 1000))
        wave = resample(wave, rate, rate := self.output_rate or rate)
        if self.peak is not None and (peak := np.abs(wave).max(initial=0)) > SILENT_PEAK:
            wave = wave * np.float32(10 ** (self.peak / 20) / peak)
        return wave if self.loudness is None else at_loudness(wave, rate, self.loudness), rate


def butterworth(wave: np.ndarray, rate: int, hz: float, kind: str) -> np.ndarray:
    """Fourth order, forwards and backwards, so that nothing is delayed."""
    from scipy.signal import butter, sosfilt

    sections, wave = butter(4, hz, kind, fs=rate, output="sos"), wave.copy()
    for view in (wave, wave[::-1]):
        state = np.zeros((len(sections), 2))
        for start in range(0, len(view), FILTER_BLOCK):
            view[start : start + FILTER_BLOCK], state = sosfilt(sections, view[start : start + FILTER_BLOCK], zi=state)
    return wave


def declick(wave: np.ndarray, rate: int) -> np.ndarray:
    """Mend samples that jump far more than any of their surroundings do. Glottal pulses recur, so they stay."""
    from scipy.ndimage import median_filter, rank_filter

    smooth = median_filter(wave, 5, mode="nearest")
    jump = np.abs(wave - smooth)
    return np.where(jump > 3 * rank_filter(jump, -5, rate // 10) + 1e-3, smooth, wave)


def gate(wave: np.ndarray, rate: int, threshold_db: float) -> np.ndarray:
    from scipy.ndimage import maximum_filter1d, uniform_filter1d

    window = round(GATE_WINDOW * rate)
    is_open = uniform_filter1d(wave * wave, window) > 10 ** (threshold_db / 10)
    return wave * uniform_filter1d(maximum_filter1d(is_open, round(GATE_HOLD * rate)), window, output=np.float32)


def fade(wave: np.ndarray, samples: int) -> np.ndarray:
    wave, ramp = wave.copy(), np.sin(np.linspace(0, np.pi / 2, min(samples, len(wave) // 2), dtype=np.float32)) ** 2
    wave[: len(ramp)] *= ramp
    wave[len(wave) - len(ramp) :] *= ramp[::-1]
    return wave


def at_loudness(wave: np.ndarray, rate: int, lufs: float) -> np.ndarray:
    """A gain moves quiet blocks across the measure's fixed gate, so the result is measured again."""
    for _ in range(LOUDNESS_PASSES):
        if not LOUDNESS_SLACK < abs(gain := lufs - loudness(wave, rate)) < math.inf:
            break
        wave = wave * np.float32(10 ** (gain / 20))
    return wave


def loudness(wave: np.ndarray, rate: int) -> float:
    """LUFS by ITU-R BS.1770; minus infinity for silence. A clip under one block is measured as a loop."""
    import pyloudnorm

    least = math.ceil(LOUDNESS_BLOCK * rate) + 1
    return pyloudnorm.Meter(rate).integrated_loudness(np.resize(wave, least) if len(wave) < least else wave)
