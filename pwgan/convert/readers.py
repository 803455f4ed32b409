"""The weights inside each peer's checkpoint."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from processing.files import naming

from .unpickling import unpickle

type Weights = dict[str, Tensor]


def fold_norms(weights: Weights) -> Weights:
    """Weight norm and spectral norm, multiplied out into plain `weight`s."""
    folded = {}
    for name, value in weights.items():
        owner, _, kind = name.rpartition(".")
        if kind == "weight_orig":
            folded[f"{owner}.weight"] = value / (
                weights[f"{owner}.weight_u"] @ value.flatten(1) @ weights[f"{owner}.weight_v"]
            )
        elif kind == "weight_g":
            direction = weights[f"{owner}.weight_v"]
            factor = value.flatten() / direction.flatten(1).norm(dim=1)
            folded[f"{owner}.weight"] = direction * factor.view(-1, *[1] * (direction.dim() - 1))
        elif kind not in ("weight_u", "weight_v"):
            folded[name] = value
    return folded


def _tensors(part: Any) -> Weights:
    """Paddle stores each tensor as (internal name, array)."""
    values = {
        name.removeprefix("module."): value[1] if isinstance(value, tuple) else value for name, value in part.items()
    }
    return fold_norms(
        {name: torch.as_tensor(value).float() for name, value in values.items() if not isinstance(value, dict)}
    )


@contextlib.contextmanager
def _contents(path: Path) -> Iterator[dict[str, Any]]:
    """What the file holds. A part that is missing or of the wrong kind is that file's fault."""
    with naming(path):
        try:
            yield unpickle(path)
        except (KeyError, AttributeError, TypeError, IndexError, RuntimeError) as error:
            cause = f"it has no entry {error}" if isinstance(error, KeyError) else repr(error)
            raise ValueError(f"not a PaddleSpeech, parallel_wavegan or HiFi-GAN checkpoint ({cause})") from error


def read_checkpoint(path: Path, with_discriminator: bool = True) -> tuple[Weights, Weights, int | None]:
    """The generator's and the discriminator's folded weights under the peer's names, and the step if it is stored."""
    with _contents(path) as contents:
        parts, step = contents.get("model", contents), contents.get("iteration", contents.get("steps"))
        generator = _tensors(parts["generator_params" if "generator_params" in parts else "generator"])
        stored = with_discriminator and (parts.get("discriminator_params") or parts.get("discriminator"))
        discriminator = _tensors(stored or {})
        if bad := [name for name, value in generator.items() if not value.isfinite().all()]:
            raise ValueError(f"its weight {bad[0]} holds NaN or infinity")
    if with_discriminator and path.name.startswith("g_") and (twin := path.with_name(f"do_{path.name[2:]}")).is_file():
        with _contents(twin) as critics:  # the original HiFi-GAN keeps its discriminators in a second file
            discriminator = {
                f"{kind}.{name}": value for kind in ("msd", "mpd") for name, value in _tensors(critics[kind]).items()
            }
    return generator, discriminator, step if isinstance(step, int) else None
