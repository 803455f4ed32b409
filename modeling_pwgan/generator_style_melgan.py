"""StyleMelGAN's generator (Mustafa et al., 2021)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_style_melgan import StyleMelGanConfig
from .generator_vocoder import GPU_TILE_SAMPLES, Generator
from .layers import Conv, Upsample, init_convolutions, repeat_steps
from .timeline import Timeline

TILE_STEPS = 8192
PEAK_SIGNALS = 6  # of the output's length and the layers' width, held at once


def _standardise(x: Tensor) -> Tensor:
    """Instance normalisation: each channel over the whole clip."""
    x = x - x.mean(1, keepdim=True)
    return x * ((x * x).mean(1, keepdim=True) + 1e-5).rsqrt()


class StyleHalf(nn.Module):
    """Restyle the signal from the mel, then gate it."""

    def __init__(self, config: StyleMelGanConfig, conditions: int, scale: int, dilation: int) -> None:
        super().__init__()
        width, taps = config.channels, config.kernel_size
        self.scale, self.softmax = scale, config.gated_function == "softmax"
        self.condition = Conv(conditions, width, taps, bias=config.bias)
        self.style = Conv(width, 2 * width, taps, bias=config.bias)
        self.gate = Conv(width, 2 * width, taps, dilation=dilation, bias=config.bias)

    def forward(self, x: Tensor, condition: Tensor, timeline: Timeline) -> tuple[Tensor, Tensor]:
        """Only the normalisation needs the whole clip, so the rest runs in overlapping tiles."""
        x, size = _standardise(x), max(1, (TILE_STEPS if x.is_cpu else GPU_TILE_SAMPLES) // self.scale)
        if torch.jit.is_tracing() or torch.is_grad_enabled() or x.shape[1] <= size:
            return self._restyled(x, condition, timeline)
        overlap = -(-sum(conv.reach[0] for conv in (self.condition, self.style, self.gate)) // self.scale)
        y, refined = (x.new_empty(len(x), x.shape[1] * self.scale, x.shape[2]) for _ in range(2))
        for start in range(0, x.shape[1], size):
            read = slice(first := max(0, start - overlap), start + size + overlap)
            for whole, tile in zip((y, refined), self._restyled(x[:, read], condition[:, read], timeline), strict=True):
                kept = tile[:, (start - first) * self.scale :][:, : size * self.scale]
                whole[:, start * self.scale : (start + size) * self.scale] = kept
        return y, refined

    def _restyled(self, x: Tensor, condition: Tensor, timeline: Timeline) -> tuple[Tensor, Tensor]:
        condition = self.condition(repeat_steps(condition, self.scale), timeline)
        gain, shift = self.style(condition, timeline).chunk(2, 2)
        a, b = self.gate(torch.addcmul(shift, gain, repeat_steps(x, self.scale)), timeline).chunk(2, 2)
        tanh = (b * 2).sigmoid_() * 2 - 1  # several times faster than torch's tanh on AMD processors
        return (a.softmax(2) if self.softmax else a.sigmoid()) * tanh, condition


class StyleMelGanGenerator(Generator):
    """`noise` may also be the latent itself, [batch, noise_channels, steps]."""

    config: StyleMelGanConfig
    can_stream = False
    uses_noise = True

    def __init__(self, config: StyleMelGanConfig) -> None:
        super().__init__(config)
        self.noise_upsamples, self.halves, width = nn.ModuleList(), nn.ModuleList(), config.noise_channels
        for scale in config.noise_upsample_scales:
            self.noise_upsamples.append(Upsample(width, width := config.channels, scale, bias=config.bias))
        for block, scale in enumerate(config.upsample_scales):
            self.halves.append(StyleHalf(config, width if block else config.num_mel_bins, 1, 1))
            self.halves.append(StyleHalf(config, width, scale, config.dilation))
        self.output_conv = Conv(width, 1, config.kernel_size, bias=config.bias)
        self.frames_per_step = math.prod(config.noise_upsample_scales)
        init_convolutions(self, std=0.02)

    def checked_noise(self, noise: Tensor, mel: Tensor) -> Tensor:
        if noise.shape == (len(mel), self.config.noise_channels, -(-mel.shape[1] // self.frames_per_step)):
            latent = noise.transpose(1, 2).flatten(1)
            if (spare := mel.shape[1] * self.config.hop_length - latent.shape[1]) < 0:
                raise ValueError(f"a latent of {latent.shape[1]} values needs a clip of at least as many samples")
            noise = F.pad(latent, (0, spare))
        return super().checked_noise(noise, mel)

    def _render_clips(self, mel: Tensor, f0: Tensor | None, noise: Tensor | None, seed: int | None) -> Tensor:
        """Linux refuses one request for more memory than it has, but kills a process that asks bit by bit."""
        itemsize = self.output_conv.weight.element_size()
        size = PEAK_SIGNALS * mel.shape[:2].numel() * self.config.hop_length * self.config.channels * itemsize
        try:
            torch.empty(size if mel.is_cpu else 0, dtype=torch.uint8, device="cpu")
        except RuntimeError:
            raise MemoryError(f"StyleMelGAN needs {size / 1e9:.0f} GB for this clip; split it at its pauses") from None
        return super()._render_clips(mel, f0, noise, seed)

    def render(self, mel: Tensor, f0: Tensor | None, noise: Tensor, timeline: Timeline) -> Tensor:
        frames, width = mel.shape[1], self.config.noise_channels
        steps = (frames + self.frames_per_step - 1) // self.frames_per_step
        x = noise.index_select(1, torch.arange(steps * width, device=mel.device) % noise.shape[1])
        x = x.reshape(mel.shape[0], -1, width)
        for upsample in self.noise_upsamples:
            x = F.leaky_relu(upsample(x, timeline), self.config.negative_slope)
        condition = self.normalize(mel)
        condition = torch.cat([condition, condition[:, -1:].expand(-1, self.frames_per_step, -1)], 1)[:, : x.shape[1]]
        for block, scale in enumerate(self.config.upsample_scales):
            y, condition = self.halves[2 * block](x, condition, timeline)
            y, condition = self.halves[2 * block + 1](y, condition, timeline)
            x = y.add_(repeat_steps(x, scale))
        return self.output_conv(x, timeline)[:, : frames * timeline.hop, 0].float().tanh()
