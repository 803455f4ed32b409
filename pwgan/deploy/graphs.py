"""Finishing a traced graph: optional inputs, weights stored once, and the mel definition."""

import copy
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from .runtime import METADATA_KEY

OPAQUE = "pwgan"  # an operator domain that no library looks into


def digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:12]


def rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    """Make the nodes read other values."""
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]


def replace_items(field: Any, items: list[Any]) -> None:
    items = [type(item).FromString(item.SerializeToString()) for item in items]  # clearing the field frees its members
    del field[:]
    field.extend(items)


def drop_unused(graph: onnx.GraphProto) -> None:
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    replace_items(graph.node, kept[::-1])
    replace_items(graph.initializer, [tensor for tensor in graph.initializer if tensor.name in needed])


def share_constants(graph: onnx.GraphProto) -> None:
    """Make each constant an initialiser named after its contents: stored once, and the same in each graph."""
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    outputs, nodes = {output.name for output in graph.output}, []
    for node in graph.node:
        if node.op_type == "Constant":
            values[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
        elif node.op_type in ("Identity", "Transpose") and node.input[0] in values and node.output[0] not in outputs:
            value = values[node.input[0]]
            values[node.output[0]] = value.transpose(node.attribute[0].ints) if node.attribute else value
        else:
            nodes.append(node)
    used, names, tensors = {name for node in nodes for name in node.input}, {}, {}
    for old, value in values.items():
        if old in used:
            names[old] = "c" + digest(f"{value.dtype}{value.shape}".encode() + value.tobytes())
            tensors[names[old]] = numpy_helper.from_array(value, names[old])
    replace_items(graph.node, nodes)
    replace_items(graph.initializer, list(tensors.values()))
    rename(graph, names)


def shorten_names(graph: onnx.GraphProto) -> None:
    """The tracer's names would fill a tenth of a small model's file."""
    outputs = {output.name for output in graph.output}
    names = {
        name: f"v{number}.{i}"
        for number, node in enumerate(graph.node)
        for i, name in enumerate(node.output)
        if name not in outputs
    }
    rename(graph, names)
    del graph.value_info[:]
    for number, node in enumerate(graph.node):
        node.name, node.output[:] = f"n{number}", [names.get(name, name) for name in node.output]


def _stand_in(name: str, mel: str, hop: int, output: str) -> list[onnx.NodeProto]:
    """Nodes that make what a caller left out: an F0 of zeros, which the pitch head fills, or fresh noise."""
    steps = numpy_helper.from_array(np.array([1, hop if name == "noise" else 1], np.int64))
    return [
        helper.make_node("Shape", [mel], [f"{name}.frames"], end=2),
        helper.make_node("Constant", [], [f"{name}.steps"], value=steps),
        helper.make_node("Mul", [f"{name}.frames", f"{name}.steps"], [f"{name}.shape"]),
        helper.make_node("ConstantOfShape", [f"{name}.shape"], [f"{name}.zeros"]),
        helper.make_node("RandomNormalLike" if name == "noise" else "Identity", [f"{name}.zeros"], [output]),
    ]


def _signal(name: str, batch: str | int, *rest: str | int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, *rest])


