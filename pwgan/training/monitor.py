"""Scores on fixed dev clips, TensorBoard, and the best model so far with its card."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from processing.excerpts import excerpt_start
from processing.files import read_json, staged, write_text
from processing.mel import MelDefinition, log_mel

from .. import cards
from ..model_folder import DISCRIMINATOR, load_model, write_model
from ..plots import mel_figure
from ..settings import flattened
from .clips import Clip, TrainingData, minutes_of
from .losses import stft_distance
from .state import State, folded_copy

RECORD = "training.json"
DEV_CLIPS, DEV_SECONDS, SAMPLE_CLIPS = 8, 5, 2
FAINT = 10 ** (-30 / 20)  # of the training clips' median peak


def _scored_clips(data: TrainingData, second: int) -> tuple[str, list[Clip]]:
    """A split's name and clips. Scraps and faint clips are passed over, since they would choose a model by chance."""
    frames, peak = np.median([(clip.frames, clip.peak) for clip in data.train], 0)

    def telling(clips: list[Clip]) -> list[Clip]:
        return [clip for clip in clips if clip.frames >= min(second, frames / 2) and clip.peak >= FAINT * peak]

    split, clips = ("dev", dev) if (dev := telling(data.dev)) else ("training", telling(data.train) or data.train)
    return split, clips[:DEV_CLIPS]


class Monitor:
    def __init__(self, run: Path, data: TrainingData, origin: dict[str, Any], name: str, state: State) -> None:
        self.run, self.data, self.origin, self.name = run, data, origin, name
        hop, rate = state.config.definition.hop_length, state.config.definition.sampling_rate
        self.frames, (self.split, clips) = DEV_SECONDS * rate // hop, _scored_clips(data, rate // hop)
        starts = [int(excerpt_start(clip.wave.read(), rate, DEV_SECONDS) * rate) // hop for clip in clips]
        self.excerpts = [(clip, min(start, clip.frames - 1)) for clip, start in zip(clips, starts, strict=True)]
        self.writer = SummaryWriter(str(run / "logs"), purge_step=state.step + 1 if state.step else None)
        self.best = read_json(run / RECORD) if (run / RECORD).exists() else {}

    def log(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    @torch.no_grad()
    def score(self, model: Any, step: int | None, device: torch.device) -> dict[str, float]:
        """From the mel alone, with fixed noise. With a `step`, samples are logged."""
        definition, scores = MelDefinition.of(model.config), []
        hop, rate = definition.hop_length, definition.sampling_rate
        for index, (clip, start) in enumerate(self.excerpts):
            mel = clip.mel(start, start + self.frames)
            real = clip.wave.read(start * hop, (start + len(mel)) * hop)
            fake = model.to(device)(mel, seed=0).cpu()
            mels = {"recording": log_mel(real, definition), "generated": log_mel(fake.numpy(), definition)}
            scores.append((definition.distance_db(*mels.values()), stft_distance(fake.numpy(), real)))
            if index < SAMPLE_CLIPS and step is not None:
                self.writer.add_audio(f"dev/{index}/generated", fake.clamp(-1, 1), step, rate)
                self.writer.add_audio(f"dev/{index}/recording", real.clip(-1, 1), step, rate)
                self.writer.add_figure(f"dev/{index}/mel", mel_figure(mels, definition), step, close=False)
        model.cpu()
        return dict(zip(("mel_error_db", "stft_distance"), np.mean(scores, 0).tolist(), strict=True))

    def evaluate(self, state: State, stand_in: bool = False) -> dict[str, float]:
        """Score the generator, and make it the run's model if it is the best so far.

        A stand-in is scored only because the run was stopped. It gives way to the next, so that a stop changes nothing.
        """
        model = folded_copy(state.generator.module)
        scores = self.score(model, state.step, state.accelerator.device)
        self.log({f"dev/{name}": value for name, value in scores.items()}, state.step)
        self.writer.flush()
        # Adversarial training trades spectral distance for realism, so its models compete only with each other.
        adversarial = bool(state.discriminator and state.discriminator.updates)
        excerpts = [[clip.checksum, clip.peak, start] for clip, start in self.excerpts]
        record = {"adversarial": adversarial, "step": state.step, "scores": scores, "excerpts": excerpts}
        record |= {"stand_in": True} if stand_in else {}
        comparable = self.has_contender and self.best["adversarial"] == adversarial
        if comparable and self.best.get("excerpts") != excerpts:  # its scores are from other audio
            anew = self.score(load_model(str(self.run)), None, state.accelerator.device)
            self.best |= {"scores": anew, "excerpts": excerpts}
        if np.isfinite(scores["stft_distance"]) and (
            not comparable or scores["stft_distance"] <= self.best["scores"]["stft_distance"]
        ):
            discriminator = folded_copy(state.discriminator.module) if state.discriminator and adversarial else None
            with staged(self.run, [DISCRIMINATOR] if discriminator else []) as stage:
                write_model(stage, model, discriminator, self.card(model, state, scores))
                write_text(stage / RECORD, json.dumps(record, indent=2) + "\n")
                cards.keep_edited_card(self.run)
            self.best = record
        return scores

    @property
    def has_model(self) -> bool:
        return bool(self.best) and (self.run / "model.safetensors").exists()

    @property
    def has_contender(self) -> bool:
        return self.has_model and not self.best.get("stand_in")

    def card(self, model: Any, state: State, scores: dict[str, float]) -> str:
        data, minutes = self.data, minutes_of(self.data.train, state.config.definition)
        facts = {
            "corpus": self.origin["corpus"],
            "training clips": f"{len(data.train)} ({minutes:.1f} minutes)",
            "dev clips": len(data.dev),
            "mels": "predicted" if data.predicted else "from the recordings",
            "started from": self.origin["from"],
        }
        settings = {
            key: value
            for key, value in flattened(dataclasses.asdict(state.config)).items()
            if not key.startswith("features.")
        }
        if state.discriminator is None:
            settings = {key: value for key, value in settings.items() if "discriminator" not in key}
        where = f"up to {DEV_SECONDS} s each of up to {DEV_CLIPS} {self.split} clips"
        sections = {
            "Data": cards.table(facts, ("fact", "value")),
            "Scores": f"On {where}; lower is better. These are not a listening test.\n\n"
            + cards.table({name: f"{value:.3f}" for name, value in scores.items()}, ("score", "value")),
            "Settings": cards.table({"preset": self.origin["preset"], **settings}),
        }
        summary = f"Trained with pwgan for {state.step} steps."
        if self.origin["credits"]:
            summary += " It derives from another model, whose licence and credits follow."
            sections |= self.origin["credits"]
        return cards.model_card(model, self.name, summary, sections)
