"""Saving and strict loading, shared by generators and discriminators."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel

from .folder_files import check_same_features


@torch.no_grad()
def folded_weights(module: nn.Module) -> dict[str, Tensor]:
    """What weight norm and other parametrisations compute, under the plain weights' names."""
    weights = dict[str, Tensor]()
    for prefix, layer in module.named_modules():
        if parametrize.is_parametrized(layer):
            steps: Any = layer.parametrizations
            was_training = steps.training
            steps.eval()  # spectral norm iterates when it is read in training mode
            weights |= {f"{prefix}.{name}": getattr(layer, name).clone() for name in steps}
            steps.train(was_training)
    return weights


class StrictModel(PreTrainedModel):
    """Loads every weight from safetensors, as float32 unless told otherwise, or raises."""

    _keys_to_ignore_on_load_unexpected = [r"\.parametrizations\."]

    def save_pretrained(self, save_directory: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> None:
        """Parametrised weights are saved folded, for loading, and as they are, for the loop that trains them."""
        if state_dict is None and (folded := folded_weights(self)):
            state_dict = self.state_dict() | folded
        super().save_pretrained(save_directory, *args, state_dict=state_dict, **kwargs)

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
