"""Keeping signals in the convolutions' layout from one to the next, so that ONNX Runtime need not reorder them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .graphs import drop_unused, rename, replace_items

TO_IMAGE, FROM_IMAGE, ROW_AXIS = [0, 3, 1, 2], [0, 2, 3, 1], "row_axis"
ELEMENTWISE = ("LeakyRelu", "Add", "Div")


def _is_transpose(node: onnx.NodeProto | None, order: list[int]) -> bool:
    return node is not None and node.op_type == "Transpose" and list(node.attribute[0].ints) == order


def _as_image(signal: str, image: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Unsqueeze", [signal, ROW_AXIS], [f"{signal}.row"]),
        helper.make_node("Transpose", [f"{signal}.row"], [image], perm=TO_IMAGE),
    ]


def _as_signal(image: str, signal: str) -> list[onnx.NodeProto]:
    return [
        helper.make_node("Transpose", [image], [f"{signal}.row"], perm=FROM_IMAGE),
        helper.make_node("Squeeze", [f"{signal}.row", ROW_AXIS], [signal]),
    ]


def stay_in_images(graph: onnx.GraphProto) -> None:
    """Run the activations and sums between convolutions on images, [batch, channels, 1, steps].

    Every signal stays available as [batch, steps, channels]; the conversions that nothing reads go.
    """
    graph.initializer.append(numpy_helper.from_array(np.array([1], np.int64), ROW_AXIS))
    makers = {name: node for node in graph.node for name in node.output}
    single = {one.name: numpy_helper.to_array(one).tolist() for one in graph.initializer if one.dims[:] in ([], [1])}

    def is_on_rows(node: onnx.NodeProto | None, kind: str) -> bool:
        return node is not None and node.op_type == kind and single.get(node.input[-1]) == [1]

    signal_of = {
        node.output[0]: makers[node.input[0]].input[0]
        for node in graph.node
        if _is_transpose(node, TO_IMAGE) and is_on_rows(makers.get(node.input[0]), "Unsqueeze")
    }
    activations = [makers[signal] for signal in signal_of.values() if signal in makers]
    starts = {node.input[0] for node in activations if node.op_type == "LeakyRelu"}
    image_of, nodes = dict[str, str](), []
    for node in graph.node:
        signal, operands = node.output[0], [name for name in node.input if name not in single]
        image, steps = f"{signal}.image", [node]
        if is_on_rows(node, "Squeeze") and _is_transpose(makers.get(node.input[0]), FROM_IMAGE):
            image_of[signal] = makers[node.input[0]].input[0]
        elif node.op_type in ELEMENTWISE and operands and all(name in image_of for name in operands):
            node.input[:], node.output[0] = [image_of.get(name, name) for name in node.input], image
            image_of[signal], steps = image, [node, *_as_signal(image, signal)]
        elif signal in starts:
            image_of[signal], steps = image, [node, *_as_image(signal, image)]
        nodes += steps
    replace_items(graph.node, nodes)
    rename(graph, {name: image_of[signal] for name, signal in signal_of.items() if signal in image_of})
    drop_unused(graph)
