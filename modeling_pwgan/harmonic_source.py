"""A source that already sounds like the mel: filtered pulses and noise, then passes that match each band."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .configuration_pwgan import PWGanConfig
from .convolution import convolve
from .layers import ConvNeXtBlock, Dense, full_precision
from .phase_network import PhaseNetwork, PhaseSteps
from .phase_tracking import rotated, track
from .spectral import Spectral
from .timeline import Timeline

LN10 = math.log(10)
SILENCE = -7.0  # log10 magnitude; anything quieter is rendered at this level
MAX_OVERSHOOT = 2.0  # natural log: no pass raises a band further above its aim
LOWEST_PITCH, PITCH_CLASSES, CLASSES_PER_OCTAVE = 50.0, 240, 48


def describe(mel: Tensor) -> Tensor:
    """Each frame's shape apart from its level, then the level. `mel` is log10 magnitude."""
    mel = mel.clamp_min(SILENCE + 1)
    level = mel.mean(2, keepdim=True)
    return torch.cat([(mel - level) * 1.5, level + 3], 2)


def pitch_classes(device: torch.device) -> Tensor:
    """log2 Hz of the pitch head's outputs."""
    classes = torch.arange(PITCH_CLASSES, device=device, dtype=torch.float32)
    return classes / CLASSES_PER_OCTAVE + math.log2(LOWEST_PITCH)


def pitch_of(logits: Tensor) -> Tensor:
    """Hz, as a weighted mean around the best class."""
    far = (torch.arange(PITCH_CLASSES, device=logits.device) - logits.argmax(2, keepdim=True)).abs() > 4
    octaves = (logits.masked_fill(far, -1e9).softmax(2) * pitch_classes(logits.device)).sum(2, keepdim=True)
    return (octaves * math.log(2)).exp()


def pulse_train(f0: Tensor, sampling_rate: int, timeline: Timeline) -> Tensor:
    """F0 [batch, frames, 1] -> band-limited pulses with a flat spectrum, [batch, samples, 1]."""
    hop, wide = timeline.hop, timeline.pad(f0, 0, 1, "replicate").clamp_min(1)
    step, slope = wide[:, :-1] / sampling_rate, (wide[:, 1:] - wide[:, :-1]) / (sampling_rate * hop)
    # Only each frame's first phase needs float64; float32 is exact enough within a frame.
    start = timeline.phase_before(step.double() * hop + slope.double() * (hop * (hop - 1) / 2))
    t = torch.arange(hop, device=f0.device, dtype=torch.float32)
    cycles = (start - start.floor()).float() + timeline.first_phase + (step + slope * (t / 2)) * (t + 1)
    angle, step = (cycles - cycles.round()) * math.pi, step + slope * t
    distance = (angle / step).abs() + 1e-6
    pulses = distance.sin() / distance * angle.cos().square() * step.rsqrt()
    return pulses.reshape(timeline.batch_of(f0), -1, 1)


class FrameNetwork(nn.Module):
    """ConvNeXt blocks at the frame rate, with an output that starts at zero."""

    def __init__(self, inputs: int, width: int, dilations: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.first = Dense(inputs, width)
        self.blocks = nn.ModuleList(ConvNeXtBlock(width, 2 * width, 5, dilation) for dilation in dilations)
        self.norm, self.last = nn.LayerNorm(width), Dense(width, outputs)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, x: Tensor, timeline: Timeline) -> Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = block(x, timeline)
        return self.last(self.norm(x)).float()


class PitchHead(nn.Module):
    """F0 from the mel alone, for callers that have none. It is never zero: voicing comes from the mel."""

    def __init__(self, config: PWGanConfig) -> None:
        super().__init__()
        self.network = FrameNetwork(
            config.num_mel_bins + 1, config.pitch_channels, config.pitch_dilations, PITCH_CLASSES
        )

    def logits(self, mel: Tensor, timeline: Timeline) -> Tensor:
        return self.network(describe(mel), timeline)

    def forward(self, mel: Tensor, timeline: Timeline) -> Tensor:
        """log10 magnitude [batch, frames, mels] -> Hz [batch, frames, 1]."""
        return pitch_of(self.logits(mel, timeline))


