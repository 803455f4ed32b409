"""What `stream` takes, in torch and in ONNX Runtime. This module imports no torch."""

from typing import Any

import numpy as np


def mel_and_f0(chunk: Any) -> tuple[Any, Any]:
    """A chunk is a mel, or a (mel, f0) pair, which a `DataLoader` turns into a list."""
    is_listed_pair = isinstance(chunk, list) and len(chunk) == 2 and np.ndim(chunk[0]) > 1
    mel, f0 = chunk if is_listed_pair or isinstance(chunk, tuple) else (chunk, None)
    return mel, f0
