"""`pwgan convert`: a peer's checkpoint to a model folder."""

import re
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

CHECKPOINT_PATTERNS = ("*.pdz", "checkpoints/*.pdz", "*.pkl", "g_[0-9]*", "generator*")
CONFIG_PATTERNS = ("config.yml", "config.yaml", "config.json", "default.yaml", "*.yaml", "*.yml")
STATISTICS_PATTERNS = ("*stats.npy", "stats.h5")
MARKER = ".converted"


@dataclass
class Converted:
    generator: VocoderModel
    discriminator: Discriminator | None
    facts: dict[str, object]


def find_checkpoint(source: Path) -> Path:
    """The file itself, or a folder's one with the highest number."""
    if not source.is_dir():
        return source
    for pattern in CHECKPOINT_PATTERNS:
        if found := [path for path in source.glob(pattern) if path.is_file() and path.name[0] != "."]:
            return max(found, key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)])
    raise ValueError(f"{source}: found no .pdz, .pkl or HiFi-GAN generator file in it")


def _find_beside(checkpoint: Path, patterns: tuple[str, ...], flag: str) -> Path | None:
    """In the checkpoint's folder or, from PaddleSpeech's `checkpoints/`, the experiment's."""
    folder = checkpoint.absolute().parent
    for place in (folder, folder.parent) if folder.name == "checkpoints" else (folder,):
        for pattern in patterns:
            found = sorted(path for path in place.glob(pattern) if path.name[0] != ".")
            if len(found) > 1:
                raise ValueError(
                    f"{place}: both {found[0].name} and {found[1].name} could be meant: choose with {flag}"
                )
            if found:
                return found[0]
    return None


def _find_statistics(checkpoint: Path) -> Path | None:
    """Beside the checkpoint, or where the recipe leaves them: exp/<name>/checkpoints/../../../dump."""
    in_dump = checkpoint.absolute().parent.joinpath("../../../dump/train/feats_stats.npy")
    in_recipe = checkpoint.absolute().parent.name == "checkpoints" and in_dump.is_file()
    return _find_beside(checkpoint, STATISTICS_PATTERNS, "--stats") or (in_dump if in_recipe else None)


def read_peer_model(
    source: Path, config: Path | None = None, stats: Path | None = None, fallback: np.ndarray | None = None
) -> Converted:
    """`fallback` stands in for statistics that are neither given nor found."""
    checkpoint = find_checkpoint(source)
    weights, critic_weights, step = read_checkpoint(checkpoint)
    with naming(checkpoint):
        family = recognise(weights)
    if (config := config or _find_beside(checkpoint, CONFIG_PATTERNS, "--config")) is None:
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
    with locked(output):
        write_text(output / MARKER, "`pwgan convert` may replace the model in this folder.\n")
        with staged(output, [model_folder.DISCRIMINATOR]) as stage:
            card = cards.model_card(model.generator, repo_id or output.resolve().name, summary, sections)
            model_folder.write_model(stage, model.generator, model.discriminator, card)
    if repo_id:
        model_folder.create_repository(repo_id, public)
        model_folder.push_to_hub(output, repo_id)
    notice(f"Wrote a {type(model.generator).__name__} to {output}.")
