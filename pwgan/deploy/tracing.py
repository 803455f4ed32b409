"""A generator as ONNX graphs, traced through Optimum."""

import contextlib
import tempfile
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from optimum.exporters.onnx import OnnxConfig, export
from optimum.utils import DummyInputGenerator, NormalizedConfig
from torch import Tensor, nn

from modeling_pwgan import VocoderModel
from modeling_pwgan.graph_stream import GraphStream
from modeling_pwgan.timeline import Stream, Timeline

from .loops import Loops

OPSET, TRACE_FRAMES = 17, 11


class WholeClip(nn.Module):
    def __init__(self, model: VocoderModel, f0_has_gaps: bool = True) -> None:
        super().__init__()
        self.model, self.config, self.f0_has_gaps = model, model.config, f0_has_gaps
        self.prepared: dict[Any, Any] = {}

    def prepare(self, example: dict[str, Any]) -> None:
        """Rearrange the weights outside the trace, so that the graph holds them as plain constants."""
        with torch.no_grad():
            self(**example)
        self.prepared = self.last_timeline.prepared

    def render(self, timeline: Timeline, mel: Tensor, f0: Tensor, noise: Tensor) -> Tensor:
        timeline.prepared, timeline.f0_has_gaps, self.last_timeline = dict(self.prepared), self.f0_has_gaps, timeline
        timeline.loop = self.loops = Loops()
        timeline.is_graph = True
        return self.model.render(mel, f0, noise, timeline)

    def forward(self, input_features: Tensor, f0: Tensor, noise: Tensor) -> Any:
        return self.render(Timeline(self.config.hop_length), input_features, f0, noise)


class OneChunk(WholeClip):
    def forward(  # type: ignore[override]
        self,
        input_features: Tensor,
        f0: Tensor,
        noise: Tensor,
        position: Tensor,
        clip_frames: Tensor,
        state: list[Tensor],
    ) -> Any:
        stream = GraphStream(self.config.hop_length)
        stream.state = list(state)
        stream.begin(input_features.shape[1], position, clip_frames)
        return self.render(stream, input_features, f0, noise), *stream.state


class ExampleInputs(DummyInputGenerator):
    SUPPORTED_INPUT_NAMES = ("input_features", "f0", "noise")

    def __init__(self, task: str, normalized_config: Any, batch_size: int = 2, **_: Any) -> None:
        frames = batch_size, TRACE_FRAMES
        self.shapes = {
            "input_features": (*frames, normalized_config.num_mel_bins),
            "f0": frames,
            "noise": (batch_size, TRACE_FRAMES * normalized_config.hop_length),
        }

    def generate(self, input_name: str, *_: Any, **__: Any) -> Tensor:
        return torch.full(self.shapes[input_name], {"input_features": -3.0, "f0": 220.0, "noise": 0.1}[input_name])


class VocoderOnnxConfig(OnnxConfig):
    """Batch and length are dynamic. A streaming graph takes one clip, so that its state has fixed shapes."""

    NORMALIZED_CONFIG_CLASS = NormalizedConfig
    DUMMY_INPUT_GENERATOR_CLASSES = (ExampleInputs,)
    DEFAULT_ONNX_OPSET = OPSET
    state: list[Tensor] | None = None

    def _axes(self, length: str) -> dict[int, str]:
        return {0: "batch", 1: length} if self.state is None else {1: length}

    @property
    def inputs(self) -> dict[str, dict[int, str]]:
        signals = {"input_features": self._axes("frames"), "f0": self._axes("frames"), "noise": self._axes("samples")}
        if self.state is None:
            return signals
        return signals | {
            name: {} for name in ("position", "clip_frames", *(f"state.{i}" for i in range(len(self.state))))
        }

    @property
    def outputs(self) -> dict[str, dict[int, str]]:
        return {"waveform": self._axes("samples")} | {f"next_state.{i}": {} for i in range(len(self.state or ()))}

    def generate_dummy_inputs(self, framework: str = "pt", **_: Any) -> dict[str, Any]:
        maker = ExampleInputs(self.task, self._normalized_config, 2 if self.state is None else 1)
        example: dict[str, Any] = {name: maker.generate(name) for name in maker.SUPPORTED_INPUT_NAMES}
        if self.state is None:
            return example
        return example | {"position": torch.tensor(0), "clip_frames": torch.tensor(TRACE_FRAMES), "state": self.state}

    def patch_model_for_export(self, *_: Any, **__: Any) -> Any:
        return contextlib.nullcontext()  # Optimum's patches are for language models


def trace(model: VocoderModel, streaming: bool = False, f0_has_gaps: bool = True) -> onnx.ModelProto:
    """The graph as traced: every input is required, and unused ones are gone."""
    module, config = (OneChunk if streaming else WholeClip)(model, f0_has_gaps), VocoderOnnxConfig(model.config)
    config.state = [] if streaming else None
    module.prepare(config.generate_dummy_inputs())
    if isinstance(module.last_timeline, Stream):
        config.state = [torch.zeros_like(slot) for slot in module.last_timeline.state]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        # ONNX Runtime folds the constants as it loads the graph.
        export(
            module,
            config,
            path := Path(folder, "traced.onnx"),
            OPSET,
            disable_dynamic_axes_fix=True,
            do_constant_folding=False,
        )
        return module.loops.fill_in(onnx.load(path), OPSET)
