"""Recordings as users really save them give all their sound, or an error with the cause."""

import io

import numpy as np
import pytest
import soundfile
from helpers import PHRASE

from processing.audio import read_audio


def encoded(kind, wave=PHRASE, **options):
    soundfile.write(buffer := io.BytesIO(), wave, 24000, format=kind, **options)
    return buffer.getvalue()


def read(data):
    return read_audio(io.BytesIO(data), 24000)


def with_size(wav, size):
    return wav[:4] + (size + 36).to_bytes(4, "little") + wav[8:40] + size.to_bytes(4, "little") + wav[44:]


@pytest.mark.parametrize("kind", ["MP3", "OGG", "FLAC"])
def test_joined_files_are_not_cut_short_in_silence(kind):
    with pytest.raises(ValueError, match="only its first 3.9 s"):
        read(encoded(kind) + encoded(kind, PHRASE[::-1]))


def test_an_mp3_without_its_length_and_a_wav_with_a_stale_one_are_refused():
    loud_start = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 9000), PHRASE, PHRASE])
    mp3 = encoded("MP3", loud_start, bitrate_mode="VARIABLE", compression_level=0.5)
    for data in (mp3[mp3.index(b"\xff\xf3", 4) :], with_size(encoded("WAV"), 20000)):
        with pytest.raises(ValueError, match="header is wrong or missing"):
            read(data)


def test_a_flac_from_a_pipe_is_refused_for_its_header():
    flac = encoded("FLAC")
    with pytest.raises(ValueError, match="gives no length"):
        read(flac[:22] + bytes(4) + flac[26:])


@pytest.mark.parametrize(
    ("kind", "tail"),
    [
        ("MP3", b"TAG" + b"x" * 125),
        ("MP3", b"APETAGEX" + b"cover" * 9000),
        ("MP3", bytes(9000)),
        ("FLAC", b"TAG" + b"x" * 125),
        ("WAV", b"iXML" + (9000).to_bytes(4, "little") + b"x" * 9000),
        ("WAV", b"ID3\3\0" + b"cover" * 9000),
        ("AIFF", b"APPL" + (9000).to_bytes(4) + b"x" * 9000),
    ],
    ids=lambda value: str(value[:4]),
)
def test_tags_after_the_audio_change_nothing(kind, tail):
    np.testing.assert_array_equal(read(encoded(kind) + tail), read(encoded(kind)))


def test_channels_may_differ_but_not_cancel():
    one_side = read(encoded("WAV", np.stack([PHRASE, 0 * PHRASE], 1)))
    np.testing.assert_allclose(one_side, PHRASE / 2, atol=1e-4)
    with pytest.raises(ValueError, match="inverted"):
        read(encoded("WAV", np.stack([PHRASE, -0.9 * PHRASE], 1)))
