"""From the steps that the phase network predicts to a spectrum, one frame after another.

Each bin moves on by its own step in time, then takes a vote among the bins around it. Unlike matching passes,
which work on all frames at once, this cannot leave two stretches of one harmonic out of phase with each other.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .gpu import kernels_for
from .phase_network import PhaseSteps
from .spectral import Spectral
from .timeline import Timeline

CROSSFADE_BINS = 4
IGNORED_CENTS, FOLLOWED_CENTS, FARTHEST_CENTS, DETUNING_FRAMES = 8.0, 16.0, 100.0, 20


def centre_advance(spectral: Spectral, bins: int, device: torch.device) -> Tensor:
    """Radians that a tone at each bin's centre turns in one hop."""
    turns = torch.arange(bins, device=device) * spectral.hop_length % spectral.n_fft
    return turns.float() * (2 * math.pi / spectral.n_fft)


def _by_bin(spectral: Spectral, bins: int, device: torch.device) -> tuple[Tensor, ...]:
    """Each bin's turn in a hop, whole and wrapped; the sign of a centred pulse; the tracked share and the rest."""
    index = torch.arange(bins, device=device, dtype=torch.float32)
    whole, share = (
        index * (2 * math.pi * spectral.hop_length / spectral.n_fft),
        (index.flip(0) / CROSSFADE_BINS).clamp(max=1),
    )
    return whole, centre_advance(spectral, bins, device), 1 - index % 2 * 2, share, 1 - share


def detuning(f0: Tensor, own: Tensor, timeline: Timeline) -> Tensor:
    """From 0 where a caller's F0 agrees with the mel's `own`, or is out of its reach, to 1 where it must lead.

    Any two pitch trackers differ from frame to frame, so only an offset that all recent frames share counts.
    """
    cents = (f0 / own).log() * (1200 / math.log(2))
    recent = timeline.pad(cents * (cents.abs() < FARTHEST_CENTS), DETUNING_FRAMES - 1, 0, "replicate")
    offset = -F.max_pool1d(torch.cat([recent, -recent], 2).transpose(1, 2), DETUNING_FRAMES, 1).amin(1)[..., None]
    return ((offset - IGNORED_CENTS) / (FOLLOWED_CENTS - IGNORED_CENTS)).clamp(0, 1)


def _next_frame(phasor: Any, cos: Any, sin: Any, votes: Any, anchor: Any) -> Any:
    """In torch or NumPy. Phasors are [batch, 2, bins], and `votes` is [batch, bins, bins]."""
    swapped = phasor.flip(1) if isinstance(phasor, Tensor) else phasor[:, ::-1]
    phasor = anchor + (phasor * cos + swapped * sin) @ votes
    squares = phasor * phasor
    return phasor / (squares[:, :1] + squares[:, 1:] + 1e-4) ** 0.5


def _loop_in_numpy(step: Callable[..., Any], first: Tensor, *series: Tensor) -> Tensor:
    """As `run_loop`. On so few values, each of torch's operations takes three times as long."""
    value, rows = first.numpy(), zip(*(x.numpy().swapaxes(0, 1) for x in series), strict=True)
    return torch.from_numpy(np.stack([value := step(value, *row) for row in rows], 1))


def rotated(spectrum: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    real, imaginary = spectrum.unbind(2)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], 2)


def track(
    steps: PhaseSteps,
    draft: Tensor,
    f0: Tensor,
    lead: Tensor | None,
    spectral: Spectral,
    timeline: Timeline,
    fused: bool | None,
) -> Tensor:
    """The draft spectrum with its lowest bins replaced. `lead` is `detuning`'s result."""
    bins = int(steps.cos.shape[3])
    centre, centre_turn, sign, share, rest = timeline.once("by_bin", lambda: _by_bin(spectral, bins, draft.device))
    # Gradients through the running phase are mostly noise, so only the magnitudes carry any.
    advance, slope = torch.atan2(steps.sin, steps.cos + 1e-20).detach().unbind(2)  # ONNX's is NaN at (0, 0)
    in_time, in_frequency = steps.log_certainty.detach().exp().unbind(2)
    resistance = (1 + F.avg_pool1d(in_time, 5, 1, 2) / in_frequency / 4).log()
    if lead is not None:  # each harmonic turns at its multiple of F0, apart from its neighbours
        lead, turn = lead.detach(), f0.detach() * (2 * math.pi * spectral.hop_length / spectral.sampling_rate)
        number = (centre / turn).round()
        advance = advance + lead * (number * turn - centre - advance)
        resistance = resistance + 12 * lead * F.pad(number[..., 1:] - number[..., :-1], (1, 0))
    # Phases are taken relative to the slopes' running sum, so that bins that agree have equal phasors.
    profile, distance = slope.cumsum(2), resistance.cumsum(2)
    votes = (-(distance[..., None] - distance[:, :, None]).abs().clamp(max=30)).exp() * in_time[..., None]
    angle = advance + centre_turn + timeline.pad(profile, 1, 0)[:, :-1] - profile
    cos, sin, low = profile.cos() * sign, profile.sin() * sign, draft[..., :bins]
    # The draft has one weak vote, which sets the phase wherever the steps are unsure.
    pull = timeline.pad((low.detach().square().sum(2) + 1e-20).rsqrt(), 0, 0)
    anchor, turn_cos, turn_sin = rotated(low.detach(), cos * pull, -sin * pull), angle.cos()[:, :, None], angle.sin()
    series = turn_cos, torch.stack([-turn_sin, turn_sin], 2), votes, anchor
    if (kernels := kernels_for("fused_tracking", fused, draft)) and bins <= kernels.MAX_BINS:
        timeline.loop = kernels.run_loop
    elif draft.is_cpu and not torch.jit.is_tracing():
        timeline.loop = _loop_in_numpy
    phasors = timeline.scan(_next_frame, torch.zeros_like(anchor[:, 0]), *series)
    magnitude = steps.log_magnitude.exp() * share
    return torch.cat([rotated(phasors, cos * magnitude, sin * magnitude) + low * rest, draft[..., bins:]], 3)
