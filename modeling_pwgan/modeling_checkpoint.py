"""Strict loading, shared by generators and discriminators."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import cached_file

from .configuration_vocoder import MEL_FIELDS, VocoderConfig

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
DISCRIMINATOR_FOLDER = "discriminator"


def find_file(source: Any, name: str, options: dict[str, Any]) -> str | None:
    """A file of a model folder or Hub repository, if it is there."""
    hub = {key: options[key] for key in HUB_OPTIONS if key in options}
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)


def check_same_features(config: VocoderConfig, source: Any, options: dict[str, Any]) -> None:
    if (path := find_file(source, "preprocessor_config.json", options)) is None:
        return
    stored = json.loads(Path(path).read_text(encoding="utf-8-sig"))
    for name in MEL_FIELDS:
        if name in stored and stored[name] != (ours := getattr(config, name)):
            values = "" if name in ("mean", "scale") else f": {ours} and {stored[name]}"
            raise ValueError(f"{source}: config.json and preprocessor_config.json disagree on {name}{values}")


def list_indirect_imports(copy: Path) -> None:
    """transformers 4.57 takes from a local folder only the files that the model's own file names, so name them all."""
    if copy.is_file() and copy.resolve().parent != Path(__file__).resolve().parent:
        lines = [f"    from .{Path(file).stem} import __name__\n" for file in sorted(get_relative_import_files(copy))]
        with copy.open("a", encoding="utf-8") as file:
            file.writelines(["\n\nif False:  # for transformers' search for the files to load\n", *lines, "    pass\n"])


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
