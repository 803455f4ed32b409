"""Parallel WaveGAN's settings."""

from collections.abc import Sequence
from typing import Any

from .configuration_vocoder import (
    MAX_CHANNELS,
    MAX_LAYERS,
    MAX_REACH,
    MAX_TAPS,
    VocoderConfig,
    check_choice,
    check_odd,
    check_range,
    check_size,
)

MAX_PHASE_BINS = 256


class PWGanConfig(VocoderConfig):
    """The defaults are the Opencpop recipe. docs/models.md describes each setting."""

    model_type = "pwgan"

    def __init__(
        self,
        source: str = "noise",
        layers: int = 30,
        stacks: int = 3,
        kernel_size: int = 3,
        residual_channels: int = 64,
        gate_channels: int = 128,
        skip_channels: int = 64,
        aux_context_window: int = 2,
        dropout: float = 0.0,
        bias: bool = True,
        use_causal_conv: bool = False,
        upsample_scales: Sequence[int] = (8, 4, 2, 2),
        interpolate_mode: str = "nearest",
        freq_axis_kernel_size: int = 1,
        nonlinear_activation: str | None = None,
        nonlinear_activation_params: dict[str, float] | None = None,
        source_channels: int = 192,
        source_dilations: Sequence[int] = (1, 1, 2, 1),
        source_passes: int = 6,
        pitch_channels: int = 160,
        pitch_dilations: Sequence[int] = (1, 1, 2, 4, 8),
        phase_bins: int = 0,
        phase_channels: int = 32,
        phase_dilations: Sequence[int] = (1, 1, 2, 1, 1),
        discriminator_layers: int = 10,
        discriminator_channels: int = 64,
        discriminator_kernel_size: int = 3,
        discriminator_dilation_factor: int = 1,
        discriminator_bias: bool = True,
        discriminator_negative_slope: float = 0.2,
        discriminator_fft_sizes: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        self.source, self.layers, self.stacks, self.kernel_size = source, layers, stacks, kernel_size
        self.residual_channels, self.gate_channels, self.skip_channels = residual_channels, gate_channels, skip_channels
        self.aux_context_window, self.dropout, self.bias = aux_context_window, dropout, bias
        self.use_causal_conv, self.upsample_scales = use_causal_conv, list(upsample_scales)
        self.interpolate_mode, self.freq_axis_kernel_size = interpolate_mode, freq_axis_kernel_size
        self.nonlinear_activation = nonlinear_activation
        self.nonlinear_activation_params = nonlinear_activation_params or {}
        self.source_channels, self.source_dilations = source_channels, list(source_dilations)
        self.source_passes = source_passes
        self.pitch_channels, self.pitch_dilations = pitch_channels, list(pitch_dilations)
        self.phase_bins, self.phase_channels, self.phase_dilations = phase_bins, phase_channels, list(phase_dilations)
        self.discriminator_layers, self.discriminator_channels = discriminator_layers, discriminator_channels
        self.discriminator_kernel_size, self.discriminator_bias = discriminator_kernel_size, discriminator_bias
        self.discriminator_dilation_factor = discriminator_dilation_factor
        self.discriminator_negative_slope = discriminator_negative_slope
        self.discriminator_fft_sizes = list(discriminator_fft_sizes)
        super().__init__(**kwargs)

    @property
    def dilations(self) -> list[int]:
        return [2 ** (layer % (self.layers // self.stacks)) for layer in range(self.layers)]

    @property
    def context_frames(self) -> int:
        return self.aux_context_window if self.source == "noise" else 0

    def check(self) -> None:
        super().check()
        check_choice("source", self.source, "noise", "harmonic")
        check_choice("interpolate_mode", self.interpolate_mode, "nearest", "linear", "bilinear")
        check_range("layers", self.layers, MAX_LAYERS, least=int(self.source == "noise"))
        check_range("stacks", self.stacks, MAX_LAYERS)
        check_range("source_passes", self.source_passes, MAX_LAYERS)
        check_range("phase_bins", self.phase_bins, min(MAX_PHASE_BINS, self.n_fft // 2), least=0)
        check_range("discriminator_layers", self.discriminator_layers, MAX_LAYERS, least=2)
        check_range("discriminator_fft_sizes", self.discriminator_fft_sizes, 16384, least=16)
        check_range("aux_context_window", self.aux_context_window, 64, least=0)
        check_range("kernel_size", self.kernel_size, MAX_TAPS)
        check_odd("freq_axis_kernel_size", self.freq_axis_kernel_size)
        check_odd("discriminator_kernel_size", self.discriminator_kernel_size)
        for part in ("residual", "gate", "skip", "source", "pitch", "phase", "discriminator"):
            check_range(f"{part}_channels", getattr(self, f"{part}_channels"), MAX_CHANNELS)
        for name in ("source_dilations", "pitch_dilations", "phase_dilations"):
            check_range(name, getattr(self, name), 256)
            check_range(f"the number of {name}", len(getattr(self, name)), MAX_LAYERS, least=0)
        if self.layers % self.stacks:
            raise ValueError(f"{self.layers} layers do not divide into {self.stacks} stacks")
        if self.gate_channels % 2:
            raise ValueError(f"gate_channels is split in 2, so it must be even, not {self.gate_channels}")
        check_range("the receptive field", sum(self.dilations) * (self.kernel_size - 1), MAX_REACH, least=0)
        stack = (
            self.layers * self.gate_channels * ((self.kernel_size + 1) * self.residual_channels + self.skip_channels)
        )
        networks = (
            len(self.source_dilations) * self.source_channels**2 + len(self.pitch_dilations) * self.pitch_channels**2
        )
        check_size(
            stack
            + 4 * networks
            + 10 * len(self.phase_dilations) * self.phase_channels**2
            + self.discriminator_layers * self.discriminator_kernel_size * self.discriminator_channels**2
        )
        check_range(
            "the discriminator's dilation",
            self.discriminator_dilation_factor ** (self.discriminator_layers - 2),
            MAX_REACH,
        )
        if not self.use_causal_conv:
            check_odd("kernel_size", self.kernel_size)
        elif self.source == "harmonic" or self.interpolate_mode != "nearest":
            raise ValueError(
                "use_causal_conv needs source 'noise' and interpolate_mode 'nearest': the others look ahead"
            )
        if self.layers:
            self.check_upsampling(self.upsample_scales)
        if self.source == "harmonic" and self.win_length < 2 * self.hop_length:
            raise ValueError(
                f"the harmonic source needs a win_length ({self.win_length}) of twice hop_length ({self.hop_length})"
            )
