"""`pwgan export`: ONNX graphs that are checked against torch before they replace anything."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from modeling_pwgan import HiFiGanModel, MelGanModel, VocoderModel
from processing.files import locked, read_text, staged, write_text
from processing.mel import MelDefinition, log_mel
from processing.voice import held_note

from .. import cards, model_folder
from ..messages import notice
from . import QUANTISED, STREAMING, WHOLE, graphs, openutau
from .layout import stay_in_images
from .quantize import read_calibration, write_quantised
from .runtime import CPU, FORMAT_VERSION, OnnxVocoder, open_session
from .tracing import trace

MARKER = ".exported"  # it names the OpenUtau package that the export wrote
MAX_ERROR, MAX_HARMONIC_DB, CHECK_HZ = 1e-4, -60.0, 220.0
HARMONIC_TILE_FRAMES = 1024
PEAK_SIGNALS = 10  # as StyleMelGAN's in torch, for its graph
WHOLE_SAMPLES, WIDE_CHANNELS = 1 << 18, 256


def _traced(model: VocoderModel, **options: bool) -> onnx.ModelProto:
    traced = trace(model, **options)
    graphs.share_constants(traced.graph)
    stay_in_images(traced.graph)
    graphs.shorten_names(traced.graph)
    return traced


def _check(model: VocoderModel, name: str, ours: np.ndarray, theirs: np.ndarray) -> str:
    """How far ONNX is from torch, in words. The harmonic source's passes magnify rounding, so it is judged in dB."""
    if ours.shape != theirs.shape:
        raise ValueError(f"{name} gave {ours.shape} samples where torch gave {theirs.shape}; nothing was written")
    if not np.isfinite(theirs).all():
        raise ValueError("the model renders NaN or infinity, as after a run that diverged; nothing was written")
    if model.uses_f0:
        error, limit, unit = (
            20 * np.log10(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) + 1e-12),
            MAX_HARMONIC_DB,
            " dB",
        )
    else:
        error, limit, unit = np.abs(ours - theirs).max() / max(1, np.abs(theirs).max()), MAX_ERROR, ""
    if not error <= limit:
        raise ValueError(
            f"{name} is {error:.3g}{unit} from torch, past the limit of {limit:g}{unit}; nothing was written"
        )
    return f"{error:.3g}{unit} from torch"


def _whole_frames(model: VocoderModel) -> int:
    """Up to here the whole-clip graph is the faster; with 0, up to about a tile. Toom-Cook favours the other."""
    channels = model.config.channels if isinstance(model, HiFiGanModel | MelGanModel) else 0
    if channels >= 2 * WIDE_CHANNELS:
        return 4 * model.lag // model.config.hop_length
    if getattr(model, "stack", None) or (channels >= WIDE_CHANNELS and isinstance(model, MelGanModel)):
        return 0
    return WHOLE_SAMPLES // model.config.hop_length // (2 if channels >= WIDE_CHANNELS else 1)


