"""F0 labels from the bundled pitch head, for clips that bring none."""

import functools
import hashlib
from pathlib import Path

import numpy as np

from modeling_pwgan import PWGanModel
from processing.audio import resample
from processing.mel import MelDefinition, log_mel

from .. import DEFAULT_MODEL


@functools.cache
def _teacher() -> PWGanModel:
    return PWGanModel.from_pretrained(DEFAULT_MODEL)


@functools.cache
def teacher_digest() -> bytes:
    """For cache keys, since a release may bring another pitch head."""
    return hashlib.sha256(Path(DEFAULT_MODEL, "model.safetensors").read_bytes()).digest()


def estimate_f0(wave: np.ndarray, definition: MelDefinition) -> np.ndarray:
    """Hz for each hop of a waveform, whatever the mel definition."""
    own, frames = MelDefinition.of(_teacher().config), len(wave) // definition.hop_length
    f0 = _teacher().estimate_f0(log_mel(resample(wave, definition.sampling_rate, own.sampling_rate), own)).numpy()
    return np.exp(np.interp(definition.frame_times(frames), own.frame_times(len(f0)), np.log(f0))).astype(np.float32)
