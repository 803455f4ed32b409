"""The tuned CPU paths against torch's own operations in float64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import decibels, sung, tiny
from hypothesis import given
from hypothesis import strategies as st

from modeling_pwgan import convolution, generator_style_melgan, toom_cook
from modeling_pwgan.convolution import as_kernel
from modeling_pwgan.layers import Upsample
from modeling_pwgan.onednn import convolve_in_onednn
from modeling_pwgan.residual_stack import gate
from modeling_pwgan.timeline import Timeline


def reference(x, weight, bias, dilation, padding=0, groups=1):
    return F.conv1d(x.double().mT, weight.double(), bias.double(), 1, padding, dilation, groups).mT


@given(
    st.sampled_from(toom_cook.TAPS), st.sampled_from([1, 3, 27]), st.integers(1, 3), st.integers(1, 4000), st.booleans()
)
def test_convolution_by_points(taps, dilation, batch, steps, padded):
    torch.manual_seed(0)
    padding = (taps - 1) // 2 * dilation * padded
    x = torch.randn(batch, steps + (taps - 1) * dilation - 2 * padding, 5)
    inputs = x, weights, bias = [one.requires_grad_() for one in (x, torch.randn(2, 6, 5, taps), torch.randn(6))]
    ours = torch.stack(toom_cook.convolve_by_points(x, list(map(as_kernel, weights)), bias, dilation, padding))
    theirs = torch.stack([reference(x, weight, bias, dilation, padding) for weight in weights]).float()
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    seed = torch.randn_like(ours)
    for pair in zip(*(torch.autograd.grad(y, inputs, seed) for y in (ours, theirs)), strict=True):
        assert decibels(*pair) < -100


def test_a_wide_generator_sounds_the_same_by_points(monkeypatch):
    model, mel, waves = tiny("hifigan", channels=256), sung(150)[0], []
    for model.tile_frames, enabled in ((256, False), (256, True), (80, True)):
        monkeypatch.setattr(toom_cook, "BLAS_KEEPS_PACE", enabled)
        waves.append(model(mel))
    assert all(-140 < decibels(wave, waves[0]) < -90 for wave in waves[1:])


@pytest.mark.parametrize(
    ("taps", "width", "groups"), [(1, 8, 1), (2, 64, 1), (3, 64, 1), (7, 8, 1), (3, 8, 2), (5, 8, 8)]
)
@mock.patch("modeling_pwgan.onednn.PRODUCT_STEPS_PER_THREAD", 1500)
@given(st.sampled_from([1, 3, 512]), st.integers(1, 2), st.sampled_from([1, 40, 4200]), st.booleans(), st.booleans())
def test_convolution_in_onednn_to_the_second_derivative(taps, width, groups, dilation, batch, steps, padded, frozen):
    torch.manual_seed(0)
    padding = (taps - 1) // 2 * dilation * padded
    x = torch.randn(batch, steps + (taps - 1) * dilation - 2 * padding, width)
    weights, bias, seed = torch.randn(2, 72, width // groups, taps), torch.randn(72), torch.randn(2, batch, steps, 72)
    inputs, results = [one.requires_grad_() for one in ([x] if frozen else [x, weights, bias])], []
    for ys in (
        convolve_in_onednn(x, list(map(as_kernel, weights)), bias, dilation, padding),
        [reference(x, weight, bias, dilation, padding, groups).float() for weight in weights],
    ):
        loss = ((y := torch.stack(ys)).square() * seed).sum()
        with torch.autocast("cpu"):  # the forward pass chose the types
            first = torch.autograd.grad(loss, inputs, retain_graph=True)
        penalty = sum(one.square().sum() for one in torch.autograd.grad(loss, inputs, create_graph=True))
        results.append([y.detach(), *first, *torch.autograd.grad(penalty, inputs)])
    assert all(decibels(*pair) < -90 for pair in zip(*results, strict=True))


@given(st.integers(1, 8), st.integers(2, 11), st.integers(1, 2), st.sampled_from([5040, 5041]), st.booleans())
def test_narrow_convolutions_fold_steps_into_channels(outputs, taps, batch, steps, padded):
    torch.manual_seed(0)
    padding = (taps - 1) // 2 * padded
    x, weight, bias = (
        torch.randn(batch, steps + taps - 1 - 2 * padding, 5),
        *map(torch.randn, [(outputs, 5, taps), outputs]),
    )
    (ours,) = convolve_in_onednn(x, [as_kernel(weight)], bias, 1, padding)
    torch.testing.assert_close(ours, reference(x, weight, bias, 1, padding).float(), atol=1e-4, rtol=0)


def test_the_gate_has_the_right_gradients_even_when_saturated():
    values = torch.tensor([-200, -95, -20, -3, -0.5, 0, 0.1, 2, 20, 200])
    inputs = [grid.clone().requires_grad_() for grid in torch.meshgrid(values, values, indexing="ij")]
    a, b = (one.double() for one in inputs)
    results = gate(*(one.clone() for one in inputs)), ((a / 2).tanh() / 2 * b.sigmoid()).float()
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), inputs)] for y in results), atol=1e-6, rtol=0)


@pytest.mark.parametrize("causal", [False, True])
def test_a_wide_stack_trains_the_same_by_points(causal, monkeypatch):
    sizes = {"layers": 3, "stacks": 1, "residual_channels": 64, "gate_channels": 128, "use_causal_conv": causal}
    model, results = tiny("noise", **sizes).train(), []
    monkeypatch.setattr(toom_cook, "MIN_WIDTH_TIMES_TAPS", 0)
    with torch.no_grad():  # keep the output's ReLUs from switching on a rounding error
        model.stack.hidden.bias += 3
        model.stack.skip.bias += 3
    for enabled in (False, True):
        for module in (toom_cook, convolution):
            monkeypatch.setattr(module, "BLAS_KEEPS_PACE", enabled)
        wave = model(sung(60)[0].view(2, 30, 80), seed=0)
        results.append([wave.detach(), *torch.autograd.grad(wave.square().sum(), list(model.parameters()))])
    assert not torch.equal(results[0][0], results[1][0])
    assert all(decibels(*pair) < -80 for pair in zip(*results, strict=True))


def test_style_melgan_refuses_a_clip_that_cannot_fit(monkeypatch):
    monkeypatch.setattr(generator_style_melgan, "PEAK_SIGNALS", 10**12)
    with pytest.raises(MemoryError, match="GB for this clip"):
        tiny("style_melgan")(sung(50)[0])


def test_style_melgan_sounds_the_same_in_tiles(monkeypatch):
    model, mel = tiny("style_melgan"), sung(50)[0].view(2, 25, 80)
    whole = model(mel, seed=0)
    monkeypatch.setattr(generator_style_melgan, "TILE_STEPS", 75)
    assert decibels(model(mel, seed=0), whole) < -90


@pytest.mark.parametrize("layer", ["by points", "gate"])
def test_tuned_backward_passes_ignore_autocast_and_refuse_a_second_derivative(layer):
    x, kernel = torch.randn(1, 50, 5, requires_grad=True), as_kernel(torch.randn(6, 5, 3)).requires_grad_()
    y = gate(x * 1, x * 2) if layer == "gate" else toom_cook.convolve_by_points(x, [kernel], None, 1, 0)[0]
    (expected,) = torch.autograd.grad(loss := y.square().sum(), x, retain_graph=True)
    with torch.autocast("cpu"):
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.mark.parametrize(("stride", "taps"), [(1, 2), (2, 2), (2, 5), (3, 6), (4, 8), (5, 11), (11, 22)])
def test_a_short_clip_upsamples_alike_with_and_without_gradients(stride, taps):
    layer, x = Upsample(8, 3, stride, taps), torch.randn(2, 3, 8)
    with torch.no_grad():
        direct = layer(x, Timeline(stride))
    torch.testing.assert_close(direct, layer(x, Timeline(stride)))
