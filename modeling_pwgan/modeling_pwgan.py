"""The generators as transformers models, registered with `AutoModel`."""

import inspect
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModel, PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files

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
from .modeling_checkpoint import StrictModel


def _list_indirect_imports(copy: Path) -> None:
    """transformers 4.57 takes from a local folder only the files that the model's own file names, so name them all."""
    if copy.is_file() and copy.resolve().parent != Path(__file__).resolve().parent:
        lines = [f"    from .{Path(file).stem} import __name__\n" for file in sorted(get_relative_import_files(copy))]
        with copy.open("a", encoding="utf-8") as file:
            file.writelines(["\n\nif False:  # for transformers' search for the files to load\n", *lines, "    pass\n"])


class VocoderModel(Generator, StrictModel):
    main_input_name = "input_features"
    _auto_class = "AutoModel"  # saving copies this code, for `trust_remote_code=True`

    def __init__(self, config: VocoderConfig) -> None:
        super().__init__(config)
        PreTrainedModel.post_init(self)

    def _init_module(self, config: VocoderConfig) -> None:
        PreTrainedModel.__init__(self, config)

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)
        _list_indirect_imports(Path(save_directory, Path(inspect.getfile(type(self))).name))


class PWGanModel(VocoderModel, PWGanGenerator):
    config: PWGanConfig
    config_class = PWGanConfig


class HiFiGanModel(VocoderModel, HiFiGanGenerator):
    config: HiFiGanConfig
    config_class = HiFiGanConfig


class MelGanModel(VocoderModel, MelGanGenerator):
    config: MelGanConfig
    config_class = MelGanConfig


class StyleMelGanModel(VocoderModel, StyleMelGanGenerator):
    config: StyleMelGanConfig
    config_class = StyleMelGanConfig


class VocosModel(VocoderModel, VocosGenerator):
    config: VocosConfig
    config_class = VocosConfig


if __package__ == "modeling_pwgan":  # transformers itself registers a model folder's copy of this code
    for _model in VocoderModel.__subclasses__():
        AutoConfig.register(_model.config_class.model_type, _model.config_class)
        AutoModel.register(_model.config_class, _model)