def _overlap_frames(model: VocoderModel) -> int | None:
    """Frames on each side that make a part of a clip exact. The harmonic source's phase depends on all the past."""
    if model.uses_f0 or not model.can_stream:
        return None
    stream = model.trial_stream()
    return max(1, -(-max(stream.looked_back, stream.lag) // stream.hop))


def write_graphs(model: VocoderModel, folder: Path) -> dict[str, str]:
    """Returns a line about each file."""
    config, definition, digest = model.config, MelDefinition.of(model.config), hashlib.sha256()
    for weight in model.state_dict().values():
        digest.update(weight.numpy().tobytes())
    digest.update(repr((definition, config.mean, config.scale)).encode())
    about: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "id": digest.hexdigest()[:16],
        "mel": definition.to_dict(),
        "statistics": config.mean and [config.mean, config.scale],
        "uses_f0": model.uses_f0,
        "uses_noise": model.uses_noise,
        "latency": model.lag if model.can_stream else None,
        "tile_frames": HARMONIC_TILE_FRAMES if model.uses_f0 else model.tile_frames,
        "overlap_frames": _overlap_frames(model),
        "whole_frames": _whole_frames(model),
        "peak_bytes_per_frame": 0 if model.can_stream else 4 * PEAK_SIGNALS * config.channels * config.hop_length,
        "streaming_file": STREAMING if model.can_stream else None,
    }
    mel = log_mel(
        held_note(CHECK_HZ, definition.sampling_rate, 60 * definition.hop_length / definition.sampling_rate), definition
    )
    f0, lines = np.full(len(mel), CHECK_HZ, np.float32), {}
    for name in (WHOLE, STREAMING) if model.can_stream else (WHOLE,):
        traced = _traced(model, streaming=name == STREAMING)
        graphs.add_optional_inputs(traced.graph, config.hop_length, 1 if name == STREAMING else "batch")
        graphs.describe(traced, about | {"streaming": name == STREAMING})
        (folder / name).write_bytes(traced.SerializeToString())
        exported = OnnxVocoder(folder / name, "cpu")
        exported.tile_frames = 7 if name == STREAMING else len(mel)
        for frames in (1, len(mel)):
            expected = model(mel[:frames], f0=f0[:frames], seed=0).numpy()
            lines[name] = _check(model, name, exported(mel[:frames], f0[:frames], seed=0), expected)
    return lines


def write_openutau(model: VocoderModel, path: Path, card: str) -> None:
    traced, definition = _traced(model, f0_has_gaps=False), MelDefinition.of(model.config)
    graphs.use_openutau_inputs(traced.graph, definition.hop_length, definition.num_mel_bins)
    (graph := path.with_suffix(".onnx")).write_bytes(traced.SerializeToString())
    # Its noise cannot be fixed, so it is compared by spectrum, against how far two of torch's own draws lie apart.
    mel = log_mel(held_note(CHECK_HZ, definition.sampling_rate, 1.0), definition)
    f0 = np.full(len(mel), CHECK_HZ, np.float32)
    waves = [model(mel, f0=f0, seed=seed).numpy() for seed in (0, 1)]
    waves.append(open_session(graph, [CPU]).run(None, {"mel": mel[None], "f0": f0[None]})[0][0])
    first, second, exported = (log_mel(wave, definition) for wave in waves)
    if not (error := definition.distance_db(first, exported)) <= 1.5 * definition.distance_db(first, second) + 0.2:
        raise ValueError(f"the OpenUtau graph is {error:.2f} dB from torch; nothing was written")
    openutau.write_package(path, graph.read_bytes(), definition, card)
    graph.unlink()


def _card(model: VocoderModel, lines: dict[str, str], source: str | None, for_openutau: bool = False) -> str:
    feed = '"mel": mel, "f0": np.full((1, 100), 220, np.float32)' if for_openutau else '"input_features": mel'
    usage = f"""import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
mel = np.full((1, 100, {model.config.num_mel_bins}), -4, np.float32)  # [batch, frames, mels]
(waveform,) = session.run(None, {{{feed}}})"""
    usage += "" if for_openutau else "  # `f0` and `noise` are optional"
    sections = {"Files": cards.table(lines, ("file", "as checked on export"))} if lines else {}
    sections |= model_folder.credits_of(source) if source else {}
    summary = "Exported with `pwgan export`. The weights keep the licence of the model that they came from."
    return cards.card(model.config, summary, cards.python_block(usage), sections, "onnx")


def _foreign_graphs(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if not graphs.export_id(folder / name)]


def quantize_export(source: Path, output: Path, calibration: Path) -> None:
    """Add int8 graphs for an export that exists, in its folder or another."""
    model_folder.check_nothing_lost(output, _foreign_graphs(output, QUANTISED.values()))
    mels = read_calibration(calibration, OnnxVocoder(source / WHOLE, "cpu").definition)
    with locked(output), staged(output, QUANTISED.values()) as stage:
        lines = write_quantised(
            {source / name: stage / QUANTISED[name] for name in QUANTISED if (source / name).exists()}, mels
        )
    notice("\n  ".join([f"Wrote to {output}:", *(f"{name}: {line}" for name, line in lines.items())]))


def export(
    model: VocoderModel,
    output: Path,
    calibration: Path | None = None,
    for_openutau: bool = False,
    source: str | None = None,
) -> None:
    """`source` is the model's name, for the package's name and the card's credits."""
    definition = MelDefinition.of(model.config)
    if for_openutau:
        openutau.vocoder_settings("", definition)
    if (output / "model.safetensors").exists():
        raise ValueError(f"{output}: this is a model's own folder; export into another, such as {output / 'onnx'}")
    package = f"{openutau.package_name(model_folder.public_name(source or 'vocoder'))}.oudep"
    graph_names, packages = [*QUANTISED, *QUANTISED.values()], [package] if for_openutau else []
    if (output / MARKER).exists():
        marked, others = read_text(output / MARKER).split(), _foreign_graphs(output, graph_names)
    else:
        marked, others = [], [*model_folder.MODEL_FILES, *graph_names, *packages]
    model_folder.check_nothing_lost(output, others)
    mels = calibration and read_calibration(calibration, definition)
    older = [STREAMING, *QUANTISED.values(), *(path.name for path in output.glob("*.oudep") if path.name in marked)]
    with locked(output), staged(output, older) as stage:  # no older model stays
        write_text(stage / MARKER, "\n".join(["`pwgan export` may replace its files in this folder.", *packages, ""]))
        lines = write_graphs(model.eval().float().cpu().requires_grad_(False), stage)
        if mels:
            lines |= write_quantised({stage / name: stage / QUANTISED[name] for name in lines}, mels)
        if for_openutau:
            write_openutau(model, stage / package, _card(model, {}, source, for_openutau=True))
            lines[package] = "matches torch by spectrum"
        lines = {name: f"{(stage / name).stat().st_size / 1e6:.2f} MB, {line}" for name, line in lines.items()}
        write_text(stage / "README.md", _card(model, lines, source))
        cards.keep_edited_card(output)
    notice("\n  ".join([f"Wrote to {output}:", *(f"{name}: {line}" for name, line in lines.items())]))
