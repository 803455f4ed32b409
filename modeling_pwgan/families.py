"""Every public class, and which ones belong together."""

from .configuration_hifigan import HiFiGanConfig
from .configuration_melgan import MelGanConfig
from .configuration_pwgan import PWGanConfig
from .configuration_style_melgan import StyleMelGanConfig
from .configuration_vocoder import VocoderConfig
from .configuration_vocos import VocosConfig
from .discriminators import (
    Discriminator,
    HiFiGanDiscriminator,
    MelGanDiscriminator,
    PWGanDiscriminator,
    StyleMelGanDiscriminator,
    VocosDiscriminator,
)
from .modeling_pwgan import HiFiGanModel, MelGanModel, PWGanModel, StyleMelGanModel, VocoderModel, VocosModel

FAMILIES: dict[str, tuple[type[VocoderConfig], type[VocoderModel], type[Discriminator]]] = {
    "pwgan": (PWGanConfig, PWGanModel, PWGanDiscriminator),
    "hifigan": (HiFiGanConfig, HiFiGanModel, HiFiGanDiscriminator),
    "melgan": (MelGanConfig, MelGanModel, MelGanDiscriminator),
    "style_melgan": (StyleMelGanConfig, StyleMelGanModel, StyleMelGanDiscriminator),
    "vocos": (VocosConfig, VocosModel, VocosDiscriminator),
}
