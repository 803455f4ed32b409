"""What a training run holds: each network with its optimisers."""

from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from modeling_pwgan import Discriminator
from modeling_pwgan.modeling_checkpoint import folded_weights
from modeling_pwgan.spectral import Spectral

from .config import OptimizerConfig, TrainConfig
from .muon import Muon
from .replay import Replays

WEIGHTED_LAYERS = nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.Linear


@dataclass
class Network:
    module: Any
    optimizers: list[torch.optim.Optimizer]
    config: OptimizerConfig
    updates: int = 0


@dataclass
class State:
    config: TrainConfig
    accelerator: Accelerator
    generator: Network
    discriminator: Network | None
    replays: Replays | None = None
    step: int = 0  # steps taken
    progress: float = 0.0  # the share of the run that is done, by steps or by time

    @property
    def networks(self) -> dict[str, Network]:
        return {"generator": self.generator} | ({"discriminator": self.discriminator} if self.discriminator else {})

    @property
    def spectral(self) -> Spectral:
        return Spectral.of(self.generator.module.config)

    @property
    def adversarial(self) -> bool:
        """Whether the coming step uses the discriminator."""
        return self.discriminator is not None and self.step > self.config.discriminator_start


def add_weight_norm(module: nn.Module) -> None:
    spectral = module.spectrally_normalised() if isinstance(module, Discriminator) else []
    for layer in list(module.modules()):
        if isinstance(layer, WEIGHTED_LAYERS):
            layer.weight.data[~layer.weight.flatten(1).any(1)] = 1e-12  # a row of zeros has no direction
            (parametrizations.spectral_norm if layer in spectral else parametrizations.weight_norm)(layer)


def folded_copy(module: Any) -> Any:
    """The same network with plain weights, on the CPU, as it is saved."""
    with torch.random.fork_rng([]):
        copy = type(module)(module.config).eval()
    weights = module.state_dict() | folded_weights(module)
    copy.load_state_dict({name: weights[name] for name in copy.state_dict()})
    return copy


def make_optimizers(module: nn.Module, config: OptimizerConfig) -> list[torch.optim.Optimizer]:
    named: dict[str, Tensor] = dict(module.named_parameters())
    options: dict[str, Any] = {"betas": tuple(config.betas), "eps": config.eps, "weight_decay": config.weight_decay}
    if config.kind == "radam":
        return [torch.optim.RAdam(named.values(), **options)]
    options |= {"amsgrad": config.amsgrad, "fused": True}
    if config.kind == "adam":
        return [torch.optim.Adam(named.values(), **options)]
    hidden = [
        name for name, weight in named.items() if weight.dim() == 2 and min(weight.shape) >= 16 and "last" not in name
    ]
    if config.kind == "adamw" or not hidden:
        return [torch.optim.AdamW(named.values(), **options)]
    muon = Muon([named.pop(name) for name in hidden], config.weight_decay)
    return [muon, torch.optim.AdamW(named.values(), **options)]


def make_network(module: nn.Module, config: OptimizerConfig, weight_norm: bool, device: torch.device) -> Network:
    if weight_norm:
        add_weight_norm(module)
    module.to(device).train()
    for weight in module.parameters():
        weight.data = weight.data.clone()  # loaded weights may be views of a mapped file
    return Network(module, make_optimizers(module, config), config)
