"""ONNX exports, and running them without torch."""

import importlib.util


def require_export_extra() -> None:
    """Call this before importing `export`."""
    if not all(map(importlib.util.find_spec, ("optimum", "onnx"))):
        raise ValueError("exporting needs Optimum: in pwgan's folder, run `pip install '.[export]'`")
