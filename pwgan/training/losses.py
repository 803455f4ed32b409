"""The loss terms. Waveforms are [batch, samples]."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_pwgan.harmonic_source import pitch_classes
from modeling_pwgan.phase_network import PhaseSteps
from modeling_pwgan.phase_tracking import centre_advance
from modeling_pwgan.spectral import Spectral
from modeling_pwgan.timeline import Timeline

from .config import LossConfig

type LayerOutputs = list[list[Tensor]]


def power_spectrum(wave: Tensor, n_fft: int, hop: int, window: int) -> Tensor:
    """[batch, frames, bins], centred. A crop shorter than half the FFT cannot be reflected, so it gets zeros."""
    hann, edge = torch.hann_window(window, device=wave.device), "reflect" if wave.shape[1] > n_fft // 2 else "constant"
    spectrum = torch.stft(wave, n_fft, hop, window, hann, pad_mode=edge, return_complex=True)
    real, imaginary = torch.view_as_real(spectrum.mT).unbind(3)
    return torch.addcmul(real * real, imaginary, imaginary)


def stft_loss(fake: Tensor, real: Tensor, resolutions: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Spectral convergence and log-magnitude distance, each a mean over the resolutions."""
    terms = []
    for sizes in resolutions:
        ours, theirs = (power_spectrum(wave, *sizes).clamp_min(1e-7).sqrt() for wave in (fake, real))
        terms.append(torch.stack([(ours - theirs).norm() / theirs.norm(), (ours / theirs).log().abs().mean()]))
    convergence, magnitude = torch.stack(terms).mean(0)
    return convergence, magnitude


def stft_distance(fake: np.ndarray, real: np.ndarray) -> float:
    """The recipe's STFT loss between two clips, as a score."""
    terms = stft_loss(torch.from_numpy(fake)[None], torch.from_numpy(real)[None], LossConfig().stft_resolutions)
    return float(torch.add(*terms))


def mel_loss(fake: Tensor, real: Tensor, spectral: Spectral) -> Tensor:
    """Mean distance of the log-mels, in natural logs unless the definition says otherwise."""
    bank = spectral.constants(fake.device).bank

    def log_mel(wave: Tensor) -> Tensor:
        power = power_spectrum(wave, spectral.n_fft, spectral.hop_length, spectral.win_length)
        energy = power.clamp_min(1e-10) ** (spectral.power / 2)
        return (energy @ bank.t()).clamp_min(spectral.mel_floor).log() / math.log(spectral.log_base)

    return F.l1_loss(log_mel(fake), log_mel(real))


def loss_spectral(spectral: Spectral, config: LossConfig) -> Spectral:
    """The mel of `mel_loss`: the model's, over the whole band and in natural logs, unless the settings differ."""
    usual: dict[str, Any] = {"log_base": math.e, "power": 1, "fmin": 0.0, "fmax": spectral.sampling_rate / 2}
    given = {key: math.e if value == "e" else value for key, value in config.mel_features.items()}
    usual.update(given)
    return dataclasses.replace(spectral, **usual)


def _size(milliseconds: float, rate: int) -> int:
    """The nearest FFT size that is two or three times a power of two."""
    target = milliseconds * rate / 1000
    return min((factor << shift for factor in (2, 3) for shift in range(3, 14)), key=lambda size: abs(size - target))


