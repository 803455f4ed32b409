"""Everything that `--model` can name, behind one call. An ONNX engine imports neither torch nor transformers."""

import contextlib
import gc
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from processing.mel import MelDefinition

from . import DEFAULT_MODEL
from .deploy import QUANTISED, STREAMING, WHOLE
from .inputs import Features

BUNDLED_GRAPH = Path(DEFAULT_MODEL, STREAMING)


@dataclass(frozen=True)
class EngineOptions:
    device: str | None = None
    dtype: str = "float32"
    threads: int | None = None
    mel_from: str | None = None  # a model whose mel the baselines use
    quick_start: bool = False  # on a CPU, run the bundled model's ONNX graph, which needs no torch


@dataclass(frozen=True)
class Engine:
    definition: MelDefinition
    statistics: np.ndarray | None
    description: str  # such as "torch on cpu"
    render: Callable[[Features, int], np.ndarray]  # with a seed
    uses_f0: bool = False


def torch_engine(model: Any, options: EngineOptions) -> Engine:
    import torch

    if options.threads:
        torch.set_num_threads(options.threads)
    kind, _, index = (device := options.device or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if device != "cpu" and not (
        kind == "cuda" and (index or "0").isdigit() and int(index or 0) < torch.cuda.device_count()
    ):
        raise ValueError(
            f"--device {device} is not available; torch sees the cpu and {torch.cuda.device_count()} CUDA devices"
        )
    model, config = model.eval().to(device, getattr(torch, options.dtype)), model.config
    return Engine(
        MelDefinition.of(config),
        config.mean and np.array([config.mean, config.scale], np.float32),
        f"torch on {device}",
        lambda features, seed: model(torch.from_numpy(features.mel), f0=features.f0, seed=seed).cpu().numpy(),
        model.uses_f0,
    )


def onnx_engine(path: Path, options: EngineOptions) -> Engine:
    from .deploy.runtime import OnnxVocoder

    if options.dtype != "float32":
        raise ValueError("--dtype is for torch models; an export's type is fixed")
    model = OnnxVocoder(path, options.device, options.threads)
    return Engine(
        model.definition,
        model.statistics,
        model.provider,
        lambda given, seed: model(given.mel, given.f0, seed=seed),
        model.about["uses_f0"],
    )


def _suits_bundled_graph(options: EngineOptions) -> bool:
    """Whether torch would run in float32 on the CPU. Asking torch itself would cost the time that the graph saves."""
    has_gpu = any(map(shutil.which, ("nvidia-smi", "rocm-smi")))
    return options.dtype == "float32" and (options.device == "cpu" if options.device else not has_gpu)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage collector would spend a third of a second on what torch and transformers import."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def load_engine(name: str, options: EngineOptions) -> Engine:
    if options.mel_from and name not in ("griffin-lim", "world"):
        raise ValueError("--mel-from is for griffin-lim and world; a model has its own mel")
    if name == "default" and options.quick_start and _suits_bundled_graph(options):
        return onnx_engine(BUNDLED_GRAPH, replace(options, device="cpu"))
    if (path := Path(name)).suffix.lower() == ".onnx":
        return onnx_engine(path, options)
    for graph in (path / WHOLE, path / QUANTISED[WHOLE]):
        if graph.is_file() and not (path / "model.safetensors").exists():
            return onnx_engine(graph, options)
    from . import model_folder

    if name in ("griffin-lim", "world"):
        from .evaluation import baselines

        definition = (
            MelDefinition.of(model_folder.load_config(options.mel_from)) if options.mel_from else MelDefinition()
        )
        if name == "world":
            return Engine(definition, None, "WORLD", baselines.world_renderer(definition))
        return torch_engine(baselines.GriffinLim.of(definition), options)
    model_folder.locate(name)  # a mistyped name fails before the slow imports
    with _without_collection():
        return torch_engine(model_folder.load_for_rendering(name), options)