def add_optional_inputs(graph: onnx.GraphProto, hop: int, batch: str | int) -> None:
    """`f0` and `noise` become optional inputs, also where the model has no use for them."""
    used, prelude, inputs = {name for node in graph.node for name in node.input}, [], []
    for name, length in (("f0", "frames"), ("noise", "samples")):
        inputs.append(helper.make_value_info(name, helper.make_optional_type_proto(_signal(name, batch, length).type)))
        if name in used:
            branches = {
                "then_branch": ([helper.make_node("OptionalGetElement", [name], [f"{name}.given"])], f"{name}.given"),
                "else_branch": (_stand_in(name, "input_features", hop, f"{name}.made"), f"{name}.made"),
            }
            options = {
                key: helper.make_graph(nodes, key, [], [_signal(out, batch, length)])
                for key, (nodes, out) in branches.items()
            }
            prelude.append(helper.make_node("OptionalHasElement", [name], [f"{name}.present"], f"{name}.present"))
            prelude.append(helper.make_node("If", [f"{name}.present"], [f"{name}.used"], f"{name}.used", **options))
    rename(graph, {"f0": "f0.used", "noise": "noise.used"})
    replace_items(graph.node, [*prelude, *graph.node])
    mel, *others = (slot for slot in graph.input if slot.name not in ("f0", "noise"))
    replace_items(graph.input, [mel, *inputs, *others])
    replace_items(graph.output, [_signal("waveform", batch, "samples"), *graph.output[1:]])


def require_inputs(graph: onnx.GraphProto) -> None:
    """Undo `add_optional_inputs`."""
    used = {node.output[0].partition(".")[0] for node in graph.node if node.op_type == "If"}
    replace_items(graph.node, [node for node in graph.node if node.op_type not in ("If", "OptionalHasElement")])
    rename(graph, {"f0.used": "f0", "noise.used": "noise"})
    plain = [
        helper.make_value_info(slot.name, slot.type.optional_type.elem_type)
        for slot in graph.input
        if slot.name in used
    ]
    replace_items(graph.input, [*(slot for slot in graph.input if slot.name not in ("f0", "noise")), *plain])


def take_loop_bodies(model: onnx.ModelProto) -> dict[str, list[onnx.AttributeProto]]:
    """Make each Scan an opaque node, and return what it held. Our loops read nothing but their inputs."""
    model.opset_import.append(helper.make_opsetid(OPAQUE, 1))
    held = {}
    for node in (node for node in model.graph.node if node.op_type == "Scan"):
        held[node.name], node.domain, node.op_type = list(copy.deepcopy(node).attribute), OPAQUE, "Opaque"
        del node.attribute[:]
    return held


def restore_loop_bodies(model: onnx.ModelProto, held: dict[str, list[onnx.AttributeProto]]) -> None:
    for node in (node for node in model.graph.node if node.name in held):
        node.domain, node.op_type = "", "Scan"
        node.attribute.extend(held[node.name])
    replace_items(model.opset_import, [entry for entry in model.opset_import if entry.domain != OPAQUE])


def keep_outputs_in_float(graph: onnx.GraphProto, layers: set[str]) -> None:
    """Drop the rounding after these nodes. The runtime then turns their integer sums straight into floats."""
    readers = {node.input[0]: node for node in graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")}
    rounding = {node.output[0]: readers[node.output[0]] for node in graph.node if node.name in layers}
    restored = {readers[node.output[0]].output[0]: result for result, node in rounding.items()}
    rename(graph, restored)
    drop_unused(graph)


def use_openutau_inputs(graph: onnx.GraphProto, hop: int, bins: int) -> None:
    """Exactly `mel` and `f0`, with the noise made inside."""
    rename(graph, {"input_features": "mel"})
    replace_items(graph.node, [*_stand_in("noise", "mel", hop, "noise"), *graph.node])
    replace_items(graph.input, [_signal("mel", 1, "frames", bins), _signal("f0", 1, "frames")])
    replace_items(graph.output, [_signal("waveform", 1, "samples")])


def describe(model: onnx.ModelProto, about: dict[str, Any]) -> None:
    helper.set_model_props(model, {METADATA_KEY: json.dumps(about)})


def export_id(path: Path) -> str | None:
    """What one model's graphs share, int8 or not. None if the file is missing or `pwgan export` did not write it."""
    try:
        notes = onnx.load_from_string(path.read_bytes()).metadata_props
    except (FileNotFoundError, DecodeError):
        return None
    return next((json.loads(note.value)["id"].partition("/")[0] for note in notes if note.key == METADATA_KEY), None)
