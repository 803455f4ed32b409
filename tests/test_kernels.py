"""The Triton kernels against the plain path: on the GPU if there is one, else in Triton's interpreter."""

import pytest
import torch
from helpers import PHRASE, STREAMING, TINY, decibels, needs, sung, tiny

from pwgan.training.augmentation import Batch
from pwgan.training.config import build_config, read_preset
from pwgan.training.loop import make_accelerator
from pwgan.training.planning import build_state, new_model_config
from pwgan.training.step import train_step

pytestmark = needs("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
SHAPES = [
    {},
    {"layers": 2, "residual_channels": 64, "gate_channels": 128, "skip_channels": 32, "bias": False},
    {"layers": 4, "use_causal_conv": True, "hop_length": 300, "upsample_scales": [4, 5, 3, 5]},
    {"layers": 8, "stacks": 1, "hop_length": 20, "upsample_scales": [5, 4]},
    {"layers": 2, "residual_channels": 96, "gate_channels": 256, "skip_channels": 128},
]


@pytest.mark.parametrize("shape", SHAPES)
def test_fused_layers_match_forward_and_backward(shape):
    model, results = tiny("noise", **shape).to(DEVICE).train(), []
    with torch.no_grad():  # keep the output's ReLUs from switching on a rounding error
        model.stack.hidden.bias += 3
        if model.stack.skip.bias is not None:
            model.stack.skip.bias += 3
    mel = sung(8)[0].view(2, 4, 80)
    for model.stack.fused in (False, True):
        model.zero_grad()
        wave = model(mel, seed=0)
        (wave * torch.linspace(-1, 2, wave.shape[1], device=DEVICE)).sum().backward()
        results.append({"wave": wave.detach()} | {name: weight.grad for name, weight in model.named_parameters()})
    plain, fused = results
    assert not torch.equal(fused["wave"], plain["wave"])
    assert decibels(fused["wave"].cpu(), plain["wave"].cpu()) < -55
    for name in plain:
        assert decibels(fused[name].cpu(), plain[name].cpu()) < -30, name


@pytest.mark.parametrize("shape", SHAPES[2:4])
def test_fused_layers_stream(shape):
    model, mel = tiny("noise", **shape).to(DEVICE), sung(9)[0]
    model.stack.fused = False
    expected, model.stack.fused = model(mel, seed=0), True
    assert decibels(torch.cat(list(model.stream(mel.split(4), seed=0))).cpu(), expected.cpu()) < -55


def test_a_wrong_kernel_gives_way_to_the_plain_path(monkeypatch):
    from modeling_pwgan import fused_probe, fused_stack, gpu

    monkeypatch.setattr(gpu, "_suits_triton", lambda device: True)
    model, mel, banded = tiny("noise").to(DEVICE).use_gpu_kernels(False), sung(3)[0], fused_stack._banded
    plain, random = model(mel, seed=0), torch.get_rng_state()
    model.stack.fused = None
    assert not torch.equal(model(mel, seed=0), plain) and torch.equal(torch.get_rng_state(), random)
    monkeypatch.setattr(fused_stack, "_banded", lambda *args: banded(*args).flip(0))
    monkeypatch.setattr(fused_stack, "matches", fused_probe.matches.__wrapped__)
    with pytest.warns(UserWarning, match="using plain torch"):
        assert torch.equal(model(mel, seed=0), plain)


def test_the_widest_kernels_render_but_do_not_train_by_default(monkeypatch):
    from modeling_pwgan import gpu

    monkeypatch.setattr(gpu, "_suits_triton", lambda device: True)
    model, mel = tiny("noise", **SHAPES[4]).to(DEVICE).use_gpu_kernels(False), sung(2)[0]
    plain = {training: model.train(training)(mel, seed=0) for training in (False, True)}
    model.stack.fused = None
    assert [torch.equal(model.train(training)(mel, seed=0), plain[training]) for training in plain] == [False, True]


def test_fused_tracking_matches_whole_and_streamed():
    model, (mel, f0) = tiny("tracked").to(DEVICE), sung(24)
    model.source.fused, model.cuda_graphs = False, False
    expected, model.source.fused = model(mel.view(2, 12, 80), f0=f0.view(2, 12), seed=0).cpu(), True
    fused = model(mel.view(2, 12, 80), f0=f0.view(2, 12), seed=0).cpu()
    assert not torch.equal(fused, expected) and decibels(fused, expected) < -60
    streamed = model.stream(zip(mel[:12].split(5), f0[:12].split(5), strict=True), seed=0)
    assert decibels(torch.cat(list(streamed)).cpu(), expected[0]) < -50


@needs_gpu
@pytest.mark.parametrize("name", ["noise", "tracked"])
def test_replayed_training_steps_match_plain_ones(name):
    settings = {"model": TINY[name][1], "mixed_precision": "no", "batch_size": 2, "discriminator_start": 1}
    config = build_config(read_preset("opencpop" if name == "noise" else "singing"), settings)
    replayed, plain = (build_state(config, new_model_config(config), make_accelerator(config, False)) for _ in "ab")
    plain.replays, context = None, plain.generator.module.config.context_frames
    for step in range(5):
        wave = torch.from_numpy(PHRASE[step * 9000 :][: 2 * 32 * 128]).view(2, -1).cuda()
        mel, values = plain.spectral.log_mel(wave), []
        batch = Batch(torch.cat([mel[:, :context], mel, mel[:, :context]], 1), mel, mel[..., 0] * 0 + 220, wave)
        for role, network in plain.networks.items():  # atomic sums vary, and training would magnify that
            network.module.load_state_dict(replayed.networks[role].module.state_dict())
        for state in (replayed, plain):
            state.step = torch.manual_seed(step).initial_seed()
            values.append(train_step(state, [batch, batch]))
        assert values[0] == pytest.approx(values[1], rel=0.002)
    assert len(replayed.replays.captured) == (3 if name == "noise" else 1)


@needs_gpu
@pytest.mark.parametrize("name", STREAMING)
def test_cuda_graphs_serve_clips_of_any_length(name):
    model = tiny(name).cuda()
    for frames in (40, 41, 3, 55):
        (mel, f0), model.cuda_graphs = sung(frames), False
        expected, model.cuda_graphs = model(mel, f0=f0, seed=0), True
        assert decibels(model(mel, f0=f0, seed=0).cpu(), expected.cpu()) < -50
    assert any(model._graphs.graphs.values())
