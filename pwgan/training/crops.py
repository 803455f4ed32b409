"""Batches of random crops. Batch n depends on the seed and n alone, so a resumed run needs no loader state."""

import math
from typing import NamedTuple

import numpy as np
import scipy.fft
import torch
from torch import Tensor

from processing.mel import MelDefinition

from .clips import Clip
from .config import TrainConfig

SILENCE_RATIO, SILENCE_RETRIES = 0.02, 8  # a crop whose peak is under this share of its clip's is silence
SLOWEST, USUAL_SPREAD, FASTEST = 0.58, 0.3, 2.3  # speeds, and the spread of their logarithm


class Crops(NamedTuple):
    wave: Tensor  # [batch, (margin + frames + margin) * hop]
    mel: Tensor  # [batch, context + frames + context, mels]; empty when it is made from the augmented wave
    f0: Tensor  # [batch, margin + frames + margin]; empty without labels
    peak: Tensor  # [batch], of each crop's clip


def _padded(values: np.ndarray, start: int, count: int, fill: float | None) -> np.ndarray:
    """Rows that were read from max(start, 0) on, filled out to `count`. None repeats the edge."""
    if len(values) == count:
        return values
    sides = [(max(0, -start), count - len(values) - max(0, -start))] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values, sides, "edge") if fill is None else np.pad(values, sides, constant_values=fill)


class CropSampler(torch.utils.data.Dataset[Crops]):
    def __init__(
        self, clips: list[Clip], config: TrainConfig, definition: MelDefinition, context: int, fresh_mel: bool
    ) -> None:
        self.clips, self.config, self.definition, self.context, self.fresh_mel = (
            clips,
            config,
            definition,
            context,
            fresh_mel,
        )
        self.size = max(config.batch_size, config.pitch_batch_size if config.loss.pitch else 0, config.phase_batch_size)
        self.margin = context + -(-definition.n_fft // definition.hop_length) // 2 + 1
        self.ends = np.cumsum([clip.frames for clip in clips])
        self._order = -1, np.arange(0)

    def _clip(self, index: int, random: np.random.Generator) -> Clip:
        if self.config.weight_by_length:
            return self.clips[np.searchsorted(self.ends, random.integers(self.ends[-1]), "right")]
        epoch, place = divmod(index, len(self.clips))
        if self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self.config.seed, 0, epoch]).permutation(len(self.clips))
        return self.clips[self._order[1][place]]

    def _crop(self, clip: Clip, random: np.random.Generator) -> tuple[np.ndarray, ...]:
        config, hop, context, speed = self.config, self.definition.hop_length, self.context, 1.0
        frames = config.crop_frames + 2 * self.margin
        samples = frames * hop
        if self.fresh_mel and random.random() < config.augment.speed:
            speed = min(max(math.exp(random.normal(0.1, USUAL_SPREAD)), SLOWEST), FASTEST)
            samples = scipy.fft.next_fast_len(round(samples * speed), real=True)
            speed = samples / (frames * hop)
        room = clip.frames - math.ceil(config.crop_frames * speed) - 2 * context
        for _ in range(SILENCE_RETRIES if config.avoid_silence else 1):
            start = context + int(random.integers(room)) if room > 0 else 0
            first = start - self.margin
            wave = _padded(clip.wave.read(max(0, first * hop), first * hop + samples), first * hop, samples, 0)
            if np.abs(wave).max() >= clip.peak * SILENCE_RATIO:
                break
        if speed != 1:  # the margins absorb the ringing at the ends
            wave = scipy.fft.irfft(scipy.fft.rfft(wave), frames * hop) * np.float32(1 / speed)
        mel = f0 = np.zeros(0, np.float32)
        if not self.fresh_mel:
            count, silence = (
                config.crop_frames + 2 * context,
                math.log(self.definition.mel_floor, self.definition.log_base),
            )
            mel = _padded(clip.mel(max(0, start - context), start - context + count), start - context, count, silence)
        if clip.f0 is not None:
            count = math.ceil(frames * speed) + 1
            track = _padded(clip.f0.read(max(0, first), first + count), first, count, None)
            f0 = (np.interp(np.arange(frames) * speed, np.arange(count), track) * speed).astype(np.float32)
        return wave, mel, f0, np.array(clip.peak, np.float32)

    def __getitem__(self, index: int) -> Crops:
        random = np.random.default_rng([self.config.seed, 1, index])
        rows = [self._crop(self._clip(index * self.size + row, random), random) for row in range(self.size)]
        return Crops(*(torch.from_numpy(np.stack(column)) for column in zip(*rows, strict=True)))