class HarmonicSource(nn.Module):
    def __init__(self, config: PWGanConfig) -> None:
        super().__init__()
        self.spectral, mels = Spectral.of(config), config.num_mel_bins
        self.outputs = [self.spectral.bins] * 3 + [mels] * 2
        self.phase_network = PhaseNetwork(config) if config.phase_bins else None
        self.network = FrameNetwork(2 * mels + 2, config.source_channels, config.source_dilations, sum(self.outputs))
        # For each pass and band: momentum, reflection and strength, as offsets from fast Griffin-Lim's.
        self.tuning = nn.Parameter(torch.zeros(config.source_passes, 3, mels))
        self.fused: bool | None = None  # as in `ResidualStack`

    def _log_mel(self, spectrum: Tensor) -> Tensor:
        """Natural log of the mel's magnitude."""
        log_energy = (self.spectral.mel_energy(spectrum, 1e-14) + 1e-20).log()
        return log_energy if self.spectral.power == 1 else log_energy / 2

    def _to_bins(self, bands: Tensor) -> Tensor:
        return convolve(bands, self.spectral.constants(bands.device).spread)

    def _coefficients(self) -> list[tuple[Tensor, ...]]:
        """For each pass: the weights of what is heard, of what was heard before, of what was asked; its strength."""
        momentum, reflection, strength = (3 * self.tuning.float()).unbind(1)
        passes = torch.arange(len(momentum), device=momentum.device)[:, None]
        momentum = self._to_bins(((momentum + 0.9) * (passes > 1))[None])[0]
        reflection = self._to_bins((reflection + 0.25 * (passes < len(passes) - 1).float())[None])[0]
        return list(zip(1 + momentum + reflection, -momentum, -reflection, 1 + strength, strict=True))

    def _draft(self, mel: Tensor, f0: Tensor, noise: Tensor, timeline: Timeline) -> tuple[Tensor, Tensor]:
        """The filtered excitation's spectrum; and the log-mel to aim for, beside how firmly to aim for it."""
        start = timeline.lag
        pulses = pulse_train(f0, self.spectral.sampling_rate, timeline)
        both = self.spectral.stft(torch.cat([pulses, timeline.align(noise, start)]), timeline)
        excitation, lag = both.reshape(2, timeline.batch_of(mel), -1, 2, self.spectral.bins), timeline.lag
        mel, f0 = timeline.align(mel, start), timeline.align(f0, start).clamp_min(1)
        with full_precision(mel):
            comb = (self._log_mel(excitation[0]) / LN10).clamp_min(-3) + 0.7
        controls = self.network(torch.cat([describe(mel), comb, (f0 / 250).log() / math.log(2)], 2), timeline)
        gain, angle, breath_gain, detail, trust = controls.split(self.outputs, 2)
        mel, voiced, breath = (timeline.align(x, lag) for x in (mel, excitation[0], excitation[1]))
        with full_precision(mel):
            envelope = self._to_bins(mel * LN10) + self.spectral.constants(mel.device).roll_off
        gain = (envelope + gain.clamp(max=8)).exp()
        spectrum = rotated(voiced, gain * angle.cos(), gain * angle.sin())
        spectrum = torch.addcmul(spectrum, breath, (envelope + (breath_gain - 1.5).clamp(max=8)).exp()[:, :, None])
        # `detail` restores what an acoustic model smooths away.
        restored = timeline.extras["restored_mel"] = mel + 2 * detail.sigmoid() - 1
        return spectrum, torch.cat([restored * LN10, (trust + 3).sigmoid()], 2)

    def _match(
        self, spectrum: Tensor, aim: Tensor, timeline: Timeline, after_first: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Scale each band to the aim, listen to the result, and repeat, with momentum."""
        with full_precision(aim):
            coefficients, mels = timeline.once(self, self._coefficients), self.spectral.num_mel_bins
            lag_of_pass = timeline.delay_of(self.spectral.round_trip_frames)
            past = lag_of_pass * (len(coefficients) - 1)
            target, trust = timeline.with_past(aim, past).split(mels, 2)
            heard = spectrum
            for index, (of_heard, of_before, of_asked, strength) in enumerate(coefficients):
                frames = slice(past - index * lag_of_pass, -index * lag_of_pass or None)
                if index:
                    lag, carried = timeline.lag, torch.addcmul(spectrum * of_asked, heard, of_before)
                    heard = self.spectral.stft(self.spectral.istft(spectrum, timeline), timeline)
                    spectrum = torch.addcmul(timeline.align(carried, lag), heard, of_heard)
                gap = target[:, frames] - self._log_mel(spectrum)
                gain = gap * strength * trust[:, frames] if index else gap * strength
                # Strengths are learnt on small gaps, and some are negative: next to digital silence they would diverge.
                gain = torch.minimum(gain, (gap + MAX_OVERSHOOT).relu())
                spectrum = spectrum * self._to_bins(gain).exp()[:, :, None]
                if after_first and not index:
                    spectrum = after_first(spectrum)
            return self.spectral.istft(spectrum, timeline)

    def phase_steps(self, mel: Tensor, f0: Tensor, timeline: Timeline) -> PhaseSteps:
        assert self.phase_network is not None
        return self.phase_network(mel.clamp(SILENCE, -SILENCE), f0, timeline)

    def forward(self, mel: Tensor, f0: Tensor, lead: Tensor | None, noise: Tensor, timeline: Timeline) -> Tensor:
        """log10 magnitude [batch, frames, mels], Hz [batch, frames, 1], noise [batch, samples, 1] -> a waveform.

        `lead`, shaped as `f0`, is how far F0 overrules the mel's own pitch in the tracked bins.
        """
        start, (spectrum, aim) = timeline.lag, self._draft(mel.clamp(SILENCE, -SILENCE), f0, noise, timeline)
        if self.phase_network is None:
            return self._match(spectrum, aim, timeline)
        drafted, timeline.lag = timeline.lag, start
        with torch.set_grad_enabled(mel.requires_grad):  # its weights have a loss of their own
            steps = self.phase_steps(mel, f0, timeline)
        predicted, timeline.lag = timeline.lag, max(drafted, timeline.lag)
        steps = PhaseSteps(*(timeline.align(part, predicted) for part in steps))
        spectrum, aim = timeline.align(spectrum, drafted), timeline.align(aim, drafted)
        f0, lead = timeline.align(f0, start).clamp_min(1), None if lead is None else timeline.align(lead, start)
        return self._match(
            spectrum, aim, timeline, lambda draft: track(steps, draft, f0, lead, self.spectral, timeline, self.fused)
        )


def level_of(mel: Tensor, timeline: Timeline) -> Tensor:
    """A rough amplitude for each sample, from log10 magnitude: linear between the frames' centres."""
    level = timeline.pad((mel * (2 * LN10)).exp().mean(2, keepdim=True).sqrt() * 2 + 1e-7, 0, 1, "replicate")
    t = torch.arange(timeline.hop, device=mel.device, dtype=torch.float32) / timeline.hop
    return (level[:, :-1] * (1 - t) + level[:, 1:] * t).reshape(timeline.batch_of(mel), -1, 1) + 1e-9
