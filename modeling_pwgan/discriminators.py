"""Each generator's discriminator, built from the same config. A model folder keeps it in `discriminator/`."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_hifigan import HiFiGanConfig
from .configuration_melgan import MelGanConfig
from .configuration_pwgan import PWGanConfig
from .configuration_style_melgan import StyleMelGanConfig
from .configuration_vocos import VocosConfig
from .critics import MelGanCritic, PeriodCritic, SampleCritic, ScaleCritic, SpectrumCritic
from .folder_files import DISCRIMINATOR_FOLDER, find_file
from .modeling_checkpoint import StrictModel
from .pqmf import split_bands


class Discriminator(StrictModel):
    main_input_name = "waveform"
    critics: nn.ModuleList

    def _judge(self, waveform: Tensor) -> list[list[Tensor]]:
        return [critic(waveform) for critic in self.critics]

    def layer_outputs(self, waveform: Tensor) -> list[list[Tensor]]:
        """For each critic, its layers' outputs on [batch, samples]. The last ones are its scores."""
        return self._judge(torch.atleast_2d(waveform).flatten(1))

    def forward(self, waveform: Tensor) -> Tensor:
        """[batch, samples] -> all raw scores, [batch, scores], or the same without the batch axis."""
        scores = torch.cat([layers[-1].flatten(1) for layers in self.layer_outputs(waveform)], 1)
        return scores[0] if waveform.dim() == 1 else scores

    def spectrally_normalised(self) -> list[nn.Module]:
        """The layers that train under spectral norm, not weight norm."""
        return []

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """Into the folder's `discriminator/`, where it and a generator cannot overwrite each other."""
        if kwargs.get("push_to_hub"):
            raise ValueError("this would put the discriminator in its generator's place: call `push_to_hub` instead")
        if Path(save_directory).name != DISCRIMINATOR_FOLDER:
            save_directory = str(Path(save_directory, DISCRIMINATOR_FOLDER))
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        inside = {"subfolder": DISCRIMINATOR_FOLDER} | kwargs
        if find_file(pretrained_model_name_or_path, "config.json", inside):
            kwargs = inside
        return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)


class PWGanDiscriminator(Discriminator):
    """One score per sample or, with `discriminator_fft_sizes`, scores on spectrograms."""

    config_class = PWGanConfig

    def __init__(self, config: PWGanConfig) -> None:
        super().__init__(config)
        self.critics = nn.ModuleList(SpectrumCritic(size) for size in config.discriminator_fft_sizes)
        if not self.critics:
            names = "layers", "channels", "kernel_size", "dilation_factor", "bias", "negative_slope"
            self.critics.append(SampleCritic(*(getattr(config, f"discriminator_{name}") for name in names)))
        self.post_init()


class HiFiGanDiscriminator(Discriminator):
    config_class = HiFiGanConfig

    def __init__(self, config: HiFiGanConfig) -> None:
        super().__init__(config)
        self.scales = nn.ModuleList(
            ScaleCritic(**config.scale_discriminator) for _ in range(config.discriminator_scales)
        )
        options = config.period_discriminator
        self.critics = nn.ModuleList(PeriodCritic(period, **options) for period in config.discriminator_periods)
        self.post_init()

    def _judge(self, waveform: Tensor) -> list[list[Tensor]]:
        x, outputs = waveform[:, None], []
        for critic in self.scales:
            outputs.append(critic(x))
            x = F.avg_pool1d(x, 4, 2, 2)
        return outputs + super()._judge(waveform)

    def spectrally_normalised(self) -> list[nn.Module]:
        return list(self.scales[:1].modules()) if self.config.discriminator_spectral_norm else []


class MelGanDiscriminator(Discriminator):
    config_class = MelGanConfig

    def __init__(self, config: MelGanConfig) -> None:
        super().__init__(config)
        self.critics = nn.ModuleList(
            MelGanCritic(**config.scale_discriminator) for _ in range(config.discriminator_scales)
        )
        self.post_init()

    def _judge(self, waveform: Tensor) -> list[list[Tensor]]:
        x, outputs = waveform[:, None], []
        for critic in self.critics:
            outputs.append(critic(x))
            x = F.avg_pool1d(x, 4, 2, 1, count_include_pad=False)
        return outputs


class StyleMelGanDiscriminator(Discriminator):
    """Scores random windows, each split into bands."""

    config_class = StyleMelGanConfig

    def __init__(self, config: StyleMelGanConfig) -> None:
        super().__init__(config)
        options: dict[str, Any] = {"downsample_scales": (4, 4, 4, 1)} | config.scale_discriminator
        self.critics = nn.ModuleList(MelGanCritic(int(bands), **options) for bands, *_ in config.discriminator_pqmf)
        self.post_init()

    def _judge(self, waveform: Tensor) -> list[list[Tensor]]:
        config, outputs = self.config, []
        parts = list(zip(self.critics, config.discriminator_window_sizes, config.discriminator_pqmf, strict=True))
        for critic, size, design in parts * config.discriminator_repeats:
            start = int(torch.randint(max(1, waveform.shape[1] - size), ()))
            window = waveform[:, start : start + size]
            outputs.append(critic(window[:, None] if design[0] == 1 else split_bands(window, tuple(design))))
        return outputs


class VocosDiscriminator(Discriminator):
    config_class = VocosConfig

    def __init__(self, config: VocosConfig) -> None:
        super().__init__(config)
        options = config.period_discriminator
        self.periods = nn.ModuleList(PeriodCritic(period, **options) for period in config.discriminator_periods)
        self.critics = nn.ModuleList(SpectrumCritic(size) for size in config.discriminator_fft_sizes)
        self.post_init()

    def _judge(self, waveform: Tensor) -> list[list[Tensor]]:
        """Feature matching leaves each period critic's first layer out."""
        return [critic(waveform)[1:] for critic in self.periods] + super()._judge(waveform)
