"""Whether an array can be a raw log-mel of a definition. The tests rest on physics, so they need no statistics."""

import math

import numpy as np

from .audio import check_duration
from .mel import MelDefinition, band_edges, filter_bank, window

MAX_RMS = 5.0  # of the loudest frames; full scale is 1
FLOOR_SLACK = 1.5  # decades by which an acoustic model may undershoot the floor
SHARPEST_PEAKS = 1.45  # times what the analysis window allows; natural logs give 2.3
SAMPLE_FRAMES = 20_000


def as_frames(array: np.ndarray, definition: MelDefinition) -> np.ndarray:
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
        mel = np.array(mel, np.float32, order="C")
    if not np.isfinite([mel.min(), mel.max()]).all():
        raise ValueError(
            f"frame {np.argmin(np.isfinite(mel).all(1))} holds NaN or infinity: was a log taken without a floor?"
        )
    return mel


def convert_base(mel: np.ndarray, declared: str, definition: MelDefinition) -> np.ndarray:
    """From base `10`, `e` or `2`, or from `db`: 20 log10 of magnitude, which is 10 log10 of power."""
    log10_per_unit = {"10": 1.0, "e": math.log10(math.e), "2": math.log10(2), "db": definition.power / 20}[declared]
    return (mel.astype(np.float64) * (log10_per_unit / math.log10(definition.log_base))).astype(np.float32)


def _loudest_rms(decades: np.ndarray, definition: MelDefinition) -> float:
    """The waveform's level that the loudest frames imply, by Parseval's theorem."""
    bank, edges = filter_bank(definition), band_edges(definition)
    magnitude = 10.0 ** decades.clip(max=15) / np.maximum(bank.sum(1), bank.max(1).mean() / 100) ** (
        1 / definition.power
    )
    bins_per_band = (edges[2:] - edges[:-2]) / 2 * definition.n_fft / definition.sampling_rate
    power = magnitude**2 @ bins_per_band * 2 / definition.n_fft / np.square(window(definition)).sum()
    return float(np.percentile(power, 99)) ** 0.5


def _peak_heights(decades: np.ndarray, audible: np.ndarray) -> np.ndarray:
    """How far each local maximum along axis 0 stands above its higher neighbour."""
    heights = decades[1:-1] - np.maximum(decades[:-2], decades[2:])
    return heights[(heights > 0) & audible[1:-1]]


def _is_too_sharp(decades: np.ndarray, definition: MelDefinition) -> bool:
    """A Hann window smears even a click over frames and a pure tone over bins, which limits how sharp peaks get."""
    centred = decades - decades.mean(0)
    if (
        len(decades) < 16
        or (centred[1:] * centred[:-1]).sum() < 0.2 * np.square(centred).sum()
        and decades.mean(0).std() < 0.2
    ):
        return False  # random numbers, as people try a vocoder with
    audible, ratios = decades > decades.max() - 8, []
    if (shift := definition.hop_length / definition.win_length) < 0.4:
        ratios.append(_peak_heights(decades, audible) / (-2 * math.log10(math.cos(math.pi * shift))) * 1.6)
    narrow = np.diff(band_edges(definition))[1:] * definition.win_length / definition.sampling_rate < 1.05
    ratios.append(_peak_heights(decades.T[narrow], audible.T[narrow]) / math.log10(2))
    return any(len(ratio) >= 30 and np.percentile(ratio, 95) > SHARPEST_PEAKS for ratio in ratios)


def check_plausible(mel: np.ndarray, definition: MelDefinition) -> None:
    """Raise a ValueError that names the likely cause if no recording could have this log-mel."""
    low, high, start = float(mel.min()), float(mel.max()), max(0, int(mel.max(1).argmax()) - SAMPLE_FRAMES // 2)
    decades = mel[start : start + SAMPLE_FRAMES].astype(np.float64) * definition.to_log10
    floor = math.log10(min(definition.mel_floor, 1e-10)) / definition.power - FLOOR_SLACK
    too_low, too_loud = low * definition.to_log10 < floor, _loudest_rms(decades, definition) > MAX_RMS
    is_log10 = definition.log_base == 10
    if low >= 0 and (too_loud or np.median(mel) < 0.02 * high):
        cause = "a linear mel, or one scaled to [0, 1]: the model takes the raw logarithm"
    elif (too_low or too_loud) and (low < -30 or high - low > 30):
        cause = "a decibel mel: declare it with --log-base db"
    elif too_loud and low >= -4.5 and high <= 4.5 and np.abs(mel).max() > 3.8 and (low < -3.8 or mel.std() > 1.5):
        cause = "a mel scaled to [-4, 4], or already normalised: the model takes the raw log-mel"
    elif too_loud and low > -14 and abs(np.median(mel)) < 2 and mel.std() < 2:
        cause = "a mel that is already normalised, or scaled to [-4, 4]: the model takes the raw log-mel and normalises it itself"
    elif is_log10 and (too_low or _is_too_sharp(decades, definition)):
        cause = "a natural-log mel, but the model takes log10: declare it with --log-base e"
    elif too_low or too_loud:
        cause = "a mel of another log base, or of audio that was not scaled to [-1, 1]"
    else:
        return
    raise ValueError(f"its values, from {low:.3g} to {high:.3g}, look like {cause} (--no-mel-check renders it anyway)")
