"""F0 from the bundled pitch head: labels for clips that bring none, and a check on the unit of those that do."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from processing.audio import resample
from processing.mel import MelDefinition, band_edges, log_mel

from . import DEFAULT_MODEL
from .model_folder import load_for_rendering

MIDI_NOTES = 45, 96  # lower, a true F0's second harmonic would fit as a MIDI number
LOWEST_CENTS, LOUD_DB = 1500, 20


@functools.cache
def _teacher_definition() -> MelDefinition:
    return MelDefinition.of(json.loads(Path(DEFAULT_MODEL, "config.json").read_bytes()))


@functools.cache
def _teacher() -> Any:
    return load_for_rendering("default")


@functools.cache
def teacher_digest() -> bytes:
    """For cache keys, since a release may bring another pitch head."""
    return hashlib.sha256(Path(DEFAULT_MODEL, "model.safetensors").read_bytes()).digest()


def estimate_f0(wave: np.ndarray, definition: MelDefinition) -> np.ndarray:
    """Hz for each hop of a waveform, whatever the mel definition."""
    own, frames = _teacher_definition(), len(wave) // definition.hop_length
    f0 = _teacher().estimate_f0(log_mel(resample(wave, definition.sampling_rate, own.sampling_rate), own)).numpy()
    return np.exp(np.interp(definition.frame_times(frames), own.frame_times(len(f0)), np.log(f0))).astype(np.float32)


def _loud_frames(mel: np.ndarray, definition: MelDefinition) -> np.ndarray:
    """A pause has no pitch to compare."""
    level = 20 * definition.to_log10 * mel.max(1)
    return np.flatnonzero(level >= level.max() - LOUD_DB)


def _refuse_cents(f0: np.ndarray, mel: np.ndarray, definition: MelDefinition) -> None:
    loud = _loud_frames(mel[: len(f0)], definition)
    loudest_hz = band_edges(definition)[1:-1][mel[loud].argmax(1)]
    if np.mean(loudest_hz < f0[loud] / 2) > 0.5:
        raise ValueError("the F0 must be in Hz, but lies far above the sound: is it in cents?")


def _refuse_midi(f0: np.ndarray, mel: np.ndarray, wave: np.ndarray | None, definition: MelDefinition) -> None:
    if wave is None and definition != _teacher_definition():
        return  # the pitch head cannot hear it
    heard = _teacher().estimate_f0(mel).numpy() if wave is None else estimate_f0(wave, definition)
    loud = _loud_frames(mel[: len(f0)], definition)
    loud = loud[loud < len(heard)]
    if 2 * np.sum(np.abs(69 + 12 * np.log2(heard[loud] / 440) - f0[loud]) < 1) > len(loud):
        raise ValueError("the F0 must be in Hz, but fits the sound as MIDI note numbers")


def check_unit(f0: np.ndarray, mel: np.ndarray, wave: np.ndarray | None, definition: MelDefinition) -> None:
    """Refuse a track in cents or MIDI numbers. `mel` is the raw log-mel that it goes with."""
    if np.median(f0) >= LOWEST_CENTS:
        _refuse_cents(f0, mel, definition)
    elif MIDI_NOTES[0] <= np.median(f0) and f0.max() <= MIDI_NOTES[1]:
        _refuse_midi(f0, mel, wave, definition)
