"""An .oudep: the package that OpenUtau installs a DiffSinger vocoder from."""

import math
import re
import zipfile
import zlib
from pathlib import Path

import yaml

from processing.mel import MelDefinition

from .. import __version__


def package_name(model: str) -> str:
    """In ASCII. A checksum stands for any other characters, so that two voices do not replace each other."""
    checksum = "" if model.isascii() else f"{zlib.crc32(model.encode(errors='backslashreplace')):08x}"
    return re.sub(r"[^a-z0-9]+", "_", f"pwgan {model} {checksum}".lower()).strip("_")


def vocoder_settings(name: str, definition: MelDefinition) -> dict[str, object]:
    if definition.power != 1 or definition.log_base not in (10, math.e) or definition.mel_norm != "slaney":
        raise ValueError("OpenUtau's mels are area-normalised magnitudes, in base 10 or e; this model's is not")
    return {
        "name": name,
        "model": "model.onnx",
        "sample_rate": definition.sampling_rate,
        "hop_size": definition.hop_length,
        "win_size": definition.win_length,
        "fft_size": definition.n_fft,
        "num_mel_bins": definition.num_mel_bins,
        "mel_fmin": definition.fmin,
        "mel_fmax": definition.fmax,
        "mel_scale": definition.mel_scale,
        "mel_base": "10" if definition.log_base == 10 else "e",
        "pitch_controllable": False,
    }


def write_package(path: Path, graph: bytes, definition: MelDefinition, card: str) -> None:
    """The package is named after the file. Older OpenUtau reads `name` and newer reads `id`."""
    package = {"id": path.stem, "name": path.stem, "version": __version__, "description": "A pwgan vocoder"}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("oudep.yaml", yaml.safe_dump(package, sort_keys=False))
        archive.writestr("vocoder.yaml", yaml.safe_dump(vocoder_settings(path.stem, definition), sort_keys=False))
        archive.writestr("model.onnx", graph)
        archive.writestr("README.md", card)
