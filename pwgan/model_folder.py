"""Model folders: finding, loading, writing and publishing them."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from processing.files import is_hub_id, naming, read_text

from . import DEFAULT_MODEL

if TYPE_CHECKING:
    from modeling_pwgan import Discriminator, VocoderConfig, VocoderModel
    from modeling_pwgan.generator_vocoder import Generator

DISCRIMINATOR = "discriminator"
MODEL_FILES = ["config.json", "preprocessor_config.json", "model.safetensors", "README.md"]


def locate(name: str) -> str:
    """`default`, a folder or a Hub id, as `from_pretrained` takes it."""
    if name == "default":
        return DEFAULT_MODEL
    if Path(name, "config.json").is_file() or is_hub_id(name):
        return name
    if Path(name).exists():
        raise ValueError(
            f"{name}: not a model folder, which holds a config.json; `pwgan convert` makes one from a checkpoint"
        )
    raise ValueError(f"{name}: no such model; give `default`, a model folder or a Hub id such as org/name")


def public_name(name: str) -> str:
    """A Hub id whole, but of a path only its last part, since cards get published."""
    if name in ("default", "scratch") or is_hub_id(name):
        return name
    if (path := Path(name).resolve()) == Path(DEFAULT_MODEL).resolve():
        return "default"
    return f"{path.parent.name}/{path.name}" if path.name == "default" else path.name  # the recipe's exp/default


def weights_digest(name: str) -> str | None:
    """Tells two models of one name apart. None for `scratch`, and for the bundled model, which releases replace."""
    if public_name(name) in ("default", "scratch"):
        return None
    digest = hashlib.sha256()
    for weight in load_model(name).state_dict().values():
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()[:16]


def quiet_libraries() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def family_of(model_type: str) -> str:
    from modeling_pwgan import FAMILIES

    return next(family for family, classes in FAMILIES.items() if classes[0].model_type == model_type)


def load_config(name: str) -> "VocoderConfig":
    from modeling_pwgan.configuration_vocoder import VocoderConfig
    from modeling_pwgan.generators import GENERATORS

    quiet_libraries()
    with naming(name):
        values, _ = VocoderConfig.get_config_dict(locate(name))
        if str(model_type := values.get("model_type")) not in GENERATORS:
            hint = "" if model_type else "; `pwgan convert` makes one from a checkpoint"
            raise ValueError(f"a model of type {model_type!r} is not a pwgan vocoder{hint}")
        try:
            return GENERATORS[model_type][0].from_dict(values)
        except TypeError as error:
            raise ValueError(f"config.json holds a value of the wrong type ({error})") from error


def load_model(name: str, **options: Any) -> "VocoderModel":
    from safetensors import SafetensorError

    from modeling_pwgan import FAMILIES

    model_class = FAMILIES[family_of(load_config(name).model_type)][1]
    try:
        return model_class.from_pretrained(locate(name), **options)
    except SafetensorError as error:
        raise ValueError(f"{name}: model.safetensors is damaged ({error})") from error


def load_for_rendering(name: str) -> "Generator":
    """As `load_model`, but a plain torch module, which spares the seconds that transformers' model code takes."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    from modeling_pwgan.folder_files import check_same_features, find_file
    from modeling_pwgan.generators import GENERATORS

    config, source = load_config(name), locate(name)
    if weights := find_file(source, "model.safetensors", {}):
        with contextlib.suppress(RuntimeError, SafetensorError):
            (generator := GENERATORS[config.model_type][1](config)).load_state_dict(load_file(weights))
            check_same_features(config, source, {})
            return generator.eval()
    return load_model(name)  # reads weights in shards, and says what is wrong with others


def load_discriminator(name: str) -> "Discriminator | None":
    from modeling_pwgan import FAMILIES
    from modeling_pwgan.folder_files import find_file

    if find_file(locate(name), "config.json", {"subfolder": DISCRIMINATOR}) is None:
        return None
    return FAMILIES[family_of(load_config(name).model_type)][2].from_pretrained(locate(name))


