"""Tries the residual stack's kernels on the device at hand, since the interpreter misses some faults."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from .configuration_pwgan import PWGanConfig
from .residual_stack import ResidualStack
from .timeline import Timeline

FRAMES, TOLERANCE = 3, 0.02


def errors(device: torch.device, widths: tuple[int, int, int], causal: bool, backward: bool) -> list[float]:
    """How far the kernels' output, and each gradient, is from the plain path's on two layers of these widths."""
    sizes: dict[str, Any] = {"residual_channels": widths[0], "gate_channels": 2 * widths[1], "skip_channels": widths[2]}
    config, source = PWGanConfig(layers=2, stacks=1, use_causal_conv=causal, **sizes), torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=source, device="cpu", dtype=torch.float32).to(device)

    with torch.inference_mode(False), torch.set_grad_enabled(backward), torch.autocast(device.type, enabled=False):
        with torch.device("meta"):  # leaves the caller's random numbers alone
            stack = ResidualStack(config, inputs=1)
        weights = {name: draw(*one.shape) / one[0].numel() ** 0.5 for name, one in stack.state_dict().items()}
        stack.load_state_dict(weights, assign=True)
        samples, results = FRAMES * config.hop_length, []
        signal, mel, seed = draw(2, samples, 1), draw(2, FRAMES, config.num_mel_bins), draw(2, samples, widths[2])
        for stack.fused in (False, True):
            skips = stack.skips(signal, stack.upsampler(mel, timeline := Timeline(config.hop_length)), timeline)
            gradients = (
                torch.autograd.grad(skips, list(stack.parameters()), seed, allow_unused=True) if backward else ()
            )
            results.append([skips.detach(), *(gradient for gradient in gradients if gradient is not None)])
    return [float((fused - plain).norm() / plain.norm()) for plain, fused in zip(*results, strict=True)]


@functools.cache
def matches(device: torch.device, widths: tuple[int, int, int], causal: bool, backward: bool) -> bool:
    if not (good := all(error < TOLERANCE for error in errors(device, widths, causal, backward))):
        warnings.warn(f"Triton's kernels for {widths} channels are wrong on {device}; using plain torch", stacklevel=1)
    return good
