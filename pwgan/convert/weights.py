"""The peers' weights under our names."""

import re
from collections import defaultdict

import torch
from torch import nn

from .readers import Weights

SIGNATURES = {
    "first_conv.weight": "pwgan",
    "input_conv.weight": "hifigan",
    "conv_pre.weight": "hifigan",
    "melgan.1.weight": "melgan",
    "noise_upsample.0.weight": "style_melgan",
}

# (their layer, ours). Layers whose numbers count activations too are numbered in order, where ours has a #.
RENAMES = {
    "pwgan": [
        (r"first_conv", "stack.first"),
        (r"upsample_net\.conv_in", "stack.upsampler.conv_in"),
        (r"upsample_net\.upsample\.up_layers\.\d+", "stack.upsampler.filters.#"),
        (r"conv_layers\.\d+\.(?:conv1x1_)?(conv|aux|out|skip)", r"stack.\1"),
        (r"last_conv_layers\.1", "stack.hidden"),
        (r"last_conv_layers\.3", "stack.last"),
    ],
    "hifigan": [
        (r"conv_pre", "input_conv"),
        (r"conv_post|output_conv\.1", "output_conv"),
        (r"(?:ups|upsamples)\.(\d+)(?:\.1)?", r"upsamples.\1"),
        (r"(?:res)?blocks\.(\d+)\.convs1?\.(\d+)(?:\.1)?", r"blocks.\1.convs1.\2"),
        (r"(?:res)?blocks\.(\d+)\.convs2\.(\d+)(?:\.1)?", r"blocks.\1.convs2.\2"),
    ],
    "melgan": [
        (r"melgan\.1", "input_conv"),
        (r"melgan\.\d+", "upsamples.#"),
        (r"melgan\.\d+\.stack\.2", "units.#.conv"),
        (r"melgan\.\d+\.stack\.4", "units.#.out"),
        (r"melgan\.\d+\.skip_layer", "units.#.shortcut"),
    ],
    "style_melgan": [
        (r"noise_upsample\.\d+", "noise_upsamples.#"),
        (r"blocks\.\d+\.tade\d\.aux_conv\.0", "halves.#.condition"),
        (r"blocks\.\d+\.tade\d\.gated_conv\.0", "halves.#.style"),
        (r"blocks\.\d+\.gated_conv\d", "halves.#.gate"),
        (r"output_conv\.0", "output_conv"),
    ],
}
NOT_WEIGHTS = re.compile(r"(^|\.)(mean|scale|pqmfs?\..*)$")


def recognise(weights: Weights) -> str:
    for name, family in SIGNATURES.items():
        if name in weights:
            return family
    raise ValueError("its generator is none of Parallel WaveGAN, HiFi-GAN, MelGAN and StyleMelGAN")


def _layers_in_order(weights: Weights) -> list[str]:
    """By name, with numbers as numbers and a scoring layer after its `convs`."""
    layers = {name.rpartition(".")[0] for name in weights if not NOT_WEIGHTS.search(name)}
    return sorted(
        layers, key=lambda layer: re.sub(r"\d+", lambda number: number[0].zfill(6), layer).replace("conv_post", "z")
    )


def _load(module: nn.Module, layers: dict[str, list[str]], weights: Weights) -> None:
    """`layers` gives each of our layers the peer's layers that are stacked in it."""
    ours, wanted = {}, module.state_dict()
    for layer, sources in layers.items():
        for kind in ("weight", "bias"):
            if not (parts := [weights[name] for source in sources if (name := f"{source}.{kind}") in weights]):
                continue
            if (target := wanted.get(f"{layer}.{kind}")) is None:
                raise ValueError(f"the weights have {sources[0]}.{kind}, for which the config has no place")
            joined = torch.cat(parts)
            ours[f"{layer}.{kind}"] = joined = joined.squeeze(2) if joined.dim() == 3 and target.dim() == 2 else joined
            if joined.shape != target.shape:
                stacked = f" and its like, stacked over {len(parts)} layers," if len(parts) > 1 else ""
                raise ValueError(
                    f"{sources[0]}.{kind}{stacked} is {list(joined.shape)}, but the config needs {list(target.shape)}"
                )
    if missing := sorted(wanted.keys() - ours.keys()):
        raise ValueError(f"the config needs {missing[0]}, which the weights lack")
    module.load_state_dict(ours)


def load_generator(module: nn.Module, family: str, weights: Weights) -> None:
    layers, counts, names = defaultdict(list), defaultdict[str, int](int), _layers_in_order(weights)
    for layer in names:
        ours = next((found.expand(new) for old, new in RENAMES[family] if (found := re.fullmatch(old, layer))), layer)
        if family == "melgan" and layer == names[-1]:
            ours = "output_conv"
        layers[ours.replace("#", str(counts[ours]))].append(layer)
        counts[ours] += 1
    _load(module, layers, weights)


def load_discriminator(module: nn.Module, weights: Weights) -> None:
    """Our layers are in the peers' order, with HiFi-GAN's scale critics before its period critics."""
    ours = [name for name, layer in module.named_modules() if isinstance(layer, nn.Conv1d | nn.Conv2d)]
    theirs = sorted(_layers_in_order(weights), key=lambda layer: layer.startswith("mpd."))
    if len(ours) != len(theirs):
        raise ValueError(f"the discriminator has {len(theirs)} layers, but the config describes {len(ours)}")
    _load(module, {mine: [layer] for mine, layer in zip(ours, theirs, strict=True)}, weights)
