"""Parallel WaveGAN's generator (Yamamoto et al., 2020), from noise or from a harmonic source."""

import numpy as np
import torch
from torch import Tensor, nn

from .configuration_pwgan import PWGanConfig
from .generator_vocoder import Generator
from .harmonic_source import SILENCE, HarmonicSource, PitchHead, level_of
from .phase_tracking import detuning
from .residual_stack import ResidualStack
from .spectral import Spectral
from .timeline import Timeline

STACK_TILE_SAMPLES = 6144  # a multiple of Toom-Cook's six outputs at a dilation of 512
PITCH_TILE_FRAMES = 512  # larger pieces of ever different lengths fragment the heap over a corpus


class PWGanGenerator(Generator):
    """With `source="noise"` the residual stack makes the waveform; with `"harmonic"` it corrects a draft."""

    config: PWGanConfig
    uses_noise = True

    def __init__(self, config: PWGanConfig) -> None:
        super().__init__(config)
        self.uses_f0 = config.source == "harmonic"
        self.stack = ResidualStack(config, inputs=2 if self.uses_f0 else 1) if config.layers else None
        self.tile_frames = max(8, STACK_TILE_SAMPLES // config.hop_length) if config.layers else 512
        if self.uses_f0:
            self.pitch_head, self.source = PitchHead(config), HarmonicSource(config)
            self.to_log10, self.tile_frames = Spectral.of(config).to_log10, max(self.tile_frames, 128)
            if self.stack is not None:
                nn.init.zeros_(self.stack.last.weight)

    def render(self, mel: Tensor, f0: Tensor | None, noise: Tensor, timeline: Timeline) -> Tensor:
        noise = noise[..., None]
        if not self.uses_f0:
            assert self.stack is not None
            return self.stack(noise, self.normalize(mel), timeline).flatten(1)
        lead, tracks = None, self.config.phase_bins > 0
        if f0 is None or timeline.f0_has_gaps or (tracks and not timeline.f0_is_own):
            pitch = own = self.pitch_head(mel * self.to_log10, timeline)
            if f0 is not None:
                given = timeline.align(f0[..., None], 0)
                pitch = torch.where(given > 0, given, own)
                lead = detuning(pitch, own, timeline) if tracks else None
            mel, noise = timeline.align(mel, 0), timeline.align(noise, 0)
        else:
            pitch = f0[..., None]
        lag, draft = timeline.lag, self.source(mel * self.to_log10, pitch, lead, noise, timeline)
        if self.stack is None:
            return draft.flatten(1)
        return self._corrected(draft, timeline.align(mel, lag), timeline.align(noise, lag), timeline).flatten(1)

    def _corrected(self, draft: Tensor, mel: Tensor, noise: Tensor, timeline: Timeline) -> Tensor:
        """The stack works at each frame's own level, so that quiet passages stay quiet."""
        assert self.stack is not None
        lag, level = timeline.lag, level_of((mel * self.to_log10).clamp(SILENCE, -SILENCE), timeline)
        draft, mel, noise = (timeline.align(x, lag) for x in (draft, mel, noise))
        lag, correction = timeline.lag, self.stack(torch.cat([draft / level, noise], 2), self.normalize(mel), timeline)
        return timeline.align(draft, lag) + correction * timeline.align(level, lag) * 0.1

    @torch.no_grad()
    def estimate_f0(self, input_features: Tensor | np.ndarray) -> Tensor:
        """The pitch head's Hz for each frame of a raw log-mel, [frames, mels] or [batch, frames, mels]."""
        if not self.uses_f0:
            raise ValueError("only a model with source='harmonic' has a pitch head")
        mel, context, size = self._as_tensor(input_features), 2 * sum(self.config.pitch_dilations), PITCH_TILE_FRAMES
        rows, pieces = self._checked_mel(mel[None] if mel.dim() == 2 else mel, True) * self.to_log10, []
        for start in range(0, rows.shape[1], size):
            first = max(0, start - context)
            pitch = self.pitch_head(rows[:, first : start + size + context], Timeline(self.config.hop_length))
            pieces.append(pitch[:, start - first :][:, :size, 0])
        return torch.cat(pieces, 1).reshape(mel.shape[:-1])
