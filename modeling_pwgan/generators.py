"""The generators as plain torch modules, which render without transformers' model code."""

from .configuration_hifigan import HiFiGanConfig
from .configuration_melgan import MelGanConfig
from .configuration_pwgan import PWGanConfig
from .configuration_style_melgan import StyleMelGanConfig
from .configuration_vocoder import VocoderConfig
from .configuration_vocos import VocosConfig
from .generator_hifigan import HiFiGanGenerator
from .generator_melgan import MelGanGenerator
from .generator_pwgan import PWGanGenerator
from .generator_style_melgan import StyleMelGanGenerator
from .generator_vocoder import Generator
from .generator_vocos import VocosGenerator

GENERATORS: dict[str, tuple[type[VocoderConfig], type[Generator]]] = {
    PWGanConfig.model_type: (PWGanConfig, PWGanGenerator),
    HiFiGanConfig.model_type: (HiFiGanConfig, HiFiGanGenerator),
    MelGanConfig.model_type: (MelGanConfig, MelGanGenerator),
    StyleMelGanConfig.model_type: (StyleMelGanConfig, StyleMelGanGenerator),
    VocosConfig.model_type: (VocosConfig, VocosGenerator),
}
