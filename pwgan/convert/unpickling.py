"""Pickled checkpoints, read without running anything that they name."""

import collections
import io
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor


def _view(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object) -> Tensor:
    return storage.as_strided(shape, strides, offset)


_RECONSTRUCT = np.zeros(0).__reduce__()[0]
ALLOWED = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "builtins.tuple": tuple,
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray._reconstruct": _RECONSTRUCT,
    "numpy._core.multiarray._reconstruct": _RECONSTRUCT,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.DoubleStorage": torch.float64,
    "torch.LongStorage": torch.int64,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, byte_limit: int = 0) -> None:
        super().__init__(file)
        self.storages: dict[str, Tensor] = {}
        self.bytes_left = byte_limit

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in ALLOWED:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")
        return ALLOWED[f"{module}.{name}"]

    def persistent_load(self, reference: Any) -> Tensor:
        _, dtype, key, _, count, *_ = reference
        if key not in self.storages:
            self.bytes_left -= count * dtype.itemsize
            if self.bytes_left < 0:
                raise pickle.UnpicklingError("its tensors are larger than the file")
            self.storages[key] = torch.zeros(count, dtype=dtype)
        return self.storages[key]


def _read_old_torch(file: io.BufferedReader, size: int) -> Any:
    """The format before torch 1.6, which HiFi-GAN's files have and which torch no longer reads safely.

    After its magic number come two pickles of header, the contents, the storages' keys, and then each storage's
    length and bytes.
    """
    for _ in range(2):
        _Unpickler(file).load()
    contents = (reader := _Unpickler(file, size)).load()
    for key in _Unpickler(file).load():
        file.seek(8, io.SEEK_CUR)
        if file.readinto((storage := reader.storages[key].numpy()).data) != storage.nbytes:
            raise EOFError
    return contents


def unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            if zipfile.is_zipfile(path):
                contents = torch.load(file, "cpu", weights_only=True)  # torch's own fixed list
            elif isinstance(contents := _Unpickler(file).load(), int):  # Paddle's file is one plain pickle
                contents = _read_old_torch(file, path.stat().st_size)
        except Exception as error:  # a damaged pickle can raise nearly anything
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise ValueError(f"refused: it names {named[1]}, which is not on the list of allowed types") from error
            raise ValueError(f"refused: it is damaged, or is no checkpoint ({type(error).__name__})") from error
    if not isinstance(contents, dict):
        raise ValueError("it holds no dictionary of weights")
    return contents
