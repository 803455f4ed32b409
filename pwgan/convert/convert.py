"""`pwgan convert`: a peer's checkpoint to a model folder."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modeling_pwgan import FAMILIES, Discriminator, VocoderModel
from processing.dump import read_statistics
from processing.files import locked, naming, read_json, staged, write_text

from .. import cards, model_folder
from ..messages import notice
from ..settings import read_yaml
from ..training.config import build_config
from ..training.planning import new_model_config
from . import peer_config
from .readers import read_checkpoint
from .weights import load_discriminator, load_generator, recognise

CHECKPOINT_PATTERNS = (["*.pdz", "checkpoints/*.pdz"], ["*.pkl"], ["g_[0-9]*"], ["generator*"])
NOT_WEIGHTS = (".py", ".md5", ".sha256", ".txt", ".json", ".yaml", ".yml", ".onnx")
CONFIG_PATTERNS = (["config.yml"], ["config.yaml"], ["config.json"], ["default.yaml"], ["*.yaml"], ["*.yml"])
STATISTICS_PATTERNS = ("*stats.npy", "stats.h5")
MARKER = ".converted"


@dataclass
class Converted:
    generator: VocoderModel
    discriminator: Discriminator | None
    facts: dict[str, object]


def _step(checkpoint: Path) -> list[int]:
    named = re.findall(r"(?<=iter_)\d+|\d+(?=steps)", checkpoint.name)
    return [int(number) for number in named or re.findall(r"\d+", checkpoint.name)]


def _matches(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.name[0] != ".")


def find_checkpoint(source: Path) -> Path:
    """The file itself, or a folder's one with the highest number."""
    if not source.is_dir():
        return source
    for patterns in CHECKPOINT_PATTERNS:
        if found := [path for path in _matches(source, patterns) if path.is_file() and path.suffix not in NOT_WEIGHTS]:
            return max(found, key=_step)
    if (source / "model.safetensors").exists():
        raise ValueError(f"{source}: this is a model folder already: give it as --model or --from")
    raise ValueError(f"{source}: found no .pdz, .pkl or HiFi-GAN generator file in it")


def _find_beside(checkpoint: Path, groups: Iterable[Iterable[str]]) -> list[Path]:
    """The first group's files in the checkpoint's folder or, from PaddleSpeech's `checkpoints/`, the experiment's."""
    folder = checkpoint.absolute().parent
    places = (folder, folder.parent) if folder.name == "checkpoints" else (folder,)
    return next((found for place in places for patterns in groups if (found := _matches(place, patterns))), [])


def _only(found: list[Path], flag: str) -> Path | None:
    if len(found) > 1:
        raise ValueError(
            f"{found[0].parent}: both {found[0].name} and {found[1].name} could be meant: choose with {flag}"
        )
    return found[0] if found else None


def _find_statistics(checkpoint: Path) -> Path | None:
    """Beside the checkpoint, or where the recipe leaves them: exp/<name>/checkpoints/../../../dump."""
    if found := _find_beside(checkpoint, [STATISTICS_PATTERNS]):
        first, *others = found
        differing = [one for one in others if not np.array_equal(read_statistics(one), read_statistics(first))]
        return _only([first, *differing], "--stats")
    in_dump = checkpoint.absolute().parent / "../../../dump/train/feats_stats.npy"
    places = Path(os.path.normpath(in_dump)), in_dump  # they differ where `exp` is a link
    return next(
        (path for path in places if checkpoint.absolute().parent.name == "checkpoints" and path.is_file()), None
    )


def read_peer_model(
    source: Path,
    config: Path | None = None,
    stats: Path | None = None,
    fallback: np.ndarray | None = None,
    with_discriminator: bool = True,
) -> Converted:
    """`fallback` stands in for statistics that are neither given nor found."""
    checkpoint = find_checkpoint(source)
    weights, critic_weights, step = read_checkpoint(checkpoint, with_discriminator)
    with naming(checkpoint):
        family = recognise(weights)
    if (config := config or _only(_find_beside(checkpoint, CONFIG_PATTERNS), "--config")) is None:
        raise ValueError(f"{checkpoint}: found no config beside it: give one with --config")
    values = read_json(config) if config.suffix == ".json" else read_yaml(config)
    if stats is None and "conv_pre.weight" not in weights:  # the original HiFi-GAN does not normalise
        stats = _find_statistics(checkpoint)
        if stats is None and fallback is None:
            raise ValueError(
                f"{checkpoint}: found no statistics (feats_stats.npy or stats.h5) beside it: give them with --stats"
            )
    statistics = read_statistics(stats) if stats else None if "conv_pre.weight" in weights else fallback
    _, generator_class, discriminator_class = FAMILIES[family]
    with naming(f"{config} does not fit {checkpoint.name}"):
        try:
            mel = peer_config.mel_settings(values)
            if (described := peer_config.family_in(values)) != family:
                raise ValueError(f"it describes a {described} generator, but the weights are a {family}'s")
            if statistics is not None and statistics.shape[1] != mel["num_mel_bins"]:
                raise ValueError(f"its mel has {mel['num_mel_bins']} bins, but {stats} has {statistics.shape[1]}")
            options = peer_config.generator_settings(values, family)
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"a value is missing or of the wrong kind ({error!r})") from error
        settings = {"architecture": family, "features": mel, "model": options}
        model_config, discriminator = new_model_config(build_config(settings), statistics), None
        try:
            options |= peer_config.discriminator_settings(values, family)
            with_critic = new_model_config(build_config(settings), statistics)
            if critic_weights:
                load_discriminator(discriminator := discriminator_class(with_critic).eval(), critic_weights)
            model_config, problem = with_critic, None
        except ValueError as error:
            discriminator, problem = None, error
        load_generator(generator := generator_class(model_config).eval(), family, weights)
    if problem and critic_weights:
        notice(f"{checkpoint}: the discriminator is left out, so fine-tuning will start a new one: {problem}")
    facts: dict[str, object] = {
        "checkpoint": checkpoint.name,
        "config": config.name,
        "statistics": stats.name if stats else "none",
        "training steps": step or "not recorded",
        "discriminator": "kept" if discriminator else "none",
    }
    return Converted(generator, discriminator, facts)


def convert(
    source: Path,
    output: Path,
    config: Path | None = None,
    stats: Path | None = None,
    repo_id: str | None = None,
    public: bool = False,
) -> None:
    model_folder.quiet_libraries()
    model = read_peer_model(source, config, stats)
    summary = "Converted with `pwgan convert`. The weights keep the licence of the checkpoint that they came from."
    sections = {"Origin": cards.table(model.facts, ("fact", "value"))}
    model_folder.check_nothing_lost(output, [*model_folder.model_files(), model_folder.DISCRIMINATOR], MARKER)
    model_folder.check_new_code_fits(output)
    repo_id = repo_id and model_folder.create_repository(repo_id, public)
    with locked(output):
        write_text(output / MARKER, "`pwgan convert` may replace the model in this folder.\n")
        with staged(output, [model_folder.DISCRIMINATOR]) as stage:
            card = cards.model_card(model.generator, repo_id or output.resolve().name, summary, sections)
            model_folder.write_model(stage, model.generator, model.discriminator, card)
            cards.keep_edited_card(output)
    if repo_id:
        model_folder.push_to_hub(output, repo_id)
    facts = (f"{name}: {value}" for name, value in model.facts.items())
    notice("\n  ".join([f"Wrote a {type(model.generator).__name__} to {output}.", *facts]))
