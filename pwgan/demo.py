"""`pwgan demo`: a synthetic phrase through the vocoder."""

from pathlib import Path

from processing.audio import check_replaceable, write_audio
from processing.files import atomic_file
from processing.mel import log_mel
from processing.voice import phrase

from .engines import Engine
from .inputs import Features
from .messages import notice
from .model_folder import check_nothing_lost
from .plots import mel_figure, picture_bytes


def demo(engine: Engine, output: Path, seed: int) -> None:
    check_replaceable(output / "demo.wav")
    if (picture := output / "demo.png").is_file() and b"Matplotlib" not in picture.read_bytes():  # its software tag
        check_nothing_lost(output, [picture.name])
    definition = engine.definition
    mel = log_mel(source := phrase(definition.sampling_rate), definition)
    wave = engine.render(Features(mel, wave=source), seed)
    output.mkdir(parents=True, exist_ok=True)
    write_audio(output / "demo.wav", wave, definition.sampling_rate)
    mels = {"the mel that went in": mel, "the mel of what came out": log_mel(wave, definition)}
    with atomic_file(picture) as partial:
        partial.write_bytes(picture_bytes(mel_figure(mels, definition)))
    notice(
        f"Wrote {output / 'demo.wav'} and {picture}; the two mels are "
        f"{definition.distance_db(*mels.values()):.2f} dB apart."
    )
