"""pwgan's side of each comparison."""

import torch

from modeling_pwgan import FAMILIES
from pwgan.training.augmentation import Batch
from pwgan.training.config import build_config, read_preset
from pwgan.training.loop import keep_freed_memory, make_accelerator
from pwgan.training.planning import build_state, new_model_config
from pwgan.training.step import train_step


def generator(preset):
    """A preset's generator, with random weights."""
    config = build_config(read_preset(preset))
    return FAMILIES[config.architecture][1](new_model_config(config)).eval()


def training_step(device, batch=8, frames=199, adversarial=True):
    config = build_config(read_preset("opencpop"), {"batch_size": batch})
    state = build_state(config, new_model_config(config), make_accelerator(config, cpu=device == "cpu"))
    keep_freed_memory()  # as the trainer does; the peer gains from it too
    state.step = config.discriminator_start + adversarial
    mel, real = torch.randn(batch, frames + 4, 80, device=device), torch.randn(batch, frames * 128, device=device) / 10

    def step():
        assert train_step(state, [Batch(mel, mel[:, 2:-2], mel[:, :0, 0], real)])

    return step
