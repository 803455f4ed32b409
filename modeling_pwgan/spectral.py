"""The STFT and the log-mel in torch. A spectrum is [batch, frames, 2, bins], since ONNX has no complex numbers."""

import functools
import math
import warnings
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from .convolution import convolve
from .graph_fourier import irfft, rfft
from .timeline import Timeline


@dataclass(frozen=True)
class Spectral:
    """The transforms of one mel definition. Constants live outside the module tree, so casting a model spares them."""

    sampling_rate: int
    n_fft: int
    hop_length: int
    win_length: int
    num_mel_bins: int
    fmin: float
    fmax: float
    mel_scale: str = "slaney"
    mel_norm: str | None = "slaney"
    power: int = 1
    magnitude_eps: float = 0.0
    log_base: float = 10.0
    mel_floor: float = 1e-10
    center: bool = True

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls(**{name: getattr(config, name) for name in cls.__dataclass_fields__})

    @property
    def bins(self) -> int:
        return self.n_fft // 2 + 1

    @property
    def offset(self) -> int:
        """Samples by which frame f starts before sample f * hop."""
        return self.n_fft // 2 if self.center else (self.n_fft - self.hop_length) // 2

    @property
    def to_log10(self) -> float:
        """The factor from this definition's log-mel to log10 magnitude."""
        return math.log10(self.log_base) / self.power

    def constants(self, device: torch.device) -> "SpectralConstants":
        return _constants(self, device)

    def stft(self, wave: Tensor, timeline: Timeline) -> Tensor:
        """[batch, frames * hop, 1] -> one spectrum for each frame."""
        hop, window = self.hop_length, self.constants(wave.device).window
        wide = timeline.pad(wave, self.offset, self._blocks[0] * hop, "reflect")
        if not torch.jit.is_tracing():
            spectrum = torch.fft.rfft(wide[..., 0].unfold(1, self.n_fft, hop)[:, : wave.shape[1] // hop] * window)
            return torch.view_as_real(spectrum).transpose(2, 3).contiguous()
        batch, spare, odd = timeline.batch_of(wave), sum(self._blocks), -self.offset % hop
        blocks = (F.pad(wide, (0, 0, 0, odd)) if odd else wide).reshape(batch, -1, hop)
        frames = torch.cat([blocks[:, block : block - spare or None] for block in range(-(-self.n_fft // hop))], 2)
        frames = frames[..., : self.n_fft] if self.n_fft % hop else frames
        return rfft(frames * window, self.n_fft).reshape(batch, -1, 2, self.bins)

    def istft(self, spectrum: Tensor, timeline: Timeline) -> Tensor:
        """The inverse of `stft`, by weighted overlap-add."""
        hop, constants, batch = self.hop_length, self.constants(spectrum.device), timeline.batch_of(spectrum)
        if torch.jit.is_tracing():
            frames = irfft(spectrum, self.n_fft).reshape(batch, -1, self.n_fft)
        else:
            frames = torch.fft.irfft(torch.complex(*spectrum.unbind(2)), self.n_fft)
        before, after = self._blocks
        wide, spare = timeline.pad(self._on_grid(frames * constants.synthesis), before, after), before + after
        parts = [part[:, spare - i : -i or None] for i, part in enumerate(wide.split([hop] * (spare + 1), 2))]
        wave = functools.reduce(torch.add, parts)
        if not timeline.is_interior(wave, before, after):  # fewer windows overlap at the clip's ends
            wave = wave / (timeline.inside(wave, range(-before, after + 1)) @ constants.shares).clamp_min(0.01)
        return wave.reshape(batch, -1, 1)

    @property
    def round_trip_frames(self) -> int:
        """Frames that `istft` and then `stft` look ahead."""
        return sum(self._blocks)

    @property
    def _blocks(self) -> tuple[int, int]:
        """Frames before and after a hop of output that overlap it."""
        return -(-(self.n_fft - self.offset) // self.hop_length) - 1, -(-self.offset // self.hop_length)

    def _on_grid(self, frames: Tensor) -> Tensor:
        """Pad frames so that they start and end on a hop."""
        sides = -self.offset % self.hop_length, -(self.n_fft - self.offset) % self.hop_length
        return F.pad(frames, sides) if any(sides) else frames

    def mel_energy(self, spectrum: Tensor, eps: float) -> Tensor:
        """The mel before its floor and logarithm."""
        real, imaginary = spectrum.unbind(2)
        energy = torch.addcmul(real * real + eps, imaginary, imaginary)
        return convolve(energy.sqrt() if self.power == 1 else energy, self.constants(spectrum.device).bank)

    def log_mel(self, wave: Tensor) -> Tensor:
        """[batch, frames * hop] -> [batch, frames, mels], differentiable."""
        spectrum = self.stft(wave.float()[..., None], Timeline(self.hop_length))
        energy = self.mel_energy(spectrum, max(self.magnitude_eps, 1e-20))
        return energy.clamp_min(self.mel_floor).log() / math.log(self.log_base)


@dataclass(frozen=True)
class SpectralConstants:
    window: Tensor  # [n_fft]
    synthesis: Tensor  # [n_fft], the window over the sum of its overlapping squares
    shares: Tensor  # [overlapping frames, hop], of each frame in a sample, earliest frame first
    bank: Tensor  # [mels, bins]
    spread: Tensor  # [bins, mels], a weighted mean of the bands that hold each bin
    roll_off: Tensor  # [bins], a log gain that falls outside the mel's range


@functools.cache  # never evicted, since CUDA graphs read them
def _constants(spectral: Spectral, device: torch.device) -> SpectralConstants:
    with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):  # an empty filter is legal
        bank = torch.from_numpy(
            mel_filter_bank(
                spectral.bins, spectral.num_mel_bins, spectral.fmin, spectral.fmax, spectral.sampling_rate,
                spectral.mel_norm, spectral.mel_scale,
            )
        ).float()  # fmt: skip
        spare = spectral.n_fft - spectral.win_length
        window = F.pad(torch.hann_window(spectral.win_length, dtype=torch.float32), (spare // 2, spare - spare // 2))
        squares = spectral._on_grid(window.square()).view(-1, spectral.hop_length).flip(0).clamp_min(1e-30)
        overlap = squares.sum(0).clamp_min(1e-8)
        spread = bank / bank.amax(0).clamp_min(1e-20)
        covered = spread.sum(1).nonzero()[:, 0]
        nearest = torch.arange(spectral.bins).clamp(covered[0], covered[-1])
        outside_hz = ((torch.arange(spectral.bins) - nearest).abs() * spectral.sampling_rate).float() / spectral.n_fft
        spread = spread[nearest] / spread[nearest].sum(1, keepdim=True).clamp_min(1e-20)
        return SpectralConstants(
            window.to(device),
            (window / overlap[(torch.arange(spectral.n_fft) - spectral.offset) % spectral.hop_length]).to(device),
            (squares / squares.sum(0)).to(device),
            bank.t().contiguous().to(device),
            spread.to(device),
            -((outside_hz - 50) / 100).clamp(0, 4).to(device),
        )
