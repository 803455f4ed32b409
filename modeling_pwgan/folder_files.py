"""The files of a model folder or Hub repository."""

import json
from pathlib import Path
from typing import Any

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
