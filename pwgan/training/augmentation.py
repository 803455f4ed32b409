"""From crops to a batch, on the training device: other levels, tones and pitches, and smoother mels."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_pwgan.harmonic_source import pulse_train
from modeling_pwgan.spectral import Spectral
from modeling_pwgan.timeline import Timeline

from .config import AugmentConfig
from .crops import Crops

LOWEST_NOTE, HIGHEST_NOTE = 56.0, 1500.0


class Batch(NamedTuple):
    mel: Tensor  # the generator's input, with any context frames
    true_mel: Tensor  # the recording's own, without context
    f0: Tensor
    wave: Tensor


def _between(low: float, high: float, like: Tensor, dims: int = 2) -> Tensor:
    """One random amount for each row."""
    return torch.rand(len(like), *[1] * (dims - 1), device=like.device) * (high - low) + low


def _chosen(share: float, like: Tensor, dims: int = 2) -> Tensor:
    return _between(0, 1, like, dims) < share


def retone(wave: Tensor, peak: Tensor, share: float) -> Tensor:
    """A random spectral tilt, at a random level whatever the recording's was."""
    tilted = wave - _between(-0.5, 0.8, wave) * F.pad(wave, (1, -1))
    gain = 10 ** _between(-1.3, 0.1, wave) / peak[:, None].clamp_min(1e-4)
    return torch.where(_chosen(share, wave), tilted * gain, wave)


def synthetic_notes(wave: Tensor, spectral: Spectral) -> tuple[Tensor, Tensor]:
    """Each row's envelope sung at a random pitch, since recordings do not span the range. Returns wave and F0."""
    timeline, device, rate = Timeline(spectral.hop_length), wave.device, spectral.sampling_rate
    seconds = torch.arange(wave.shape[1] // spectral.hop_length, device=device) * (spectral.hop_length / rate)
    vibrato = torch.sin(2 * math.pi * (_between(4, 7.5, wave) * seconds + _between(0, 1, wave)))
    octaves = vibrato * _between(-0.04, 0.08, wave).clamp_min(0) + _between(-1, 1, wave) ** 5 * (
        seconds - seconds.mean()
    )
    f0 = (LOWEST_NOTE * (HIGHEST_NOTE / LOWEST_NOTE) ** (_between(0, 1, wave) ** 1.8) * octaves.exp2()).clamp(52, 1540)
    timeline.first_phase = _between(0, 1, wave, 3)
    pulses = pulse_train(f0[..., None], rate, timeline)
    excitation = spectral.stft(pulses + torch.randn_like(pulses) * 10 ** _between(-4, -0.6, wave, 3), timeline)

    hz, width = torch.linspace(0, rate / 2, spectral.bins, device=device), 2 * round(250 * spectral.n_fft / rate) + 1
    power = spectral.stft(wave[..., None], timeline).square().sum(2)
    power = torch.lerp(power, power.mean(1, keepdim=True), _chosen(0.6, wave, 3).float())  # held, or as it moved
    envelope = (F.avg_pool1d(power, width, 1, width // 2, count_include_pad=False) + 1e-14) ** _between(
        0.2, 0.55, wave, 3
    )
    plain = (1 + hz / f0[..., None]) ** _between(-2.5, -0.3, wave, 3)
    envelope = torch.where(_chosen(0.3, wave, 3), plain, envelope)
    cutoff = f0[..., None] * 1.6 * 300 ** _between(0, 1, wave, 3)
    envelope = (
        envelope
        * (torch.sigmoid((cutoff - hz) / 60) + 1e-5)
        * (hz / f0[..., None]).clamp_max(1) ** _between(0, 3, wave, 3)
    )
    knots = torch.randn(len(wave), 1, 64, device=device).cumsum(2) * _between(-0.5, 1.5, wave, 3).clamp_min(0)
    angle = F.interpolate(knots, spectral.bins, mode="linear") + _between(0, 2 * math.pi, wave, 3)
    shaped = torch.complex(*excitation.unbind(2)) * torch.polar(envelope, angle.expand_as(envelope))
    sung = spectral.istft(torch.view_as_real(shaped).transpose(2, 3), timeline)[..., 0]
    return sung * 10 ** _between(-2.2, -0.5, wave) / sung.std(1, keepdim=True).clamp_min(1e-12), f0


def blur(mel: Tensor, share: float, to_log10: float) -> Tensor:
    """Cascades of three-tap averages over time and over bands, each row by its own amounts, and a little noise."""

    def towards_neighbours(x: Tensor, amount: Tensor) -> Tensor:
        wide = F.pad(x, (1, 1), mode="replicate")
        return torch.lerp(x, (wide[..., :-2] + wide[..., 2:]) / 2, amount)

    def smooth(x: Tensor, rounds: int, most: float) -> Tensor:
        amount, total = _between(-0.25, most, mel, 3).clamp_min(0), torch.zeros_like(mel[:, :1, :1])
        for _ in range(rounds):
            total += (step := amount * _between(0.5, 1.2, mel, 3))
            x = towards_neighbours(x, step)
        # A network keeps coarse detail whole and loses the finest, which averages alone do not imitate.
        return towards_neighbours(x, -total * _between(-1, 1.3, mel, 3).clamp(0, 1))

    soft = smooth(smooth(mel, 2, 0.5).mT, 6, 0.6).mT
    soft = soft + torch.randn_like(mel) * (_between(-0.05, 0.05, mel, 3).clamp_min(0) / to_log10)
    return torch.where(_chosen(share, mel, 3), soft, mel)


@torch.no_grad()
def make_batch(crops: Crops, config: AugmentConfig, spectral: Spectral, margin: int, context: int) -> Batch:
    (wave, mel, f0, peak), hop = crops, spectral.hop_length
    fresh = mel.numel() == 0
    if fresh and config.tone:
        wave = retone(wave, peak, config.tone)
    if (
        fresh
        and config.synthetic
        and f0.numel()
        and len(rows := (torch.rand(len(wave)) < config.synthetic).nonzero()[:, 0])
    ):
        wave[rows], f0[rows] = synthetic_notes(wave[rows], spectral)
    own = spectral.log_mel(wave)
    mel = own[:, margin - context : context - margin] if fresh else mel
    if config.blur:
        mel = blur(mel, config.blur, spectral.to_log10)
    return Batch(mel, own[:, margin:-margin], f0[:, margin:-margin], wave[:, margin * hop : -margin * hop])
