"""The log-mel in NumPy. This module imports neither torch nor transformers."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BLOCK_SAMPLES = 1 << 16  # framed samples transformed at a time, to stay in cache
FILTER_GROUPS = 4  # runs of neighbouring filters, each applied to only the bins that it covers


@dataclasses.dataclass(frozen=True)
class MelDefinition:
    """Everything that decides a log-mel. The defaults are the Opencpop recipe; the window is a periodic Hann."""

    sampling_rate: int = 24000
    n_fft: int = 512
    hop_length: int = 128
    win_length: int = 0  # 0: n_fft
    num_mel_bins: int = 80
    fmin: float = 30.0
    fmax: float = 0.0  # 0: half the sampling rate
    mel_scale: str = "slaney"  # or "htk"
    mel_norm: str | None = "slaney"  # filters of equal area; None: of equal height
    power: int = 1  # 1: magnitude; 2: power
    magnitude_eps: float = 0.0  # added to each bin's power
    log_base: float = 10.0  # "e" is accepted too
    mel_floor: float = 1e-10
    center: bool = True  # False: HiFi-GAN's framing, with (n_fft - hop) / 2 of padding

    def __post_init__(self) -> None:
        base: Any = self.log_base
        filled = {
            "win_length": self.win_length or self.n_fft,
            "fmax": float(self.fmax or self.sampling_rate / 2),
            "fmin": float(self.fmin),
            "log_base": math.e if base == "e" else float(base),
        }
        for name, value in filled.items():
            object.__setattr__(self, name, value)
        if not 0 < self.hop_length <= self.win_length <= self.n_fft <= 16384:
            sizes = f"hop_length {self.hop_length}, win_length {self.win_length} and n_fft {self.n_fft}"
            raise ValueError(f"{sizes} must rise in that order, up to 16384")
        if not 0 <= self.fmin < self.fmax <= self.sampling_rate / 2 <= 192_000:
            raise ValueError(f"fmin {self.fmin:g} and fmax {self.fmax:g} do not fit a rate of {self.sampling_rate} Hz")
        if not 0 < self.num_mel_bins <= 1024:
            raise ValueError(f"num_mel_bins must be from 1 to 1024, not {self.num_mel_bins}")
        if self.mel_scale not in ("slaney", "htk") or self.mel_norm not in ("slaney", None) or self.power not in (1, 2):
            raise ValueError("mel_scale must be 'slaney' or 'htk', mel_norm 'slaney' or None, and power 1 or 2")
        if self.log_base <= 1 or self.mel_floor <= 0:
            raise ValueError(f"log_base ({self.log_base:g}) must be above 1 and mel_floor ({self.mel_floor:g}) above 0")

    @classmethod
    def of(cls, source: Any) -> Self:
        """The definition inside a config, a feature extractor or a mapping."""
        values = source if isinstance(source, Mapping) else vars(source)
        return cls(**{name: values[name] for name in cls.__dataclass_fields__ if name in values})

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def offset(self) -> int:
        """Samples by which frame f starts before sample f * hop."""
        return self.n_fft // 2 if self.center else (self.n_fft - self.hop_length) // 2

    def frame_count(self, samples: int) -> int:
        return 1 + samples // self.hop_length if self.center else max(1, samples // self.hop_length)

    def frame_times(self, frames: int) -> np.ndarray:
        """Seconds at each frame's centre."""
        return (np.arange(frames) * self.hop_length + self.n_fft // 2 - self.offset) / self.sampling_rate

    @property
    def to_log10(self) -> float:
        """The factor from this definition's log-mel to log10 magnitude."""
        return math.log10(self.log_base) / self.power

    def level_db(self, mel: np.ndarray) -> np.ndarray:
        """Of each frame's loudest band."""
        return 20 * self.to_log10 * mel.max(1)

    def distance_db(self, reference: np.ndarray, other: np.ndarray) -> float:
        """Mean distance of two log-mels. Both are floored 100 dB under the reference's peak, to spare silence."""
        floor, frames = reference.max() - 5 / self.to_log10, min(len(reference), len(other))
        return 20 * self.to_log10 * float(np.abs(reference[:frames].clip(floor) - other[:frames].clip(floor)).mean())

    def differences(self, other: "MelDefinition") -> str:
        """Such as "fmin 30.0 and 80.0"; empty if the two are the same."""
        theirs = other.to_dict()
        return "; ".join(
            f"{name} {ours} and {theirs[name]}" for name, ours in self.to_dict().items() if ours != theirs[name]
        )


def _hz_to_mel(hz: float, scale: str) -> float:
    if scale == "htk":
        return 2595 * math.log10(1 + hz / 700)
    return hz * 0.015 if hz < 1000 else 15 + 27 * math.log(hz / 1000, 6.4)


def _mel_to_hz(mel: np.ndarray, scale: str) -> np.ndarray:
    if scale == "htk":
        return 700 * (10 ** (mel / 2595) - 1)
    return np.where(mel < 15, mel / 0.015, 1000 * 6.4 ** ((mel - 15) / 27))


def band_edges(definition: MelDefinition) -> np.ndarray:
    """Hz; band i rises from edge i, peaks at i + 1 and ends at i + 2."""
    low, high = (_hz_to_mel(hz, definition.mel_scale) for hz in (definition.fmin, definition.fmax))
    return _mel_to_hz(np.linspace(low, high, definition.num_mel_bins + 2), definition.mel_scale)


@functools.lru_cache(16)
def filter_bank(definition: MelDefinition) -> np.ndarray:
    """[mels, bins], read-only."""
    edges, hz = band_edges(definition)[:, None], np.fft.rfftfreq(definition.n_fft, 1 / definition.sampling_rate)
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    bank = np.minimum((hz - low) / (peak - low), (high - hz) / (high - peak)).clip(min=0)
    bank = (bank * 2 / (high - low) if definition.mel_norm else bank).astype(np.float32)
    bank.flags.writeable = False
    return bank


@functools.lru_cache(16)
def window(definition: MelDefinition) -> np.ndarray:
    spare = definition.n_fft - definition.win_length
    return np.pad(np.hanning(definition.win_length + 1)[:-1], (spare // 2, spare - spare // 2)).astype(np.float32)


@functools.lru_cache(16)
def _filter_groups(definition: MelDefinition) -> list[tuple[slice, slice, np.ndarray]]:
    bank, groups, size = filter_bank(definition), [], -(-definition.num_mel_bins // FILTER_GROUPS)
    for bands in (slice(first, first + size) for first in range(0, len(bank), size)):
        used = np.flatnonzero(bank[bands].any(0))
        bins = slice(used[0], used[-1] + 1) if len(used) else slice(0, 1)
        groups.append((bands, bins, np.ascontiguousarray(bank[bands, bins].T)))
    return groups


def log_mel(wave: np.ndarray, definition: MelDefinition) -> np.ndarray:
    """Mono samples -> float32 [frames, mels]."""
    import scipy.fft  # a fifth of a second that rendering a stored mel need not wait for

    hop, size, frames = definition.hop_length, definition.n_fft, definition.frame_count(len(wave))
    right = max(0, (frames - 1) * hop + size - definition.offset - len(wave))
    padded = np.pad(wave.astype(np.float32, copy=False), (definition.offset, right), "reflect")
    framed, mel = sliding_window_view(padded, size)[::hop], np.empty((frames, definition.num_mel_bins), np.float32)
    block, hann = max(16, BLOCK_SAMPLES // size), window(definition)
    for start in range(0, frames, block):
        rows = slice(start, min(start + block, frames))
        energy = np.abs(scipy.fft.rfft(framed[rows] * hann, overwrite_x=True))
        if definition.magnitude_eps or definition.power == 2:
            energy = (energy * energy + definition.magnitude_eps) ** (definition.power / 2)
        for bands, bins, weights in _filter_groups(definition):
            np.matmul(energy[:, bins], weights, out=mel[rows, bands])
    np.log(np.maximum(mel, definition.mel_floor, out=mel), out=mel)
    mel *= 1 / math.log(definition.log_base)
    return mel


def fit_to_frames(wave: np.ndarray, frames: int, hop: int) -> np.ndarray:
    """The waveform at exactly frames * hop samples, its tail reflected as the recipe does."""
    return np.pad(wave, (0, max(0, frames * hop - len(wave))), "reflect")[: frames * hop]
