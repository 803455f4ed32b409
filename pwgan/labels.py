"""F0 from the bundled pitch head: labels for clips that bring none, and a check on the unit of those that do."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from processing.audio import resample
from processing.mel import MelDefinition, band_edges, log_mel
from processing.pitch import fit_length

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


def completed_f0(f0: np.ndarray | None, wave: np.ndarray, definition: MelDefinition) -> np.ndarray:
    """A cleaned track, with estimates where it is zero or missing."""
    if f0 is None:
        return estimate_f0(wave, definition)
    return f0 if f0.all() else np.where(f0 > 0, f0, fit_length(estimate_f0(wave, definition), len(f0), "the recording"))


def _loud_frames(f0: np.ndarray, mel: np.ndarray, definition: MelDefinition) -> np.ndarray:
    """Of those that have an F0. A pause has no pitch to compare."""
    level = definition.level_db(mel)
    return np.flatnonzero((f0 > 0) & (level >= level[f0 > 0].max() - LOUD_DB))


def _refuse_cents(f0: np.ndarray, mel: np.ndarray, definition: MelDefinition) -> None:
    loud = _loud_frames(f0, mel, definition)
    loudest_hz = band_edges(definition)[1:-1][mel[loud].argmax(1)]
    if np.mean(loudest_hz < f0[loud] / 2) > 0.5:
        raise ValueError("the F0 must be in Hz, but lies far above the sound: is it in cents?")


def _refuse_midi(f0: np.ndarray, mel: np.ndarray, wave: np.ndarray | None, definition: MelDefinition) -> None:
    if wave is None and definition != _teacher_definition():
        return  # the pitch head cannot hear it
    heard = _teacher().estimate_f0(mel).numpy() if wave is None else estimate_f0(wave, definition)
    loud = _loud_frames(f0, mel, definition)
    loud = loud[loud < len(heard)]
    if 2 * np.sum(np.abs(69 + 12 * np.log2(heard[loud] / 440) - f0[loud]) < 1) > len(loud):
        raise ValueError("the F0 must be in Hz, but fits the sound as MIDI note numbers")


def check_unit(f0: np.ndarray, mel: np.ndarray, wave: np.ndarray | None, definition: MelDefinition) -> None:
    """Refuse a cleaned track in cents or MIDI numbers. `mel` is the raw log-mel that it goes with."""
    if (median := np.median(f0[f0 > 0])) >= LOWEST_CENTS:
        _refuse_cents(f0, mel, definition)
    elif MIDI_NOTES[0] <= median and f0.max() <= MIDI_NOTES[1]:
        _refuse_midi(f0, mel, wave, definition)
