"""Whether an array can be a raw log-mel of a definition. The tests rest on physics, so they need no statistics."""

import math

import numpy as np

from .audio import check_duration
from .mel import MelDefinition, band_edges, filter_bank, window

MAX_RMS, MAX_CENTRED_RMS = 5.0, 1.5  # of the loudest frames; full scale is 1
FLOOR_SLACK = 1.0  # decades by which an acoustic model may undershoot the floor
SHARPEST_PEAKS = 1.4  # times what the analysis window allows; natural logs give 2.3
SAMPLE_FRAMES = 20_000
ROUNDING = 1e-5  # of a value that was normalised and restored


def as_frames(array: np.ndarray, definition: MelDefinition, log_base: str | None = None) -> np.ndarray:
    """float32 [frames, mels], from either order of axes, with or without a batch of one. A square is taken as it is."""
    bins, mel = definition.num_mel_bins, array
    while mel.ndim > 2 and 1 in mel.shape:
        mel = mel.squeeze(mel.shape.index(1))
    if mel.ndim != 2 or mel.size == 0:
        raise ValueError(f"a mel must be [frames, {bins}], not {list(array.shape)}")
    if bins not in mel.shape:
        raise ValueError(
            f"the model needs {bins} mel bins, but the shape is {list(array.shape)}: was it made for another model?"
        )
    mel = mel if mel.shape[1] == bins else mel.T
    check_duration(len(mel) * definition.hop_length / definition.sampling_rate)
    if mel.dtype.kind != "f":
        raise ValueError(f"a mel must hold floats, not {mel.dtype}")
    with np.errstate(over="ignore"):
        mel = np.array(_convert_base(mel, log_base, definition) if log_base else mel, np.float32, order="C")
    if not np.isfinite([mel.min(), mel.max()]).all():
        raise ValueError(
            f"frame {np.argmin(np.isfinite(mel).all(1))} holds NaN or infinity: was a log taken without a floor?"
        )
    return mel


def _convert_base(mel: np.ndarray, declared: str, definition: MelDefinition) -> np.ndarray:
    """From base `10`, `e` or `2`, or from `db`: 20 log10 of magnitude, which is 10 log10 of power."""
    log10_per_unit = {"10": 1.0, "e": math.log10(math.e), "2": math.log10(2), "db": definition.power / 20}[declared]
    return mel * np.float64(log10_per_unit / math.log10(definition.log_base))


def _lowest_log10(definition: MelDefinition) -> float:
    """Of the magnitude, in any mel of this definition."""
    return math.log10(min(definition.mel_floor, 1e-10)) / definition.power - FLOOR_SLACK


def _find_padding(mel: np.ndarray, definition: MelDefinition) -> np.ndarray:
    """Frames of one value: zero, which is far past full scale, or far under the floor. None if all are such."""
    value = mel.max(1)
    is_filler = (np.abs(value) < ROUNDING) | (value * definition.to_log10 < _lowest_log10(definition))
    padding = is_filler & (value - mel.min(1) < ROUNDING)
    return padding & ~padding.all()


def as_raw(mel: np.ndarray, statistics: np.ndarray | None, definition: MelDefinition) -> tuple[np.ndarray, np.ndarray]:
    """The mel without normalisation and with silence for its padding, changed in place; and which frames that is."""
    padding = _find_padding(mel, definition)
    if statistics is not None:
        mel *= statistics[1]
        mel += statistics[0]
        padding |= _find_padding(mel, definition)
    mel[padding] = math.log(definition.mel_floor, definition.log_base)
    return mel, padding


def _loudest_rms(decades: np.ndarray, definition: MelDefinition) -> float:
    """The waveform's level that the loudest frames imply, by Parseval's theorem."""
    bank, edges = filter_bank(definition), band_edges(definition)
    magnitude = 10.0 ** decades.clip(max=15) / np.maximum(bank.sum(1), bank.max(1).mean() / 100) ** (
        1 / definition.power
    )
    bins_per_band = (edges[2:] - edges[:-2]) / 2 * definition.n_fft / definition.sampling_rate
    power = magnitude**2 @ bins_per_band * 2 / definition.n_fft / np.square(window(definition)).sum()
    return float(np.percentile(power, 99)) ** 0.5


def _peak_heights(decades: np.ndarray, lowest: float) -> np.ndarray:
    """How far each lone peak along axis 0, above `lowest`, stands over the mean of its neighbours."""
    far_left, left, peak, right, far_right = (decades[start : start - 4 or None] for start in range(5))
    lone = (far_left < left) & (left < peak) & (peak > right) & (right > far_right) & (peak > lowest)
    return (peak - (left + right) / 2)[lone]


def _is_too_sharp(decades: np.ndarray, definition: MelDefinition) -> bool:
    """A Hann window smears even a pure tone over bins and a click over frames, which limits how sharp peaks get."""
    if np.square(np.diff(decades, 1, 1)).mean() > 1.2 * decades.var():
        return False  # random numbers, as people try a vocoder with
    lowest, shift = decades.max() - 4, definition.hop_length / definition.win_length
    narrow = np.diff(band_edges(definition))[1:] * definition.win_length / definition.sampling_rate < 1.05
    if narrow.sum() >= 10:
        heights = _peak_heights(decades.T[narrow], lowest)
        return len(heights) >= 20 and np.median(heights) > SHARPEST_PEAKS * math.log10(2)
    heights = _peak_heights(decades, lowest - 2)
    click = -2 * math.log10(math.cos(math.pi * min(shift, 0.49)))
    return len(heights) >= 50 and np.percentile(heights, 90) > SHARPEST_PEAKS * click


def check_plausible(mel: np.ndarray, definition: MelDefinition) -> None:
    """Raise a ValueError that names the likely cause if no recording could have this log-mel."""
    low, high, start = float(mel.min()), float(mel.max()), max(0, int(mel.max(1).argmax()) - SAMPLE_FRAMES // 2)
    decades = mel[start : start + SAMPLE_FRAMES].astype(np.float64) * definition.to_log10
    is_centred = abs(np.median(mel)) < 0.8  # as normalised values are
    too_low = low * definition.to_log10 < _lowest_log10(definition)
    too_loud = _loudest_rms(decades, definition) > (MAX_CENTRED_RMS if is_centred else MAX_RMS)
    is_log10 = definition.log_base == 10
    if low >= 0 and (too_loud or np.median(mel) < 0.02 * high):
        cause = "a linear mel, or one scaled to [0, 1]: the model takes the raw logarithm"
    elif (too_low or too_loud) and (low < -30 or high - low > 30):
        cause = "a decibel mel: declare it with --log-base db"
    elif too_loud and low >= -4.5 and high <= 4.5 and np.abs(mel).max() > 3.8 and (low < -3.8 or mel.std() > 1.5):
        cause = "a mel scaled to [-4, 4], or already normalised: the model takes the raw log-mel"
    elif too_loud and low > -14 and abs(np.median(mel)) < 2 and mel.std() < 2:
        cause = "a mel that is already normalised, or scaled to [-4, 4]: the model takes the raw log-mel"
    elif is_log10 and (too_low or _is_too_sharp(decades, definition)):
        cause = "a natural-log mel, but the model takes log10: declare it with --log-base e"
    elif too_low or too_loud:
        cause = "a mel of another log base, or of audio that was not scaled to [-1, 1]"
    else:
        return
    raise ValueError(f"its values, from {low:.3g} to {high:.3g}, look like {cause} (--no-mel-check renders it anyway)")
