"""The small networks that the discriminators are made of. Each returns its layers' outputs, the scores last."""

import itertools
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import Conv, init_convolutions, init_xavier
from .timeline import Timeline


class Critic(nn.Module):
    """Convolutions with a leaky ReLU between them."""

    def __init__(self, layers: Iterable[nn.Module], slope: float) -> None:
        super().__init__()
        self.layers, self.slope = nn.ModuleList(layers), slope

    def forward(self, x: Tensor) -> list[Tensor]:
        *hidden, last = self.layers
        outputs = [x := F.leaky_relu_(layer(x), self.slope) for layer in hidden]
        return [*outputs, last(x)]


class _WholeClipConv(Conv):
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x, Timeline(1))


class SampleCritic(Critic):
    """Parallel WaveGAN's: one score for each sample."""

    def __init__(self, layers: int, channels: int, taps: int, factor: int, bias: bool, slope: float) -> None:
        dilations = [1, *(layer if factor == 1 else factor**layer for layer in range(1, layers - 1)), 1]
        widths = itertools.pairwise([1, *[channels] * (layers - 1), 1])
        convs = [
            _WholeClipConv(*pair, taps, dilation=step, bias=bias) for pair, step in zip(widths, dilations, strict=True)
        ]
        for conv in convs:
            init_xavier(conv)
        super().__init__(convs, slope)

    def forward(self, x: Tensor) -> list[Tensor]:
        return super().forward(x[..., None])


class MelGanCritic(Critic):
    def __init__(
        self,
        bands: int = 1,
        kernel_sizes: Sequence[int] = (5, 3),
        channels: int = 16,
        max_downsample_channels: int = 512,
        downsample_scales: Sequence[int] = (4, 4, 4),
        bias: bool = True,
        negative_slope: float = 0.2,
    ) -> None:
        width, most = channels, max_downsample_channels
        taps = kernel_sizes[0] * kernel_sizes[1]
        layers = [nn.Conv1d(bands, width, taps, padding=taps // 2, padding_mode="reflect", bias=bias)]
        for scale in downsample_scales:
            wider = min(width * scale, most)
            layers.append(nn.Conv1d(width, wider, 10 * scale + 1, scale, 5 * scale, groups=width // 4, bias=bias))
            width = wider
        super().__init__([*layers, *_scoring_layers(width, most, kernel_sizes, bias)], negative_slope)
        init_convolutions(self, std=0.02)


class ScaleCritic(Critic):
    """HiFi-GAN's, on the waveform at one rate."""

    def __init__(
        self,
        kernel_sizes: Sequence[int] = (15, 41, 5, 3),
        channels: int = 128,
        max_downsample_channels: int = 1024,
        max_groups: int = 16,
        downsample_scales: Sequence[int] = (2, 2, 4, 4, 1),
        bias: bool = True,
        negative_slope: float = 0.1,
    ) -> None:
        (first, taps, *last), most = kernel_sizes, max_downsample_channels
        layers, width, wider, groups = (
            [nn.Conv1d(1, channels, first, padding=first // 2, bias=bias)],
            channels,
            channels,
            4,
        )
        for scale in downsample_scales:
            layers.append(nn.Conv1d(width, wider, taps, scale, taps // 2, groups=groups, bias=bias))
            width, wider, groups = wider, min(2 * wider, most), min(4 * groups, max_groups)
        super().__init__([*layers, *_scoring_layers(width, most, last, bias)], negative_slope)


def _scoring_layers(width: int, most: int, taps: Sequence[int], bias: bool) -> list[nn.Conv1d]:
    wider = min(2 * width, most)
    return [
        nn.Conv1d(width, wider, taps[0], padding=taps[0] // 2, bias=bias),
        nn.Conv1d(wider, 1, taps[1], padding=taps[1] // 2, bias=bias),
    ]


class PeriodCritic(Critic):
    """On the waveform folded at a period. The last kernel size is that of the scoring layer."""

    def __init__(
        self,
        period: int,
        kernel_sizes: Sequence[int] = (5, 3),
        channels: int = 32,
        max_downsample_channels: int = 1024,
        downsample_scales: Sequence[int] = (3, 3, 3, 3, 1),
        negative_slope: float = 0.1,
    ) -> None:
        (taps, last), layers, width, wider = kernel_sizes, [], 1, channels
        for scale in downsample_scales:
            layers.append(nn.Conv2d(width, wider, (taps, 1), (scale, 1), (taps // 2, 0)))
            width, wider = wider, min(4 * wider, max_downsample_channels)
        super().__init__([*layers, nn.Conv2d(width, 1, (last, 1), padding=(last // 2, 0))], negative_slope)
        self.period = period

    def forward(self, x: Tensor) -> list[Tensor]:
        return super().forward(
            F.pad(x[:, None], (0, -x.shape[1] % self.period), "reflect").unflatten(2, (-1, self.period))
        )


class SpectrumCritic(nn.Module):
    """Vocos's, on five bands of the complex spectrogram."""

    EDGES = (0.0, 0.1, 0.25, 0.5, 0.75, 1.0)

    def __init__(self, n_fft: int, channels: int = 32) -> None:
        super().__init__()
        self.n_fft, self.bands = n_fft, nn.ModuleList()
        for _ in self.EDGES[1:]:
            strided = (nn.Conv2d(channels, channels, (3, 9), (1, 2), (1, 4)) for _ in range(3))
            first, last = nn.Conv2d(2, channels, (3, 9), padding=(1, 4)), nn.Conv2d(channels, channels, 3, padding=1)
            self.bands.append(Critic([first, *strided, last], 0.1))
        self.score = nn.Conv2d(channels, 1, 3, padding=1)

    def forward(self, x: Tensor) -> list[Tensor]:
        if x.shape[1] <= (least := self.n_fft // 2):
            raise ValueError(f"the discriminator needs over {least} samples, not {x.shape[1]}: raise `crop_frames`")
        x = x - x.mean(1, keepdim=True)
        x = 0.8 * x / (x.abs().amax(1, keepdim=True) + 1e-9)
        window = torch.hann_window(self.n_fft, device=x.device, dtype=torch.float32)
        image = torch.view_as_real(torch.stft(x, self.n_fft, window=window, return_complex=True)).permute(0, 3, 2, 1)
        outputs, tops = [], []
        for band, (low, high) in zip(self.bands, itertools.pairwise(self.EDGES), strict=True):
            _, *hidden, top = band(image[..., int(low * image.shape[3]) : int(high * image.shape[3])])
            tops.append(F.leaky_relu(top, 0.1))
            outputs += [*hidden, tops[-1]]
        return [*outputs, self.score(torch.cat(tops, 3))]
