"""What the mel says about the phase of its lowest bins, where it shows each harmonic and the beats between them.

A spectrogram fixes how the phase changes from frame to frame and from bin to bin. The relation is local and the
same at every frequency, so a small image network learns it from recordings in minutes.
"""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_pwgan import PWGanConfig
from .convolution import convolve, convolve_image
from .layers import Dense, full_precision, gelu
from .spectral import Spectral
from .timeline import Timeline

FIRST_TAPS, TAPS, RIDGE = 5, 3, 1e-2


class PhaseSteps(NamedTuple):
    """Axis 2 holds the step from the frame before, then the step from the bin below: [batch, frames, 2, bins]."""

    cos: Tensor  # with `sin`, a vector of any length; the angle leaves out what a tone at the bin's centre would turn
    sin: Tensor
    log_certainty: Tensor
    log_magnitude: Tensor  # [batch, frames, bins]


@functools.cache
def _to_bins(spectral: Spectral, bins: int, device: torch.device) -> Tensor:
    """[2 * bins, mels]: a smooth guess at each bin's energy, then a sharp one that may be negative."""
    with torch.inference_mode(False):
        constants = spectral.constants(torch.device("cpu"))
        area = (bank := constants.bank.double()).sum(1).clamp_min(1e-20)
        bank = bank / area[:, None]
        sharp = torch.linalg.solve(bank @ bank.t() + RIDGE**2 * torch.eye(len(bank), dtype=torch.float32), bank).t()
        return (torch.cat([constants.spread[:bins], sharp[:bins]]) * (area > 1e-20) / area).to(device, torch.float32)


class ImageConv(nn.Linear):
    """Over frames and bins, [batch, frames, bins, channels]. The weight is a matrix, so that Muon takes it."""

    def __init__(self, inputs: int, outputs: int, taps: int, dilation: int = 1) -> None:
        super().__init__(taps * taps * inputs, outputs)
        self.taps, self.dilation = taps, dilation

    def forward(self, x: Tensor, timeline: Timeline) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The result, and `x` in line with it."""
        kernel = timeline.once(self, lambda: self.weight.unflatten(1, (self.taps, self.taps, -1)).permute(0, 3, 1, 2))
        wide, x = timeline.around(x, reach := self.taps // 2 * self.dilation, reach)
        return convolve_image(wide, kernel, self.bias, self.dilation), x


class PhaseNetwork(nn.Module):
    def __init__(self, config: PWGanConfig) -> None:
        super().__init__()
        self.spectral, self.bins, width = Spectral.of(config), config.phase_bins, config.phase_channels
        self.first, self.place = ImageConv(5, width, FIRST_TAPS), nn.Parameter(torch.zeros(self.bins, width))
        self.convs = nn.ModuleList(ImageConv(width, width, TAPS, dilation) for dilation in config.phase_dilations)
        self.mixes = nn.ModuleList(Dense(width, width) for _ in config.phase_dilations)
        self.last = Dense(width, 7)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def _describe(self, mel: Tensor, timeline: Timeline) -> tuple[Tensor, Tensor]:
        """Both guesses as natural logs of magnitude, relative to their surroundings; and the smooth one as it is."""
        power, lag = self.spectral.power, timeline.lag
        with full_precision(mel):
            energy = (mel * (power * math.log(10))).exp()
            smooth, sharp = convolve(energy, _to_bins(self.spectral, self.bins, mel.device)).split(self.bins, 2)
        guesses = (torch.stack([smooth, torch.maximum(sharp, smooth * 0.03**power)], 3) + 1e-20).log() / power
        wide = timeline.pad(guesses[..., 0], 2, 2, "replicate")
        level = F.avg_pool2d(wide[:, None], 5, 1, (0, 2), count_include_pad=False)[:, 0, :, :, None]
        guesses = timeline.align(guesses, lag)
        return guesses - level, guesses[..., 0]

    def _harmonics(self, f0: Tensor) -> Tensor:
        """Where F0 puts the harmonics, which a smoothed mel no longer shows precisely."""
        spacing = f0.clamp_min(1) * (self.spectral.n_fft / self.spectral.sampling_rate)  # bins
        angle = torch.arange(self.bins, device=f0.device, dtype=torch.float32) * (2 * math.pi) / spacing
        return torch.stack([angle.cos(), angle.sin() * spacing / 4, (spacing / 4).log().expand_as(angle)], 3)

    def forward(self, mel: Tensor, f0: Tensor, timeline: Timeline) -> PhaseSteps:
        """From log10 magnitude, [batch, frames, mels], and Hz, [batch, frames, 1]."""
        lag, (x, smooth) = timeline.lag, self._describe(mel, timeline)
        x = torch.cat([x, self._harmonics(timeline.align(f0, lag))], 3)
        start, x = timeline.lag, self.first(x, timeline)[0] + self.place
        rows, width = (timeline.batch_of(x), -1), int(x.shape[3])
        for conv, mix in zip(self.convs, self.mixes, strict=True):
            y, x = conv(x, timeline)
            x = x + mix(gelu(y).reshape(*rows, width)).reshape(*rows, self.bins, width)
        outputs = self.last(x.reshape(*rows, width)).float().reshape(*rows, self.bins, 7).transpose(2, 3)
        cos, sin, certainty, gain = outputs.contiguous().split([2, 2, 2, 1], 2)
        return PhaseSteps(
            cos + 1, sin, (3 * certainty).clamp(-6, 9), timeline.align(smooth, start) + gain[:, :, 0].clamp(max=4)
        )
