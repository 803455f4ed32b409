"""The interface of every generator: `forward` and `stream` around one `render`."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .chunks import mel_and_f0
from .configuration_vocoder import VocoderConfig
from .cuda_graphs import ClipGraphs
from .timeline import Stream, Timeline

GPU_TILE_SAMPLES = 1 << 20
MIN_F0 = 20.0

type Chunk = tuple[Tensor, Tensor | None, Tensor | None]  # mel, F0 and noise, each with a batch axis


class Generator(nn.Module):
    """Turns a raw log-mel into a waveform."""

    config: VocoderConfig
    tile_frames = 256  # what a CPU renders at a time, so that the layers' signals stay in cache
    can_stream = True
    uses_f0 = False
    uses_noise = False
    cuda_graphs = True

    def __init__(self, config: VocoderConfig) -> None:
        config.check()  # `from_pretrained(..., layers=3)` changes a config after it was made
        self._init_module(config)
        self._graphs = ClipGraphs()
        self._lags: dict[tuple[Any, ...], int] = {}
        _reuse_freed_memory()

    def _init_module(self, config: VocoderConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def render(self, mel: Tensor, f0: Tensor | None, noise: Tensor, timeline: Timeline) -> Tensor:
        """Raw log-mel [batch, frames, mels], F0 [batch, frames], noise [batch, samples] -> [batch, samples]."""
        raise NotImplementedError

    def use_gpu_kernels(self, enabled: bool = True) -> Self:
        """Switch the Triton kernels and the CUDA graphs off, or back on. They act on a GPU alone."""
        self.cuda_graphs = enabled
        for module in self.children():
            if hasattr(module, "fused"):
                module.fused = None if enabled else False  # type: ignore[assignment]
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._graphs = ClipGraphs()  # a model that moves gives its graphs' memory back
        return super()._apply(*args, **kwargs)

    def normalize(self, mel: Tensor) -> Tensor:
        if self.config.mean is None or self.config.scale is None:
            return mel
        mean, scale = (_as_constant(tuple(values), mel.device) for values in (self.config.mean, self.config.scale))
        return (mel - mean) / scale

    def forward(
        self,
        input_features: Tensor,
        attention_mask: Tensor | None = None,
        f0: Tensor | None = None,
        noise: Tensor | None = None,
        seed: int | None = None,
    ) -> Tensor:
        """[batch, frames, mels] -> [batch, frames * hop], or the same without the batch axis.

        `attention_mask` and `f0` have one value per frame; an F0 of zero or NaN leaves that frame to the model.
        `noise` has the output's shape. Without it, `seed` or else torch's global generator draws it.
        The result carries gradients in training mode, or when the mel asks for them.
        """
        if torch.compiler.is_dynamo_compiling():  # as a decorator, this would add seconds to every start
            return torch.compiler.disable(self.forward)(input_features, attention_mask, f0, noise, seed)
        mel = self._as_tensor(input_features)
        if mel.dim() == 2:
            rows = [None if value is None else self._as_tensor(value)[None] for value in (attention_mask, f0, noise)]
            return self.forward(mel[None], rows[0], rows[1], rows[2], seed)[0]
        mel = self._checked_mel(mel, attention_mask is None)
        mask = None if attention_mask is None else _checked_mask(self._as_tensor(attention_mask), mel)
        f0 = self._checked_f0(f0, mel, mask)
        noise = None if noise is None else self.checked_noise(self._as_tensor(noise), mel)
        with torch.set_grad_enabled(torch.is_grad_enabled() and (self.training or mel.requires_grad)):
            if mask is None or len(mel) == 0:
                return self._render_clips(mel, f0, noise, seed)
            return self._render_masked(mel, mask, f0, noise, seed)

    def stream(self, chunks: Iterable[Any], seed: int | None = None) -> Iterator[Tensor]:
        """Take [frames, mels] chunks or (mel, f0) pairs; yield 1-D pieces that join to `forward`'s waveform."""
        if not self.can_stream:
            raise ValueError(f"{type(self).__name__} normalises over the whole clip, so it cannot stream")

        def checked() -> Iterator[tuple[Tensor, Tensor]]:
            for mel, f0 in map(mel_and_f0, chunks):
                if (mel := self._as_tensor(mel)).shape[1:] != (bins := self.config.num_mel_bins,):
                    raise ValueError(f"a chunk must be [frames, {bins}], not {list(mel.shape)}")
                mel = self._checked_mel(mel[None], True)
                f0 = self._checked_f0(None if f0 is None else self._as_tensor(f0)[None], mel)
                yield mel, mel.new_zeros(mel.shape[:2]) if f0 is None else f0  # every step must carry the same state

        tiles = (tile for mel, f0 in _gathered(checked(), self._fewest_frames) for tile in self._tiles(mel, f0, None))
        return (piece[0] for piece in self._pieces(tiles, seed, f0_has_gaps=True))

    @property
    def _fewest_frames(self) -> int:
        """A step's cost is mostly fixed, so a stream that is late anyway waits a quarter longer to take fewer."""
        return max(1, self.lag // (4 * self.config.hop_length))

    @property
    def latency(self) -> int:
        """The most samples by which `stream` trails its input."""
        return self.lag + (self._fewest_frames - 1) * self.config.hop_length

    @property
    def _fused(self) -> tuple[bool | None, ...]:
        return tuple(getattr(module, "fused", None) for module in self.children())

    @property
    def lag(self) -> int:
        """Samples that the layers look ahead."""
        if (key := (self.device, self._fused)) not in self._lags:
            self._lags[key] = self.trial_stream().lag
        return self._lags[key]

    @torch.no_grad()
    def trial_stream(self) -> Stream:
        """A stream after one frame, which shows how far the layers look."""
        stream = Stream(self.config.hop_length)
        mel = torch.zeros(1, 1, self.config.num_mel_bins, device=self.device, dtype=torch.float32)
        stream.begin(1, 0, 1)
        self.render(mel, None, mel.new_zeros(1, stream.hop), stream)
        return stream

    def _as_tensor(self, value: Any) -> Tensor:
        value = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, np.float32))
        return value.to(self.device, torch.float32)

    def _checked_mel(self, mel: Tensor, check_values: bool) -> Tensor:
        if mel.dim() != 3 or mel.shape[2] != self.config.num_mel_bins:
            raise ValueError(f"the mel must be [batch, frames, {self.config.num_mel_bins}], not {list(mel.shape)}")
        if check_values and not _all_finite(mel):
            raise ValueError("the mel holds NaN or infinity")
        return mel

    def _checked_f0(self, f0: Tensor | None, mel: Tensor, mask: Tensor | None = None) -> Tensor | None:
        if f0 is None:
            return None
        f0 = self._as_tensor(f0)
        if f0.shape != mel.shape[:2]:
            raise ValueError(f"f0 needs one value per frame, {list(mel.shape[:2])}, not {list(f0.shape)}")
        f0 = f0.masked_fill(f0.isnan() if mask is None else f0.isnan() | (mask == 0), 0)
        if ((f0 != 0) & ((f0 < MIN_F0) | (f0 > self.config.sampling_rate / 2))).any():
            raise ValueError(f"f0 must be in Hz, from {MIN_F0:g} to half the sampling rate, or 0 where unknown")
        return f0 if self.uses_f0 else None

    def checked_noise(self, noise: Tensor, mel: Tensor) -> Tensor:
        if list(noise.shape) != (shape := [len(mel), mel.shape[1] * self.config.hop_length]):
            raise ValueError(f"noise must have the output's shape, {shape}, not {list(noise.shape)}")
        if not _all_finite(noise):
            raise ValueError("the noise holds NaN or infinity")
        return noise

    def _draw_noise(self, mel: Tensor, source: np.random.Generator | None) -> Tensor:
        """Seeded noise is one sequence for all rows, so a sample's value depends on its position alone."""
        shape = len(mel), mel.shape[1] * self.config.hop_length
        if not self.uses_noise:
            return mel.new_zeros(()).expand(shape)
        if source is None:
            return torch.randn(shape, device=mel.device, dtype=mel.dtype)
        return torch.from_numpy(source.standard_normal(shape[1], np.float32)).to(mel.device).expand(shape)

    def _tile_frames(self) -> int:
        return self.tile_frames if self.device.type == "cpu" else GPU_TILE_SAMPLES // self.config.hop_length

    def _tiles(self, mel: Tensor, f0: Tensor | None, noise: Tensor | None) -> Iterator[Chunk]:
        size, hop = self._tile_frames(), self.config.hop_length
        for start in range(0, mel.shape[1], size):
            frames, samples = slice(start, start + size), slice(start * hop, (start + size) * hop)
            yield mel[:, frames], None if f0 is None else f0[:, frames], None if noise is None else noise[:, samples]

    def _pieces(
        self, chunks: Iterable[Chunk], seed: int | None, f0_has_gaps: bool, frames: int = 0
    ) -> Iterator[Tensor]:
        """If the clip's `frames` are known, the filler that flushes the layers shares the last chunk's step."""
        hop, source = self.config.hop_length, None if seed is None else np.random.default_rng(seed)
        stream, position, clip_frames, mel = Stream(hop), 0, 0, None
        stream.f0_has_gaps = f0_has_gaps

        def step(mel: Tensor, f0: Tensor | None, noise: Tensor | None) -> Iterator[Tensor]:
            nonlocal position
            stream.begin(mel.shape[1], position, clip_frames)
            with torch.inference_mode():  # short chunks spend most of their time in torch's bookkeeping
                wave = self.render(mel, f0, self._draw_noise(mel, source) if noise is None else noise, stream)
            start = position * hop - stream.lag
            position += mel.shape[1]
            if (piece := wave[:, max(0, -start) : max(0, clip_frames * hop - start)]).shape[1]:
                yield piece.clone()  # a tensor that the caller may change

        for mel, f0, noise in chunks:
            clip_frames += mel.shape[1]
            if position and clip_frames == frames:  # the first step shows the lag
                flush = -(-stream.lag // hop)
                noise = F.pad(self._draw_noise(mel, source) if noise is None else noise, (0, flush * hop))
                f0 = None if f0 is None else torch.cat([f0, _filler(f0, flush)], 1)
                yield from step(torch.cat([mel, _filler(mel, flush)], 1), f0, noise)
                return
            yield from step(mel, f0, noise)
        if mel is not None:
            filler = _filler(mel, flush := -(-stream.lag // hop)), None if f0 is None else _filler(f0, flush)
            for chunk in self._tiles(*filler, mel.new_zeros(len(mel), flush * hop)):
                yield from step(*chunk)

    def _render_clips(self, mel: Tensor, f0: Tensor | None, noise: Tensor | None, seed: int | None) -> Tensor:
        (batch, frames, _), hop = mel.shape, self.config.hop_length
        if batch * frames == 0:
            return mel.new_zeros(batch, frames * hop)
        gaps = f0 is not None and bool((f0 == 0).any())
        tiled = self.can_stream and not torch.is_grad_enabled()
        if tiled and batch > 1 and batch * frames > self._tile_frames():
            return self._render_masked(mel, mel.new_ones(batch, frames), f0, noise, seed)
        # Flushing a stream costs its latency, which only a clip several times as long earns back.
        if tiled and frames > self._tile_frames() and frames > self._tile_frames() + 4 * self.lag // hop:
            wave, done = mel.new_empty(batch, frames * hop), 0
            for piece in self._pieces(self._tiles(mel, f0, noise), seed, gaps, frames):
                wave[:, done : done + piece.shape[1]] = piece
                done += piece.shape[1]
            return wave
        if noise is None:
            noise = self._draw_noise(mel, None if seed is None else np.random.default_rng(seed))
        if tiled and mel.is_cuda and self.cuda_graphs and not self.training and not torch.is_autocast_enabled():
            weights = tuple(weight.data_ptr() for weight in self.parameters()), self._fused
            if (replayed := self._graphs.run(self.render, weights, mel, f0, noise, self.lag)) is not None:
                return replayed
        timeline = Timeline(hop)
        timeline.f0_has_gaps = gaps
        if torch.is_grad_enabled():
            return self.render(mel, f0, noise, timeline)
        with torch.inference_mode():  # as for a stream's chunks
            wave = self.render(mel, f0, noise, timeline)
        return wave.clone()

    def _render_masked(
        self, mel: Tensor, mask: Tensor, f0: Tensor | None, noise: Tensor | None, seed: int | None
    ) -> Tensor:
        """Each clip at its own length, so that padding can change nothing; zeros follow it."""
        hop, rows = self.config.hop_length, []
        for row, frames in enumerate(mask.count_nonzero(1).tolist()):
            clip = self._checked_mel(mel[row, None, :frames], True)
            clip_f0 = None if f0 is None else f0[row, None, :frames]
            wave = self._render_clips(clip, clip_f0, None if noise is None else noise[row, None, : frames * hop], seed)
            rows.append(wave if frames == mel.shape[1] else F.pad(wave, (0, (mel.shape[1] - frames) * hop)))
        return rows[0] if len(rows) == 1 else torch.cat(rows)


def _reuse_freed_memory() -> None:
    """Faulting each tile's memory in anew costs a tenth of the time.

    glibc keeps up to twice the largest block that was ever freed, if that was under 32 MiB; see mallopt(3).
    """
    np.empty(31 << 20, np.uint8)


def _checked_mask(mask: Tensor, mel: Tensor) -> Tensor:
    if mask.shape != mel.shape[:2]:
        raise ValueError(f"attention_mask needs one value per frame, {list(mel.shape[:2])}, not {list(mask.shape)}")
    if ((mask != 0) & (mask != 1)).any() or (mask[:, 1:] > mask[:, :-1]).any():
        raise ValueError("attention_mask must be 1 for a clip's frames and 0 for padding, on the right only")
    return mask


def _filler(values: Tensor, frames: int) -> Tensor:
    return values[:, -1:].expand(-1, frames, *values.shape[2:])


def _gathered(chunks: Iterable[tuple[Tensor, Tensor]], frames: int) -> Iterator[tuple[Tensor, ...]]:
    """Join (mel, F0) pairs until they hold that many frames."""
    held: tuple[Tensor, ...] = ()
    for chunk in chunks:  # copies, since the caller may reuse its buffers
        held = tuple(map(torch.hstack, zip(held, chunk, strict=True)) if held else map(torch.clone, chunk))
        if held[0].shape[1] >= frames:
            yield held
            held = ()
    if held:
        yield held


def _all_finite(values: Tensor) -> bool:
    """One pass and no copy: NaN and infinity both survive the sum."""
    return math.isfinite(values.detach().sum())


@functools.cache  # never evicted, since CUDA graphs read them
def _as_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Not a buffer, so that casting the model to a 16-bit type does not round it."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device, dtype=torch.float32)
