"""A generator's recurrences as ONNX Scan nodes. The trace holds a stand-in for each; its step is traced apart."""

import io
from collections.abc import Callable
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from modeling_pwgan.timeline import run_loop

DOMAIN = "pwgan"


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, number: int, first: Tensor, *series: Tensor) -> Tensor:
        return first[:, None].repeat_interleave(series[0].shape[1], 1)  # only its shape is used

    @staticmethod
    def symbolic(graph: Any, number: int, first: Any, *series: Any) -> Any:
        rank = len(first.type().varyingSizes()) + 1
        return graph.op(f"{DOMAIN}::Loop", first, *series, number_i=number).setType(
            first.type().with_sizes([None] * rank)
        )


class _Step(nn.Module):
    def __init__(self, step: Callable[..., Tensor]) -> None:
        super().__init__()
        self.step = step

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.step(*inputs)


class Loops:
    """A timeline's `loop`, which remembers what it was asked to run."""

    def __init__(self) -> None:
        self.steps: list[tuple[_Step, list[list[int]]]] = []

    def __call__(self, step: Callable[..., Tensor], first: Tensor, *series: Tensor) -> Tensor:
        if not torch.jit.is_tracing():
            return run_loop(step, first, *series)
        shapes = [first.shape[1:], *(x.shape[2:] for x in series)]
        self.steps.append((_Step(step), [[2, *map(int, shape)] for shape in shapes]))
        return _StandIn.apply(len(self.steps) - 1, first, *series)

    def _body(self, number: int, opset: int) -> onnx.GraphProto:
        (step, shapes), file = self.steps[number], io.BytesIO()
        axes = {f"input{index}": {0: "batch"} for index in range(len(shapes))}
        options: dict[str, Any] = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": opset}
        torch.onnx.export(step, tuple(map(torch.ones, shapes)), file, dynamo=False, **options)  # type: ignore[arg-type]
        body = onnx.compose.add_prefix_graph(onnx.load_from_string(file.getvalue()).graph, f"loop{number}.")
        # Scan wants the result twice: to carry on with, and to collect.
        body.node.append(helper.make_node("Identity", [body.output[0].name], [kept := f"loop{number}.kept"]))
        body.output[0].type.CopyFrom(body.input[0].type)
        body.output.append(helper.make_value_info(kept, body.input[0].type))
        return body

    def fill_in(self, model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
        for node in (node for node in model.graph.node if node.domain == DOMAIN):
            count, outputs = len(node.input) - 1, [f"{node.name}.last", node.output[0]]
            options = {"num_scan_inputs": count, "scan_input_axes": [1] * count, "scan_output_axes": [1]}
            body = self._body(helper.get_node_attr_value(node, "number"), opset)
            node.CopyFrom(helper.make_node("Scan", list(node.input), outputs, node.name, body=body, **options))
        for entry in [entry for entry in model.opset_import if entry.domain == DOMAIN]:
            model.opset_import.remove(entry)
        return model
