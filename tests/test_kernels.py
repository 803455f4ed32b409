"""The Triton kernels against the plain path: on the GPU if there is one, else in Triton's interpreter."""

import pytest
import torch
from helpers import decibels, needs, sung, tiny

pytestmark = needs("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = [
    {},
    {"layers": 2, "residual_channels": 64, "gate_channels": 128, "skip_channels": 32, "bias": False},
    {"layers": 4, "use_causal_conv": True, "hop_length": 300, "upsample_scales": [4, 5, 3, 5]},
    {"layers": 8, "stacks": 1, "hop_length": 20, "upsample_scales": [5, 4]},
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


@pytest.mark.parametrize("shape", SHAPES[2:])
def test_fused_layers_stream(shape):
    model, mel = tiny("noise", **shape).to(DEVICE), sung(9)[0]
    model.stack.fused = False
    expected, model.stack.fused = model(mel, seed=0), True
    assert decibels(torch.cat(list(model.stream(mel.split(4), seed=0))).cpu(), expected.cpu()) < -55


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("name", ["noise", "harmonic", "hifigan"])
def test_cuda_graphs_serve_clips_of_any_length(name):
    model = tiny(name).cuda()
    for frames in (40, 41, 3, 55):
        (mel, f0), model.cuda_graphs = sung(frames), False
        expected, model.cuda_graphs = model(mel, f0=f0, seed=0), True
        assert decibels(model(mel, f0=f0, seed=0).cpu(), expected.cpu()) < -50
    assert any(model._graphs.graphs.values())
