"""F0 from the bundled pitch head: labels for clips that bring none, and a check on the unit of those that do."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from processing.audio import resample
from processing.mel import MelDefinition, log_mel

from . import DEFAULT_MODEL
from .model_folder import load_model

PLAIN_HZ = 100, 1500  # a track's median; MIDI numbers lie below these, and cents above
MIDI_ZERO_HZ = 440 / 2 ** (69 / 12)
CENTS_ZERO_HZ = MIDI_ZERO_HZ, 10.0, 16.35, 27.5, 32.7  # MIDI's, CREPE's, C0, A0 and C1


@functools.cache
def _teacher() -> Any:
    return load_model("default")


@functools.cache
def teacher_digest() -> bytes:
    """For cache keys, since a release may bring another pitch head."""
    return hashlib.sha256(Path(DEFAULT_MODEL, "model.safetensors").read_bytes()).digest()


def estimate_f0(wave: np.ndarray, definition: MelDefinition) -> np.ndarray:
    """Hz for each hop of a waveform, whatever the mel definition."""
    own, frames = MelDefinition.of(_teacher().config), len(wave) // definition.hop_length
    f0 = _teacher().estimate_f0(log_mel(resample(wave, definition.sampling_rate, own.sampling_rate), own)).numpy()
    return np.exp(np.interp(definition.frame_times(frames), own.frame_times(len(f0)), np.log(f0))).astype(np.float32)


def check_unit(f0: np.ndarray, sound: np.ndarray, definition: MelDefinition) -> None:
    """Refuse a track that fits the sound when read in another unit. `sound` is the waveform or, failing that, a mel."""
    if PLAIN_HZ[0] < np.median(f0) < PLAIN_HZ[1]:
        return
    if sound.ndim == 2 and definition != MelDefinition.of(_teacher().config):
        return
    heard = _teacher().estimate_f0(sound).numpy() if sound.ndim == 2 else estimate_f0(sound, definition)
    heard, f0 = np.log2(heard[: len(f0)]), f0[: len(heard)]
    readings = [("MIDI note numbers", f0 / 12, MIDI_ZERO_HZ), *(("cents", f0 / 1200, zero) for zero in CENTS_ZERO_HZ)]
    for unit, octaves, zero in readings:
        if 3 * np.sum(np.abs(octaves + np.log2(zero) - heard) < 1 / 12) > len(f0):  # within a semitone in a third of it
            raise ValueError(f"the F0 must be in Hz, but fits the sound as {unit}")
