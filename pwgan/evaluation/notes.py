"""Held notes across the singing range: does a model keep their level and their pitch?"""

import numpy as np

from processing.mel import log_mel
from processing.voice import held_note

from ..engines import Engine
from ..inputs import Features
from .tracker import track_pitch

PITCHES = (70, 82, 98, 131, 196, 294, 440, 659, 988, 1400)
VIBRATO_CENTS, SECONDS, LEVEL_WINDOW = 50, 4.0, 0.2
MAX_LEVEL_DB, MAX_CENTS = 1.0, 25.0
UNVOICED_CENTS = 1200.0  # what a frame without a pitch counts as


def _levels(wave: np.ndarray, rate: int) -> np.ndarray:
    size = round(LEVEL_WINDOW * rate)
    return 10 * np.log10(np.square(wave[: len(wave) // size * size]).reshape(-1, size).mean(1) + 1e-20)


def check_note(engine: Engine, hz: float, vibrato_cents: float, seed: int = 0) -> dict[str, float | bool]:
    """The worst level error in any 200 ms and the worst pitch error in any 10 ms, leaving out 200 ms at each end."""
    rate = engine.definition.sampling_rate
    note = held_note(hz, rate, SECONDS, vibrato_cents)
    sung = engine.render(Features(log_mel(note, engine.definition), wave=note), seed)
    sung = np.pad(sung, (0, len(note)))[: len(note)]
    level = float(np.abs(_levels(sung, rate) - _levels(note, rate))[1:-1].max())
    wanted, heard = (track_pitch(wave, rate).f0[20:-20] for wave in (note, sung))
    cents = float(np.abs(1200 * np.log2(np.maximum(heard, 1e-9) / wanted)).clip(max=UNVOICED_CENTS).max())
    return {
        "hz": hz,
        "vibrato_cents": vibrato_cents,
        "level_db": level,
        "cents": cents,
        "holds": level <= MAX_LEVEL_DB and cents <= MAX_CENTS,
    }


def check_notes(engine: Engine, seed: int = 0) -> list[dict[str, float | bool]]:
    return [check_note(engine, hz, vibrato, seed) for hz in PITCHES for vibrato in (0, VIBRATO_CENTS)]
