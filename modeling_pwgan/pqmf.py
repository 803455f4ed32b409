"""The pseudo-quadrature mirror filter bank that splits a waveform into bands and joins them again."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import polyphase_kernel, upsample
from .timeline import Timeline

type Design = tuple[int, int, float, float]  # bands, taps, cutoff, Kaiser beta


@functools.lru_cache(32)
def _analysis_filters(design: Design, device: torch.device) -> Tensor:
    """[bands, 1, taps + 1]. The synthesis filters are these, reversed."""
    bands, taps, cutoff, beta = design
    with torch.inference_mode(False):
        t, band = torch.arange(taps + 1, dtype=torch.float64) - taps / 2, torch.arange(bands)[:, None]
        prototype = cutoff * torch.sinc(cutoff * t) * torch.kaiser_window(taps + 1, False, beta, dtype=torch.float64)
        carrier = torch.cos((2 * band + 1) * t * math.pi / (2 * bands) + (1 - band % 2 * 2.0).double() * math.pi / 4)
        return (2 * prototype * carrier)[:, None].to(device, torch.float32)


def split_bands(wave: Tensor, design: Design) -> Tensor:
    """[batch, samples] -> [batch, bands, samples / bands]."""
    split = F.conv1d(wave[:, None], _analysis_filters(design, wave.device), stride=design[0], padding=design[1] // 2)
    return split[..., : wave.shape[1] // design[0]]


def join_bands(bands: Tensor, design: Design, timeline: Timeline) -> Tensor:
    """[batch, steps, bands] -> [batch, samples]."""
    count = design[0]
    kernel = timeline.once(design, lambda: polyphase_kernel(_analysis_filters(design, bands.device) * count, count))
    return upsample(bands, timeline, kernel, count, design[1] // 2).flatten(1)
