"""Hub model cards. Whatever a user named stays text in them."""

import re
import zlib
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from processing.mel import MelDefinition

from .messages import notice

CREDITS = "Licence and credits"
SHARE_ALIKE = "The weights are under CC BY-SA 4.0"  # as the bundled model's credits start
SEAL = re.compile(r"# checksum of this card: \w+\n")
TITLES = {
    "pwgan": "Parallel WaveGAN",
    "pwgan_hifigan": "HiFi-GAN",
    "pwgan_melgan": "MelGAN",
    "pwgan_style_melgan": "StyleMelGAN",
    "pwgan_vocos": "Vocos",
}


def as_text(value: object) -> str:
    """One line in which neither Markdown nor HTML finds any markup."""
    text = " ".join(str(value).split())
    return re.sub(
        r"[\\`*\[\]<>|&#~$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", lambda found: f"&#{ord(found[0])};", text
    )


def table(values: Mapping[str, object], head: tuple[str, str] = ("setting", "value")) -> str:
    rows = (f"| {as_text(key)} | {as_text(value)} |" for key, value in values.items())
    return "\n".join([f"| {head[0]} | {head[1]} |", "|---|---|", *rows])


def python_block(code: str) -> str:
    return f"```python\n{code}\n```"


def _literal(text: str) -> str:
    return repr(text).replace("`", "\\x60").replace("<", "\\x3c")


def _sealed(text: str) -> str:
    """With its checksum as a comment in the front matter, which shows later whether someone has edited it."""
    return text.replace("---\n", f"---\n# checksum of this card: {zlib.crc32(text.encode()):08x}\n", 1)


def keep_edited_card(folder: Path) -> None:
    """Call this before a new card replaces the folder's."""
    if (path := folder / "README.md").is_file():
        text = path.read_text(encoding="utf-8", errors="replace")
        if not SEAL.search(text) or _sealed(SEAL.sub("", text)) != text:
            kept = next(one for number in count(1) if not (one := folder / f"README.edited-{number}.md").exists())
            path.replace(kept)
            notice(f"{path} may hold your edits, so it is now {kept.name}.")


def card(config: Any, summary: str, usage: str, sections: Mapping[str, str], library: str = "transformers") -> str:
    front = {"library_name": library, "pipeline_tag": "text-to-audio", "tags": ["pwgan", "vocoder", "audio"]}
    if SHARE_ALIKE in sections.get(CREDITS, ""):
        front["license"] = "cc-by-sa-4.0"
    mel = table(MelDefinition.of(config).to_dict())
    parts = {"Use": usage, "Input": f"The raw log-mel, made with a periodic Hann window.\n\n{mel}", **sections}
    body = "".join(f"\n## {title}\n\n{text}\n" for title, text in parts.items())
    return _sealed(f"---\n{yaml.safe_dump(front)}---\n\n# {TITLES[config.model_type]} vocoder\n\n{summary}\n{body}")


def model_card(model: Any, name: str, summary: str, sections: Mapping[str, str]) -> str:
    """`name` is what `from_pretrained` should be given."""
    model_class, rate = type(model).__name__, model.config.sampling_rate
    usage = f"""import numpy as np
from pwgan import {model_class}, PWGanFeatureExtractor

name = {_literal(name)}
model = {model_class}.from_pretrained(name)
extractor = PWGanFeatureExtractor.from_pretrained(name)
audio = 0.1 * np.sin(2 * np.pi * 220 * np.arange({rate}) / {rate})  # or a recording
waveform = model(**extractor(audio, sampling_rate={rate}, return_tensors="pt"))"""
    return card(model.config, summary, python_block(usage), sections)
