"""Every generator after the same training budget, beside Griffin-Lim and WORLD: `python -m benchmarks.quality`."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

# A preset's own batches and discriminators would allow a dozen steps in this budget, so all share these.
SHORT_RUN = {
    "batch_size": 2,
    "crop_frames": 88,
    "avoid_silence": True,
    "weight_by_length": True,
    "generator_optimizer": {"kind": "adamw", "learning_rate": 1e-3, "schedule": "linear", "warmup_steps": 20},
    "loss": {"stft": 1, "mel": 2, "adversarial": 0, "feature_matching": 0},
}
GENERATORS = {"opencpop": SHORT_RUN, "hifigan_v2": SHORT_RUN, "mb_melgan": SHORT_RUN, "style_melgan": SHORT_RUN}
GENERATORS |= {"vocos": SHORT_RUN, "singing": {}}
BASELINES = "griffin-lim", "world"
SCORES = "mel_error_db", "gross_pitch_percent", "periodicity_error"


def pwgan(*words):
    command = [sys.executable, "-m", "pwgan", *map(str, words)]
    if status := subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=False).returncode:
        sys.exit(status)  # it has said why


def train(preset, args):
    if not (run := args.output / preset).joinpath("training.json").exists():
        (config := args.output / f"{preset}.yaml").write_text(json.dumps({"preset": preset} | GENERATORS[preset]))
        limits = "--max-minutes", args.minutes, "--eval-every", 10**6
        pwgan("train", "--data", args.train, "-o", run, "--config", config, "--from", "scratch", *limits)
    return run


def row(name, result, args):
    def mean(score, paths):
        return np.mean([value for path in paths if (value := result["clips"][path.stem][score]) is not None])

    steps = json.loads((args.output / name / "training.json").read_text())["step"] if name in GENERATORS else "–"
    cells = [f"{mean('pesq', paths):.2f}" for paths in (args.singing, args.speech)]
    cells += [f"{mean(score, args.singing + args.speech):.3g}" for score in SCORES]
    return " | ".join(["", name, str(steps), *cells, ""]).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a folder of recordings")
    parser.add_argument("singing", type=Path, nargs="+", help="recordings to score")
    parser.add_argument("--speech", type=Path, nargs="+", required=True, help="more of them, with their own PESQ")
    parser.add_argument("-o", "--output", type=Path, required=True, help="models that are already there are kept")
    parser.add_argument("--minutes", type=float, default=5, help="for each generator, on one thread")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    models = [*(train(preset, args) for preset in GENERATORS), *BASELINES]
    flags = [f"--model={model}" for model in models]
    pwgan("evaluate", *args.singing, *args.speech, "-o", args.output / "report", "--no-notes", "--threads", 1, *flags)
    print("| generator | steps | PESQ, singing | PESQ, speech |", " | ".join(SCORES), "|")
    for name, result in json.loads((args.output / "report/scores.json").read_text())["models"].items():
        print(row(name, result, args))


if __name__ == "__main__":
    main()
