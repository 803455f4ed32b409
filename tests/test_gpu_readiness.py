"""Faults that would show only on a GPU, found without one: in Triton's compiler, and on torch's meta device."""

import contextlib

import pytest
import torch
from helpers import ROOT, STREAMING, TINY, needs, python, tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from modeling_pwgan.timeline import Stream
from pwgan.training.augmentation import Batch
from pwgan.training.config import build_config, read_preset
from pwgan.training.loop import make_accelerator
from pwgan.training.planning import build_state, new_model_config
from pwgan.training.step import Example, accumulate, discriminator_terms, generator_terms

KERNELS = {"layer_forward", "gate_backward", "weight_backward", "input_backward", "_track"}


@needs("triton")
def test_the_widest_kernels_compile_quietly_and_fit_a_consumer_card(tmp_path):
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = python(ROOT / "tests" / "compile_kernels.py", 86, 128, env=environment)
    assert "Warning" not in output
    launches = [line.split() for line in output.splitlines()]
    assert {name for name, _ in launches} == KERNELS
    assert max(int(shared) for _, shared in launches) <= 99 * 1024  # a block's most on GeForce cards from Ampere on


class HostTraffic(TorchDispatchMode):
    """Lists the operations that join the host and the device, which a CUDA graph cannot capture."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if len({one.device for one in tree_leaves((args, kwargs, result)) if isinstance(one, torch.Tensor)}) > 1:
            self.found.append(operation)
        return result


def host_traffic(run):
    """In a second run, as a capture follows a warm-up. Reading a meta tensor's value raises an error."""
    run()
    with HostTraffic() as traffic:
        run()
    return traffic.found


@pytest.fixture
def zeros(monkeypatch):
    """Makes tensors on the meta device, which has no autocast."""
    monkeypatch.setattr(torch, "autocast", lambda *args, **options: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *args: False)
    return lambda *shape: torch.zeros(shape, device="meta")


def test_a_copy_from_the_host_is_seen(zeros):
    assert host_traffic(lambda: zeros(3) + torch.ones(3).to("meta"))


@pytest.mark.parametrize("name", STREAMING)
@torch.no_grad()
def test_a_clip_can_be_captured(name, zeros):
    model = tiny(name).to("meta")

    def render():
        stream = Stream(128)
        stream.f0_has_gaps = True
        stream.begin(4, *zeros(2).long())
        model.render(zeros(1, 4, 80), zeros(1, 4), zeros(1, 4 * 128), stream)

    assert not host_traffic(render)


@pytest.mark.parametrize(("name", "preset"), [("noise", "opencpop"), ("tracked", "singing")])
def test_a_training_pass_can_be_captured(name, preset, zeros):
    config = build_config(read_preset(preset), {"model": TINY[name][1], "mixed_precision": "no", "gpu_kernels": False})
    state = build_state(config, new_model_config(config), make_accelerator(config, True))
    state.step, context = config.max_steps, state.generator.module.config.context_frames
    batch = Batch(zeros(2, 32 + 2 * context, 80), zeros(2, 32, 80), zeros(2, 32), zeros(2, 32 * 128))
    examples, networks = [Example(batch, batch.wave, zeros(2, 1, 1))], state.networks.values()
    for network in networks:
        network.module.to("meta")
    passes = list(zip(networks, (generator_terms, discriminator_terms), strict=False))
    assert not host_traffic(lambda: [accumulate(state, network, terms, examples) for network, terms in passes])
