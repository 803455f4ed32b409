"""Audio files in and out."""

import contextlib
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
import soxr

from .files import atomic_file

AUDIO_SUFFIXES = frozenset({".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".caf", ".w64"})
MAX_SECONDS = 2 * 3600
MIN_RATE, MAX_RATE = 4000, 384_000
BLOCK_VALUES = 1 << 20


def check_rate(rate: int) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise ValueError(f"a sample rate of {rate} Hz is outside the limits of {MIN_RATE} to {MAX_RATE} Hz")


def check_duration(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise ValueError(
            f"{seconds / 3600:.1f} hours is past the limit of {MAX_SECONDS // 3600} hours for a clip: split it"
        )


def find_files(folder: Path, suffixes: frozenset[str] = AUDIO_SUFFIXES) -> tuple[list[Path], list[Path]]:
    """The files under a folder that have these suffixes, and the others. Hidden folders are not entered."""
    wanted, others, seen = list[Path](), list[Path](), set()
    for parent, folders, names in folder.walk(follow_symlinks=True):
        seen.add(parent.resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and (parent / name).resolve() not in seen)
        for path in (parent / name for name in sorted(names)):
            (wanted if path.suffix.lower() in suffixes and not path.name.startswith("._") else others).append(path)
    return wanted, others


def resample(wave: np.ndarray, rate: float, new_rate: float) -> np.ndarray:
    return wave if rate == new_rate else soxr.resample(wave, rate, new_rate)


def checked_wave(wave: np.ndarray) -> np.ndarray:
    if len(wave) == 0:
        raise ValueError("it holds no samples")
    if not np.isfinite([wave.min(), wave.max()]).all():
        raise ValueError("its samples hold NaN or infinity")
    return wave


@contextlib.contextmanager
def open_audio(source: Path | BinaryIO) -> Iterator[soundfile.SoundFile]:
    """A recording whose header is within the limits."""
    try:
        with source.open("rb") if isinstance(source, Path) else source as stream, soundfile.SoundFile(stream) as file:
            check_rate(file.samplerate)
            check_duration(file.frames / file.samplerate)
            yield file
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it cannot be decoded as audio ({error.error_string.rstrip('.')})") from error


def read_audio(source: Path | BinaryIO, rate: int) -> np.ndarray:
    """Mono float32 at `rate`. Blocks are mixed and resampled as they are read, so only the result is held."""
    blocks, decoded = [], 0
    with open_audio(source) as file:
        resampler = soxr.ResampleStream(file.samplerate, rate, 1) if file.samplerate != rate else None
        while True:
            block = file.read(BLOCK_VALUES // file.channels, "float32", always_2d=True)
            mono = block[:, 0] if file.channels == 1 else block @ np.full(file.channels, 1 / file.channels, np.float32)
            decoded += len(mono)
            blocks.append(resampler.resample_chunk(mono, last=len(mono) == 0) if resampler else mono)
            if len(mono) == 0:
                break
    missing = math.ceil(decoded * (rate / file.samplerate)) - sum(map(len, blocks))  # the length that librosa gives
    return checked_wave(np.concatenate([*blocks, np.zeros(max(0, missing), np.float32)]))


def wav_bytes(wave: np.ndarray, rate: int, subtype: str = "PCM_16") -> memoryview:
    soundfile.write(buffer := io.BytesIO(), wave, rate, subtype, format="WAV")
    return buffer.getbuffer()


def write_audio(path: Path, wave: np.ndarray, rate: int, subtype: str = "PCM_16") -> float:
    """Write a WAV. An integer one that would clip is turned down; returns by how many decibels."""
    peak = 1.0 if subtype == "FLOAT" else max(1.0, float(checked_wave(wave).max()), -float(wave.min()))
    with atomic_file(path, durable=False) as partial:
        partial.write_bytes(wav_bytes(wave / peak if peak > 1 else wave, rate, subtype))
    return 20 * float(np.log10(peak))