def harmonics_loss(fake: Tensor, real: Tensor, rate: int) -> Tensor:
    """A mel fine enough to show each harmonic and the gap beside it."""
    size = _size(85, rate)
    return mel_loss(
        fake, real, Spectral(rate, size, size // 8, size, 160, 0, rate / 2, log_base=math.e, mel_floor=1e-5)
    )


def onsets_loss(fake: Tensor, real: Tensor, rate: int) -> Tensor:
    """Wide bands at a fine time step, which show attacks and single glottal pulses."""
    size = _size(5.3, rate)
    ours, theirs = (F.avg_pool1d(power_spectrum(wave, size, size // 4, size), 8) + 1e-9 for wave in (fake, real))
    return (ours / theirs).log().abs().mean() / 2


def loudness_loss(fake: Tensor, real: Tensor, rate: int, excess: float) -> Tensor:
    """Errors in each band's compressed power, beyond what the band itself masks. Expects levelled waveforms."""
    size = _size(32, rate)
    bank = Spectral(rate, size, size // 4, size, 96, 10, rate / 2, "htk").constants(fake.device).bank.t()
    ours, theirs = ((power_spectrum(wave, size, size // 4, size) @ bank + 1e-5) ** 0.23 for wave in (fake, real))
    heard = F.relu((ours - theirs).abs() - 0.1 * torch.minimum(ours, theirs).detach())
    heard = heard * torch.where(ours > theirs, excess, 1.0)
    return (heard.square().mean(2) + 1e-8).sqrt().mean()


def pitch_loss(logits: Tensor, f0: Tensor) -> Tensor:
    """Cross-entropy against a bump 24 cents wide around the label."""
    target = (-(((f0.log2()[..., None] - pitch_classes(f0.device)) / 0.02) ** 2) / 2).softmax(2)
    return F.cross_entropy(logits.flatten(0, 1), target.flatten(0, 1))


def true_steps(wave: Tensor, spectral: Spectral, bins: int) -> tuple[Tensor, Tensor]:
    """What `PhaseSteps` predicts: complex products of neighbours, whose angles are the steps; and the magnitudes."""
    spectrum = torch.complex(*spectral.stft(wave[..., None], Timeline(spectral.hop_length))[..., :bins].unbind(2))
    before = F.pad(spectrum, (0, 0, 1, -1)) * (1j * centre_advance(spectral, bins, wave.device)).exp()
    return spectrum[:, :, None] * torch.stack([before, -F.pad(spectrum, (1, -1))], 2).conj(), spectrum.abs()


def phase_loss(steps: PhaseSteps, real: Tensor, spectral: Spectral, edge_frames: int) -> Tensor:
    """How unlikely the recording's phase steps are under wrapped Cauchy distributions, plus its magnitudes' error."""
    true, magnitude = true_steps(real, spectral, steps.cos.shape[3])
    weight = true.abs() ** 0.25
    weight, true = weight / (weight.mean((1, 2, 3), keepdim=True) + 1e-12), true.sgn()
    scale, certainty = (steps.cos.square() + steps.sin.square() + 1e-8).rsqrt(), steps.log_certainty.exp()
    error = ((steps.cos * scale - true.real).square() + (steps.sin * scale - true.imag).square()) / 2
    surprise = (certainty * error).log1p() - (2 * certainty).log1p() / 2
    gap = (steps.log_magnitude - (magnitude + 1e-7).log()).abs()
    return (weight * (surprise + gap[:, :, None] * 2))[:, edge_frames : -edge_frames or None].mean()


def _combined(terms: list[Tensor], average: bool) -> Tensor:
    return torch.stack(terms).sum() / (len(terms) if average else 1)


def generator_adversarial_loss(fake: LayerOutputs, config: LossConfig) -> Tensor:
    shortfalls = [1 - layers[-1].float() for layers in fake]
    terms = [(F.relu(gap) if config.adversarial_kind == "hinge" else gap.square()).mean() for gap in shortfalls]
    return _combined(terms, config.average_critics)


def discriminator_loss(fake: LayerOutputs, real: LayerOutputs, config: LossConfig) -> tuple[Tensor, Tensor]:
    """Its loss on real audio, and on generated audio."""
    scores = [layers[-1].float() for layers in fake]
    terms = [(F.relu(1 + score) if config.adversarial_kind == "hinge" else score.square()).mean() for score in scores]
    return generator_adversarial_loss(real, config), _combined(terms, config.average_critics)


def feature_matching_loss(fake: LayerOutputs, real: LayerOutputs, config: LossConfig) -> Tensor:
    terms = []
    for ours, theirs in zip(fake, real, strict=True):
        pairs = list(zip(ours, theirs, strict=True))[: None if config.match_scores else -1]
        terms.append(
            _combined([F.l1_loss(a.float(), b.detach().float()) for a, b in pairs], config.match_average_layers)
        )
    return _combined(terms, config.match_average_critics)
