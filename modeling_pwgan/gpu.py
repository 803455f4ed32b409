"""Whether the Triton kernels can run."""

import functools
import importlib
import importlib.util
import os
import shutil
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _suits_triton(device: torch.device) -> bool:
    if device.type == "cpu":
        return False
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # Triton builds its launcher
    nvidia = device.type == "cuda" and torch.version.cuda is not None
    return nvidia and bool(compiler) and torch.cuda.get_device_capability(device)[0] >= 8


@functools.cache
def _imported(name: str) -> Any:
    """None without Triton, and in a model folder's copy of this code, which leaves the kernels out."""
    found = importlib.util.find_spec("triton") and importlib.util.find_spec(f".{name}", __package__)
    return importlib.import_module(f".{name}", __package__) if found else None


def kernels_for(name: str, fused: bool | None, like: Tensor) -> Any:
    """That module of kernels, or None for the plain path. With `fused` None, the tensor's device decides."""
    wanted = _suits_triton(like.device) if fused is None else fused
    return _imported(name) if wanted and not torch.jit.is_tracing() else None
