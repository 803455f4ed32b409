"""ONNX exports, and running them without torch."""

import importlib.util

WHOLE, STREAMING = "model.onnx", "model_streaming.onnx"
QUANTISED = {WHOLE: "model_quantized.onnx", STREAMING: "model_streaming_quantized.onnx"}


def require_export_extra() -> None:
    """Call this before importing `export`."""
    if not all(map(importlib.util.find_spec, ("optimum", "onnx"))):
        raise ValueError("exporting needs Optimum: in pwgan's folder, run `pip install '.[export]'`")
