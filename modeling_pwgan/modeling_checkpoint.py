"""Strict loading, shared by generators and discriminators."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .folder_files import check_same_features


class StrictModel(PreTrainedModel):
    """Loads every weight from safetensors, as float32 unless told otherwise, or raises."""

    def _init_weights(self, module: nn.Module) -> None:
        """Layers initialise themselves, and loading never leaves one to be initialised."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        source, wants_report = pretrained_model_name_or_path, kwargs.pop("output_loading_info", False)
        if kwargs.get("dtype") in (None, "auto") and kwargs.get("torch_dtype") is None:
            kwargs["dtype"] = torch.float32
        kwargs |= {"ignore_mismatched_sizes": True, "use_safetensors": True}
        model, report = super().from_pretrained(source, *args, output_loading_info=True, **kwargs)
        for kind in ("missing", "unexpected", "mismatched"):
            if keys := sorted(map(str, report[f"{kind}_keys"])):
                raise ValueError(
                    f"{source}: the weights do not fit a {cls.__name__}: {len(keys)} {kind}, such as {keys[0]}"
                )
        check_same_features(model.config, source, kwargs)
        return (model, report) if wants_report else model