def write_model(folder: Path, generator: "VocoderModel", discriminator: "Discriminator | None", card: str) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save

    from processing.feature_extraction_pwgan import PWGanFeatureExtractor

    try:
        generator.save_pretrained(folder)
    except SafetensorError as error:  # such as a full disk
        raise OSError(f"{folder.parent}: {error}") from error
    PWGanFeatureExtractor.from_model_config(generator.config).save_pretrained(folder)
    (folder / "README.md").write_text(card, encoding="utf-8")
    if discriminator is not None:
        (folder / DISCRIMINATOR).mkdir()
        settings = discriminator.config.to_diff_dict() | {"architectures": [type(discriminator).__name__]}
        settings.pop("auto_map", None)
        (folder / DISCRIMINATOR / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
        (folder / DISCRIMINATOR / "model.safetensors").write_bytes(save(discriminator.state_dict(), {"format": "pt"}))


def credits_of(name: str) -> dict[str, str]:
    """The section of a model's card that must follow its weights wherever they go."""
    from modeling_pwgan.folder_files import find_file

    from .cards import CREDITS

    card = find_file(locate(name), "README.md", {})
    text = read_text(Path(card)).partition(f"\n## {CREDITS}\n")[2].partition("\n## ")[0].strip() if card else ""
    return {CREDITS: text} if text else {}


def _code_files(folder: Path | None = None) -> list[Path]:
    from transformers.dynamic_module_utils import get_relative_import_files

    from modeling_pwgan import modeling_pwgan

    roots = [Path(modeling_pwgan.__file__)]
    if folder:
        classes = json.loads(read_text(folder / "config.json")).get("auto_map", {}).values()
        roots = [path for name in classes if (path := folder / f"{name.partition('.')[0]}.py").is_file()]
    return [Path(file) for root in roots for file in (root, *get_relative_import_files(root))]


def model_files(folder: Path | None = None) -> list[str]:
    """All that `write_model` writes, or that it wrote to `folder`: each release has its own files of code."""
    critic = [f"{DISCRIMINATOR}/{name}" for name in MODEL_FILES]
    return [
        *MODEL_FILES,
        *critic,
        *(path.name for path in _code_files(folder)),
        "feature_extraction_pwgan.py",
        "mel.py",
    ]


def check_new_code_fits(folder: Path) -> None:
    """Refuse to replace a file that the stored model does not load: an earlier release wrote fewer files of code."""
    stored = {path.name: path.read_bytes() for path in (*folder.glob("config.json"), *folder.glob("*.py"))}
    loaded = {name.decode() for text in stored.values() for name in re.findall(rb'(?:from \.|"Auto\w+": ")(\w+)', text)}
    for path in _code_files():
        if path.stem not in loaded and stored.get(path.name) not in (None, path.read_bytes()):
            raise ValueError(f"{folder / path.name} would be overwritten by the model's code: rename it")


def check_nothing_lost(folder: Path, patterns: Iterable[str], marker: str | None = None) -> None:
    """Refuse to replace such files unless this kind of command wrote them. It leaves `marker`."""
    if not (marker and (folder / marker).exists()) and (
        found := [path for pattern in patterns for path in folder.glob(pattern)]
    ):
        raise ValueError(f"{found[0]} would be overwritten: choose another output folder")


def create_repository(repo_id: str, public: bool) -> str:
    """Called before the work, so that a bad name or token does not surface after it. Returns the id with its owner."""
    from huggingface_hub import HfApi

    return HfApi().create_repo(repo_id, private=not public, exist_ok=True).repo_id


def push_to_hub(folder: Path, repo_id: str) -> None:
    """Upload the model alone: no checkpoints, logs or anything else that lies in the folder."""
    from huggingface_hub import HfApi

    HfApi().upload_folder(
        repo_id=repo_id,
        folder_path=folder,
        allow_patterns=model_files(folder),
        delete_patterns=[f"{DISCRIMINATOR}/{name}" for name in MODEL_FILES],  # an earlier model's
        commit_message="Upload a pwgan vocoder",
    )
