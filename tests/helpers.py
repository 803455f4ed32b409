"""Paths, tiny models and ways to run the command."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from modeling_pwgan import FAMILIES
from processing.mel import MelDefinition, log_mel
from processing.voice import phrase
from pwgan import cli

ROOT = Path(__file__).parent.parent
DATA, SHARED = ROOT / "tests" / "data", ROOT.parent / "shared"
CORPUS = DATA / "reference" / "corpus"

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the recordings and references in ../shared")


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"needs the {module} package")


STACK = {
    "layers": 6,
    "stacks": 2,
    "residual_channels": 8,
    "gate_channels": 12,
    "skip_channels": 6,
    "discriminator_channels": 4,
}
SOURCE = {"source": "harmonic", "source_channels": 16, "pitch_channels": 16, "source_passes": 3}
SMALL_CRITIC = {"channels": 4, "max_downsample_channels": 16, "downsample_scales": [4, 4]}
TINY = {
    "noise": ("pwgan", STACK),
    "causal": ("pwgan", STACK | {"use_causal_conv": True, "kernel_size": 2}),
    "general": (
        "pwgan",
        STACK | {"nonlinear_activation": "relu", "freq_axis_kernel_size": 3, "interpolate_mode": "linear"},
    ),
    "harmonic": ("pwgan", SOURCE | {"layers": 0}),
    "tracked": ("pwgan", SOURCE | {"layers": 0, "phase_bins": 24, "phase_channels": 8, "phase_dilations": [1, 2]}),
    "harmonic_stack": ("pwgan", SOURCE | STACK),
    "hifigan": (
        "hifigan",
        {
            "channels": 32,
            "discriminator_periods": [2, 3],
            "scale_discriminator": SMALL_CRITIC | {"max_groups": 4},
            "period_discriminator": SMALL_CRITIC,
        },
    ),
    "melgan": ("melgan", {"channels": 32, "stacks": 3, "scale_discriminator": SMALL_CRITIC}),
    "style_melgan": (
        "style_melgan",
        {"channels": 8, "noise_channels": 8, "noise_upsample_scales": [4, 2], "scale_discriminator": SMALL_CRITIC},
    ),
    "vocos": (
        "vocos",
        {
            "channels": 32,
            "intermediate_channels": 64,
            "layers": 2,
            "discriminator_periods": [2],
            "discriminator_fft_sizes": [256],
            "period_discriminator": SMALL_CRITIC,
        },
    ),
}
STREAMING = [name for name in TINY if name != "style_melgan"]


def tiny(name, **options):
    """A small model with every weight away from zero, so that each layer shows in the output."""
    family, sizes = TINY[name]
    config_class, model_class, _ = FAMILIES[family]
    torch.manual_seed(0)
    bins = options.get("num_mel_bins", 80)
    model = model_class(config_class(**{"mean": [-3.0] * bins, "scale": [0.9] * bins} | sizes | options)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.04
    return model


PHRASE = phrase(24000)
PHRASE_MEL = torch.from_numpy(log_mel(PHRASE, MelDefinition()))


def sung(frames):
    """A real-looking mel of any length, and an F0 near its own."""
    return PHRASE_MEL[torch.arange(20, 20 + frames) % 700].clone(), torch.linspace(220, 250, frames)


def decibels(ours, reference):
    ours, reference = np.asarray(ours, np.float64), np.asarray(reference, np.float64)
    assert ours.shape == reference.shape
    return 20 * np.log10(np.linalg.norm(ours - reference) / np.linalg.norm(reference) + 1e-15)


def pwgan(*words):
    """Run the command in this process and return its exit status."""
    return cli.main([str(word) for word in words])


def start(*words, env=None, cwd=ROOT, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | (env or {})
    command = [sys.executable, *map(str, words)]
    return subprocess.Popen(
        command, env=environment, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def python(*words, status=0, **options):
    """Run a new interpreter and return all that it printed."""
    output = (process := start(*words, **options)).communicate(timeout=900)[0]
    assert process.returncode == status, output
    return output


def sets(**settings):
    """`--set` flags; `__` stands for a dot."""
    return [word for key, value in settings.items() for word in ("--set", f"{key.replace('__', '.')}={value}")]


def tiny_training(name, preset):
    return [
        "--preset",
        preset,
        "--from",
        "scratch",
        "--batch-size",
        2,
        "--crop-frames",
        32,
        *sets(model=TINY[name][1], pitch_batch_size=2, phase_batch_size=2),
    ]


def write_wav(path, wave=PHRASE[:12000], rate=24000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, rate, **options)
    return path


def read_wav(path):
    return soundfile.read(path, dtype="float32")[0]


def snapshot(folder):
    """Every visible file's bytes."""
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(name): (folder / name).read_bytes() for name in files if not any(part[0] == "." for part in name.parts)}
