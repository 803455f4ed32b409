"""Audio files in and out."""

import contextlib
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
import soundfile
import soxr

from .files import atomic_file

AUDIO_SUFFIXES = frozenset(
    {".wav", ".wave", ".bwf", ".rf64", ".w64", ".flac", ".ogg", ".oga", ".opus", ".mp3"}
    | {".aif", ".aiff", ".aifc", ".caf", ".au"}
)
UNDECODED_SUFFIXES = frozenset({".m4a", ".aac", ".wma", ".ape", ".wv", ".amr"})  # recordings all the same
MAX_SECONDS = 2 * 3600
MIN_RATE, MAX_RATE = 4000, 384_000
BLOCK_VALUES = 1 << 20
UNKNOWN_LENGTH = 2**63 - 1  # libsndfile's
MAX_UNREAD_BYTES = 4096  # above any padding frame or short tag
MIN_MONO_SHARE = 0.01  # of the channels' power
SILENT_PEAK = 10 ** (-70 / 20)  # above dither, and above what the bundled model makes of silence
SOFTWARE = "pwgan"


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
            if file.frames == UNKNOWN_LENGTH:
                raise ValueError("its header gives no length, as when an encoder writes to a pipe: encode it again")
            check_duration(file.frames / file.samplerate)
            yield file
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it cannot be decoded as audio ({error.error_string.rstrip('.')})") from error


def _check_nothing_left(file: soundfile.SoundFile) -> None:
    """libsndfile stops where the header, or its guess from an MP3's first frame, says that the audio ends."""
    rest = file.name.read(16 * MAX_UNREAD_BYTES).partition(b"APETAGEX")[0]  # `name` is the stream that it was given
    is_chunk = file.format not in ("MP3", "OGG", "FLAC") and re.match(rb"\0?\w[ -~]{2}", rest)
    if not is_chunk and len(rest.strip(b"\0")) > MAX_UNREAD_BYTES:
        raise ValueError(
            f"only its first {file.frames / file.samplerate:.1f} s can be read: its header is wrong or missing, "
            "or it is several files joined; convert it to a new WAV"
        )


def read_audio(source: Path | BinaryIO, rate: int) -> np.ndarray:
    """Mono float32 at `rate`. Blocks are mixed and resampled as they are read, so only the result is held."""
    blocks, decoded, cancelled = [], 0, 0.0
    with open_audio(source) as file:
        resampler = soxr.ResampleStream(file.samplerate, rate, 1) if file.samplerate != rate else None
        while True:
            block = file.read(BLOCK_VALUES // file.channels, "float32", always_2d=True)
            mono = block[:, 0] if file.channels == 1 else block @ np.full(file.channels, 1 / file.channels, np.float32)
            decoded += len(mono)
            if file.channels > 1:
                cancelled += float(np.vdot(block, block)) / file.channels * MIN_MONO_SHARE - float(mono @ mono)
            blocks.append(resampler.resample_chunk(mono, last=len(mono) == 0) if resampler else mono)
            if len(mono) == 0:
                break
        _check_nothing_left(file)
    if cancelled > 0:
        raise ValueError("its channels cancel when mixed to mono: is one of them inverted?")
    missing = math.ceil(decoded * (rate / file.samplerate)) - sum(map(len, blocks))  # the length that librosa gives
    return checked_wave(np.concatenate([*blocks, np.zeros(max(0, missing), np.float32)]))


def wav_bytes(wave: np.ndarray, rate: int, subtype: str = "PCM_16") -> memoryview:
    with soundfile.SoundFile(buffer := io.BytesIO(), "w", rate, 1, subtype, format="WAV") as file:
        file.write(wave)
        file.software = SOFTWARE  # set last, it follows the samples and leaves the usual header
    return buffer.getbuffer()


def is_own_output(path: Path) -> bool:
    with contextlib.suppress(ValueError, OSError), open_audio(path) as file:
        return file.software.startswith(SOFTWARE)
    return False


def without_renders(paths: list[Path]) -> tuple[list[Path], list[str]]:
    """A folder's files without our own outputs, unless it holds nothing else; and a line for each one left out."""
    renders = dict.fromkeys(path for path in paths if path.suffix == ".wav" and is_own_output(path))
    if len(renders) == len(paths):
        return paths, []
    return [path for path in paths if path not in renders], [f"{path}: pwgan rendered it" for path in renders]


def check_replaceable(path: Path) -> None:
    if path.is_file() and path.stat().st_size and not is_own_output(path):
        raise ValueError(f"{path} is not marked as pwgan's output, and would be lost: move it or change -o")


def write_audio(path: Path, wave: np.ndarray, rate: int, subtype: Literal["PCM_16", "FLOAT"] = "PCM_16") -> float:
    """Write a WAV. A 16-bit one that would clip is turned down; returns by how many decibels."""
    peak = 1.0 if subtype == "FLOAT" else max(1.0, float(checked_wave(wave).max()), -float(wave.min()))
    if subtype == "PCM_16":  # libsndfile rounds down, which makes silence flicker between 0 and -1
        wave = wave * np.float32(32768 / peak)
        wave = wave.round(out=wave).clip(max=32767, out=wave).astype(np.int16)
    with atomic_file(path, durable=False) as partial:
        partial.write_bytes(wav_bytes(wave, rate, subtype))
    return 20 * float(np.log10(peak))
