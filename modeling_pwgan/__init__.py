"""The vocoders. The classes load on first use, since transformers' model code takes seconds to import."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .families import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if not name[0].isupper():  # a submodule, which Python imports next
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".families", __name__), name)
