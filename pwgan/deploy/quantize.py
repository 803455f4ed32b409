"""Static int8 through Optimum. Layers stay in float, most sensitive first, until the result passes a quality gate."""

import json
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from processing import dump
from processing.mel import MelDefinition, log_mel
from processing.voice import held_note

from ..inputs import list_inputs, read_features
from ..messages import describe_error, notice, report_skipped
from . import graphs
from .runtime import METADATA_KEY, OnnxVocoder

CLIPS, CLIP_SECONDS, GATE_SECONDS, PROBE_SECONDS = 16, 3.0, 1.5, 0.4
MIN_WEIGHTS, MAX_GROUPS = 2048, 28
# The harmonic source matches the mel whatever its networks do, so it is held to how much worse it matches.
MAX_DISTANCE_DB, MAX_GROWTH_DB = 0.5, 0.04
SILENCE = -6.0  # log10 magnitude, under the noise of a 16-bit file
MARGIN = 0.8  # the share of the limit that is aimed for, since users' clips are not the calibration's
NOTE_ALLOWANCE = 2.0  # a synthetic note has deep gaps between harmonics, which show any change


def read_calibration(data: Path, definition: MelDefinition) -> list[np.ndarray]:
    """A few seconds of evenly spread clips: in turn around the loudest point, and from the quiet start."""
    inputs = list_inputs([dump.find_metadata(data, "dev") or dump.find_metadata(data, "train") or data])
    mels, skipped = list[np.ndarray](), list[str]()
    frames = round(CLIP_SECONDS * definition.sampling_rate / definition.hop_length)
    for item in inputs[:: -(-len(inputs) // CLIPS)]:
        try:
            mel = read_features(item, definition).mel
        except (ValueError, OSError) as error:
            skipped.append(describe_error(error))
            continue
        if not (is_audible := mel.max(1) * definition.to_log10 > SILENCE).any():
            skipped.append(f"{item.path}: it is silent")
            continue
        loudest = max(0, min(int(mel.max(1).argmax()) - frames // 4, len(mel) - frames))
        # Room noise shows int8's error most, but digital silence shows none.
        start = int(is_audible.argmax()) if len(mels) % 2 else loudest
        mels.append(mel[start : start + frames].copy())
    report_skipped(skipped)
    if not mels:
        raise ValueError(f"{data}: no clip in it can be used for calibration")
    return mels


class Graph:
    """A float graph without its optional inputs, which Optimum cannot quantise. Layers go by their weights' values."""

    def __init__(self, source: Path, folder: Path) -> None:
        from optimum.onnxruntime import ORTQuantizer
        from transformers import PretrainedConfig

        model, self.path = onnx.load(source), folder / source.name
        self.about = json.loads({entry.key: entry.value for entry in model.metadata_props}[METADATA_KEY])
        graphs.require_inputs(model.graph)
        onnx.save(model := onnx.shape_inference.infer_shapes(model), self.path)
        large = {  # sorted, since the two graphs may lay one layer out differently
            tensor.name: graphs.digest(np.sort(onnx.numpy_helper.to_array(tensor), axis=None).tobytes())
            for tensor in model.graph.initializer
            if np.prod(tensor.dims) >= MIN_WEIGHTS
        }
        self.layers: dict[str, list[onnx.NodeProto]] = {}
        for node in model.graph.node:
            if node.op_type in ("MatMul", "Conv") and node.input[1] in large:
                self.layers.setdefault(large[node.input[1]], []).append(node)
        # A matrix used more than once, or after an Exp, is a filter bank. Eight bits cannot span linear magnitudes.
        linear = {node.output[0] for node in model.graph.node if node.op_type == "Exp"}
        self.layers = {
            weight: nodes
            for weight, nodes in self.layers.items()
            if len(nodes) == 1 and nodes[0].input[0] not in linear
        }
        self.inputs = {slot.name for slot in model.graph.input}
        self.loops = graphs.take_loop_bodies(model)  # Optimum refuses a graph that has them
        onnx.save(model, flat := self.path.with_stem(f"{self.path.stem}_flat"))
        self.calibrator, self.quantizer = (ORTQuantizer(path, PretrainedConfig()) for path in (self.path, flat))

    def calibrate(self, mels: Sequence[np.ndarray], hop: int) -> dict[str, list[Any]]:
        """For each layer, the ranges of what goes in and comes out."""
        import datasets
        from optimum.onnxruntime import AutoCalibrationConfig

        noise = [np.random.default_rng(0).standard_normal(len(mel) * hop, np.float32) for mel in mels]
        columns = {"input_features": list(mels), "f0": [np.zeros(len(mel), np.float32) for mel in mels], "noise": noise}
        clips = datasets.Dataset.from_dict(
            {name: [row.tolist() for row in rows] for name, rows in columns.items() if name in self.inputs}
        )
        found = self.calibrator.fit(
            clips, AutoCalibrationConfig.minmax(clips), str(self.path.with_suffix(".fit.onnx")), ["MatMul", "Conv"]
        )
        return {
            layer: [found[name].range_value for name in (node.input[0], node.output[0])]
            for layer, (node,) in self.layers.items()
        }

    def write(self, layers: Sequence[str], ranges: dict[str, list[Any]], target: Path, about: dict[str, Any]) -> None:
        from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType
        from onnxruntime.quantization.calibrate import TensorsData
        from optimum.onnxruntime import QuantizationConfig

        # A streaming graph keeps its Toom-Cook convolutions in float.
        nodes = [(node, ranges[layer]) for layer in layers for node in self.layers.get(layer, ())]
        by_tensor = {
            name: span
            for node, spans in nodes
            for name, span in zip((node.input[0], node.output[0]), spans, strict=True)
        }
        config = QuantizationConfig(
            is_static=True,
            format=QuantFormat.QDQ,
            activations_dtype=QuantType.QUInt8,
            weights_dtype=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,  # 7-bit weights: x86 processors without VNNI saturate on sums of 8-bit ones
            nodes_to_quantize=[node.name for node, _ in nodes] or ["none"],  # an empty list would mean all
            operators_to_quantize=["MatMul", "Conv"],
        )
        self.quantizer.quantize(config, self.path.parent, "int8", TensorsData(CalibrationMethod.MinMax, by_tensor))
        model = onnx.load(self.path.with_stem(f"{self.path.stem}_flat_int8"))
        graphs.restore_loop_bodies(model, self.loops)
        graphs.keep_outputs_in_float(model.graph, {node.name for node, _ in nodes if node.op_type == "MatMul"})
        graphs.shorten_names(model.graph)
        graphs.add_optional_inputs(
            model.graph, self.about["mel"]["hop_length"], 1 if self.about["streaming"] else "batch"
        )
        graphs.describe(model, self.about | about)
        target.write_bytes(model.SerializeToString())


@dataclass
class Judge:
    """Errors in dB against the float model, given the same noise."""

    reference: OnnxVocoder
    mels: Sequence[np.ndarray]

    def __post_init__(self) -> None:
        self.expected = self.listen(self.reference)

    def listen(self, model: OnnxVocoder) -> list[np.ndarray]:
        return [log_mel(model(mel, seed=0), model.definition)[: len(mel)] for mel in self.mels]

    def error(self, model: OnnxVocoder, plain_distance: bool = False) -> float:
        distance, rows = (
            model.definition.distance_db,
            list(zip(self.mels, self.expected, self.listen(model), strict=True)),
        )
        if model.about["uses_f0"] and not plain_distance:
            return float(np.mean([distance(mel, ours) - distance(mel, theirs) for mel, theirs, ours in rows]))
        floor = SILENCE / (to_log10 := model.definition.to_log10)
        gaps = [np.abs(ours.clip(floor) - theirs.clip(floor)).mean() for _, theirs, ours in rows]
        return 20 * to_log10 * float(np.mean(gaps))


def note_with_tail(definition: MelDefinition) -> np.ndarray:
    """A held note that dies away to -60 dB."""
    note = held_note(220, definition.sampling_rate, 1.5)
    return log_mel(note * 10 ** np.interp(np.arange(len(note)), [len(note) / 2, len(note)], [0, -3]), definition)


def _seconds(model: OnnxVocoder, mel: np.ndarray) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        model(mel, seed=0)
        times.append(time.perf_counter() - began)
    return min(times)


def _most_that_pass(count: int, passes: Callable[[int], bool]) -> int:
    """By bisection, trying all first."""
    good, bad, trial = 0, count + 1, count
    while bad - good > 1:
        good, bad = (trial, bad) if passes(trial) else (good, trial)
        trial = (good + bad) // 2
    return good


def write_quantised(targets: dict[Path, Path], mels: Sequence[np.ndarray]) -> dict[str, str]:
    """`targets` maps the float graphs, the whole-clip one first, to their int8 files. Returns a line about each."""
    (whole, *streaming), reference = targets, OnnxVocoder(next(iter(targets)), "cpu")
    definition, limit = reference.definition, MAX_GROWTH_DB if reference.about["uses_f0"] else MAX_DISTANCE_DB
    per_second, note = definition.sampling_rate / definition.hop_length, note_with_tail(definition)
    probe = Judge(reference, [mel[: round(PROBE_SECONDS * per_second)] for mel in mels[:2]])
    on_data = Judge(reference, [mel[: round(GATE_SECONDS * per_second)] for mel in mels])
    on_note = Judge(reference, [note])
    with tempfile.TemporaryDirectory() as folder:
        graph, trial = Graph(whole, Path(folder)), Path(folder, "trial.onnx")
        ranges, layers = graph.calibrate([*mels, note], definition.hop_length), list(graph.layers)

        def quantised(groups: Sequence[Sequence[str]]) -> OnnxVocoder:
            graph.write([layer for group in groups for layer in group], ranges, trial, {"streaming_file": None})
            return OnnxVocoder(trial, "cpu")

        def passes(count: int) -> bool:
            model = quantised(groups[:count])
            return on_data.error(model) <= limit * MARGIN and on_note.error(model) <= limit * MARGIN * NOTE_ALLOWANCE

        notice(f"Measuring how sensitive each of {len(layers)} layers is to int8.")
        size = max(1, -(-len(layers) // MAX_GROUPS))
        groups = [layers[start : start + size] for start in range(0, len(layers), size)]
        groups.sort(key=lambda group: probe.error(quantised([group]), plain_distance=True))
        chosen = [layer for group in groups[: _most_that_pass(len(groups), passes)] for layer in group]
        if not chosen:
            raise ValueError(
                f"none of the model's {len(layers)} large layers can be int8 within {limit} dB of float; "
                "nothing was written"
            )
        about: dict[str, Any] = {"id": f"{reference.about['id']}/{graphs.digest(repr((chosen, ranges)).encode())}"}
        about["streaming_file"] = targets[streaming[0]].name if streaming else None
        lines = {}
        for source in (*streaming, whole):
            own = graph if source == whole else Graph(source, Path(folder))
            own.write(chosen, ranges, targets[source], about)
            model = OnnxVocoder(targets[source], "cpu")
            errors, speed = (
                (on_data.error(model), on_note.error(model)),
                _seconds(OnnxVocoder(source, "cpu"), mels[0]) / _seconds(model, mels[0]),
            )
            if not (errors[0] <= limit and errors[1] <= limit * NOTE_ALLOWANCE):
                raise ValueError(
                    f"{targets[source].name} is {max(errors):.2f} dB from float, which fails the gate; "
                    "nothing was written"
                )
            lines[targets[source].name] = (
                f"{len(own.layers.keys() & chosen)} of {len(layers)} large layers in int8, "
                f"{targets[source].stat().st_size / source.stat().st_size:.0%} of the "
                f"size, {speed:.2f}x the speed; error {errors[0]:.3f} dB on the data (limit {limit}) and "
                f"{errors[1]:.3f} dB on a fading note"
            )
    return lines
