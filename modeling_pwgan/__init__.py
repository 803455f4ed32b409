"""The vocoders as transformers models. Importing this registers every generator with `AutoModel`."""

from transformers import AutoConfig, AutoModel

from .configuration_pwgan import PWGanConfig
from .configuration_vocoder import VocoderConfig
from .discriminators import (
    Discriminator,
    HiFiGanDiscriminator,
    MelGanDiscriminator,
    PWGanDiscriminator,
    StyleMelGanDiscriminator,
    VocosDiscriminator,
)
from .modeling_hifigan import HiFiGanConfig, HiFiGanModel
from .modeling_melgan import MelGanConfig, MelGanModel
from .modeling_pwgan import PWGanModel
from .modeling_style_melgan import StyleMelGanConfig, StyleMelGanModel
from .modeling_vocoder import VocoderModel
from .modeling_vocos import VocosConfig, VocosModel

FAMILIES: dict[str, tuple[type[VocoderConfig], type[VocoderModel], type[Discriminator]]] = {
    "pwgan": (PWGanConfig, PWGanModel, PWGanDiscriminator),
    "hifigan": (HiFiGanConfig, HiFiGanModel, HiFiGanDiscriminator),
    "melgan": (MelGanConfig, MelGanModel, MelGanDiscriminator),
    "style_melgan": (StyleMelGanConfig, StyleMelGanModel, StyleMelGanDiscriminator),
    "vocos": (VocosConfig, VocosModel, VocosDiscriminator),
}

for _config, _model, _ in FAMILIES.values():
    AutoConfig.register(_config.model_type, _config)
    AutoModel.register(_config, _model)
