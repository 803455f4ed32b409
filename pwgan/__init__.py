"""Mel spectrograms to singing. The public names load on first use, so that `pwgan --help` imports no torch."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modeling_pwgan import *  # noqa: F403

__version__ = "0.13.0"

DEFAULT_MODEL = str(Path(__file__).parent / "default_model")

# ONNX Runtime reads this once, on import. Without it, it stores a device id and reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_MODULES = {
    f"{family}{part}": "modeling_pwgan"
    for family in ("PWGan", "HiFiGan", "MelGan", "StyleMelGan", "Vocos")
    for part in ("Config", "Model", "Discriminator")
} | {
    "PWGanFeatureExtractor": "processing.feature_extraction_pwgan",
    "MelDefinition": "processing.mel",
    "load_corpus": "processing.builders",
    "OnnxVocoder": "pwgan.deploy.runtime",
}
__all__ = ["DEFAULT_MODEL", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES]
