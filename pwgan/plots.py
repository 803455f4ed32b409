"""Pictures of spectrograms and waveforms."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from processing.mel import MelDefinition, band_edges


def draw_mel(axes: Axes, mel: np.ndarray, definition: MelDefinition, top: float | None = None) -> None:
    """The loudest 90 dB, with each frame drawn at its centre."""
    times, half = definition.frame_times(len(mel)), definition.hop_length / definition.sampling_rate / 2
    top = float(mel.max()) if top is None else top
    span = 4.5 / definition.to_log10
    extent = times[0] - half, times[-1] + half, -0.5, mel.shape[1] - 0.5
    axes.imshow(mel.T, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=top - span, vmax=top)
    bands = np.linspace(0, mel.shape[1] - 1, 5).astype(int)
    axes.set_yticks(bands, [f"{hz:.0f}" for hz in band_edges(definition)[bands + 1]])
    axes.set_ylabel("Hz")


def stacked_axes(rows: int, height: float = 2.2) -> tuple[Figure, list[Axes]]:
    figure = Figure((10, height * rows + 0.4), layout="constrained")
    axes = list(figure.subplots(rows, sharex=True, squeeze=False)[:, 0])
    axes[-1].set_xlabel("seconds")
    return figure, axes


def mel_figure(mels: Mapping[str, np.ndarray], definition: MelDefinition) -> Figure:
    """Titled spectrograms on the first one's colour scale."""
    (figure, axes), top = stacked_axes(len(mels)), float(next(iter(mels.values())).max())
    for row, (title, mel) in zip(axes, mels.items(), strict=True):
        draw_mel(row, mel, definition, top)
        row.set_title(title, loc="left", parse_math=False)
    return figure


def alignment_figure(mel: np.ndarray, wave: np.ndarray, definition: MelDefinition) -> Figure:
    figure, (above, below) = stacked_axes(2)
    draw_mel(above, mel, definition)
    below.plot(np.arange(len(wave)) / definition.sampling_rate, wave, linewidth=0.4)
    above.set_title("log-mel and waveform, as stored", loc="left")
    return figure


def picture_bytes(figure: Figure, kind: str = "png") -> bytes:
    figure.savefig(buffer := io.BytesIO(), format=kind, dpi=100)
    return buffer.getvalue()
