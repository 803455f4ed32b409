"""One self-contained page: the table, players, spectrograms, pitch curves and a blind A/B test."""

import base64
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from processing.audio import wav_bytes
from processing.mel import MelDefinition, log_mel

from ..plots import draw_mel, picture_bytes, stacked_axes
from . import notes
from .metrics import RATE, TITLES, Analysis
from .tracker import HOP
from .tracker import RATE as TRACKER_RATE

SHOWN_CLIPS, SHOWN_SECONDS = 12, 15
PICTURE_MEL = MelDefinition(n_fft=1024, num_mel_bins=200)  # finer than the models' input, to show broken harmonics


def _data_url(kind: str, contents: bytes | memoryview) -> str:
    return f"data:{kind};base64,{base64.b64encode(contents).decode()}"


def clip_entry(name: str, real: Analysis, fakes: dict[str, Analysis]) -> dict[str, Any]:
    """Rows of the picture are numbered, since the plotting font cannot draw every name."""
    versions = [("recording", real), *fakes.items()]
    waves = [analysis.wave[: SHOWN_SECONDS * RATE] for _, analysis in versions]
    figure, (*rows, pitch) = stacked_axes(len(versions) + 1)
    top = float(log_mel(waves[0], PICTURE_MEL).max())
    for number, (axes, wave, (label, analysis)) in enumerate(zip(rows, waves, versions, strict=True), 1):
        title = f"{number}. {label.encode('ascii', 'replace').decode().replace('$', '?')}"
        draw_mel(axes, log_mel(wave, PICTURE_MEL), PICTURE_MEL, top)
        axes.set_title(title, loc="left")
        f0 = analysis.track.f0[: SHOWN_SECONDS * TRACKER_RATE // HOP]
        style = {"color": "0.75", "linewidth": 4} if number == 1 else {"linewidth": 1}
        pitch.plot(np.arange(len(f0)) * HOP / TRACKER_RATE, np.where(f0 > 0, f0, np.nan), label=title, **style)  # type: ignore[arg-type]
    if len(voiced := real.track.f0[real.track.f0 > 0]):
        low, high = np.percentile(voiced, [2, 98])
        pitch.set_ylim(low * 0.7, high * 1.4)
    pitch.set_ylabel("F0 (Hz)")
    pitch.legend(loc="upper right", ncols=4, fontsize="small")
    gain = 1 / max(1.0, *(float(np.abs(wave).max()) for wave in waves))  # one for all, so that level gives nothing away
    players = [
        {"label": label, "audio": _data_url("audio/wav", wav_bytes(wave * gain, RATE))}
        for (label, _), wave in zip(versions, waves, strict=True)
    ]
    return {"name": name, "players": players, "picture": _data_url("image/jpeg", picture_bytes(figure, "jpeg"))}


def render_report(scores: dict[str, Any], clips: list[dict[str, Any]]) -> str:
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
    return template.render(scores=scores, clips=clips, titles=TITLES, limits=notes)
