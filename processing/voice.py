"""A plain additive voice, for the demo and for checks that need a known pitch."""

import numpy as np

VOWELS = {
    "a": (800, 1150, 2900, 3900),
    "e": (450, 1900, 2700, 3600),
    "o": (450, 800, 2830, 3800),
    "u": (350, 650, 2700, 3700),
}
BANDWIDTHS, GAINS = (110, 130, 180, 220), (1.0, 0.5, 0.14, 0.06)
PHRASE = ((0, "a", 0.4), (2, "e", 0.4), (4, "a", 0.4), (7, "o", 0.7), (9, "a", 0.35), (7, "e", 0.35), (12, "a", 1.3))


def sing(f0: np.ndarray, rate: int, formants: np.ndarray | tuple[int, ...] = VOWELS["a"]) -> np.ndarray:
    """Hz for each sample -> harmonics under four formants, with a little breath, at an RMS of 0.1."""
    phase, wave = 2 * np.pi * np.cumsum(f0) / rate, np.zeros(len(f0))
    for number in range(1, int(0.45 * min(rate, 24000) / f0.max()) + 1):
        hz = number * f0
        resonance = (GAINS / np.hypot(1, (hz[:, None] - formants) / BANDWIDTHS)).sum(1)
        wave += (resonance + 150 / hz) / np.sqrt(number) * np.sin(number * phase)
    return (0.1 * wave / wave.std() + np.random.default_rng(0).normal(0, 3e-4, len(f0))).astype(np.float32)


def held_note(hz: float, rate: int, seconds: float = 4.0, vibrato_cents: float = 0.0) -> np.ndarray:
    t = np.arange(round(seconds * rate)) / rate
    return sing(hz * 2 ** (vibrato_cents / 1200 * np.sin(2 * np.pi * 5.5 * t)), rate)


def phrase(rate: int) -> np.ndarray:
    """Seven notes up from A3, with glides, vibrato and a fading end."""
    starts = np.cumsum([0, *(seconds for _, _, seconds in PHRASE)])
    t, knots = np.arange(round(starts[-1] * rate)) / rate, np.stack([starts[:-1] + 0.04, starts[1:] - 0.04], 1).ravel()
    targets = np.repeat([(semitones, *VOWELS[vowel]) for semitones, vowel, _ in PHRASE], 2, 0)
    semitones, *formants = (np.interp(t, knots, column) for column in targets.T)
    f0 = 220 * 2 ** ((semitones + 0.4 * t / t[-1] * np.sin(2 * np.pi * 5.5 * t)) / 12)
    level = np.interp(t, [0, 0.08, t[-1] - 0.5, t[-1]], [0, 1, 1, 0]) ** 2
    return (sing(f0, rate, np.stack(formants, 1)) * level).astype(np.float32)
