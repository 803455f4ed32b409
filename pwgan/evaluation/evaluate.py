"""`pwgan evaluate`: models side by side on the same recordings."""

import dataclasses
import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from processing.audio import SILENT_PEAK, checked_wave, read_audio, resample
from processing.excerpts import excerpt_start
from processing.files import locked, naming, staged, unique_names
from processing.mel import log_mel

from ..engines import Engine, EngineOptions, load_engine
from ..inputs import Features, Input, list_inputs
from ..messages import describe_error, notice
from ..model_folder import check_nothing_lost
from .metrics import RATE, TITLES, Analysis, compare, smooth_mel, summarise
from .notes import check_notes
from .report import SHOWN_CLIPS, clip_entry, render_report

FORMAT_VERSION = 1
MAX_SECONDS = 600
BUILT_IN = ("default", "griffin-lim", "world")


@dataclass(frozen=True)
class EvaluationOptions:
    seconds: float = 10.0
    seed: int = 0
    seeds: int = 1
    smooth: str | None = None
    notes: bool = True


def _read(item: Input, rate: int, seconds: float, start: float | None = None) -> tuple[np.ndarray, float]:
    """The excerpt to score, and its start in seconds."""
    if item.path.suffix.lower() == ".npy":
        raise ValueError("scores need a recording, not a mel")
    wave = read_audio(item.path, rate)
    start = excerpt_start(wave, rate, seconds) if start is None else start
    return wave[round(start * rate) :][: max(1, round(seconds * rate))], start


def _resynthesise(
    item: Input, real: Analysis, start: float, engine: Engine, options: EvaluationOptions
) -> tuple[Analysis, dict[str, float | None]]:
    """From the mel alone. Returns the first seed's audio, and the scores averaged over the seeds."""
    rate = engine.definition.sampling_rate
    wave = real.wave if rate == RATE else _read(item, rate, options.seconds, start)[0]
    mel, runs = log_mel(wave, engine.definition), []
    unit = engine.definition.to_log10
    features = Features(smooth_mel(mel * unit, options.smooth) / unit if options.smooth else mel, wave=wave)
    for seed in range(options.seed, options.seed + options.seeds):
        began, output = time.perf_counter(), engine.render(features, seed)
        factor = (time.perf_counter() - began) * rate / len(wave)
        output = np.pad(resample(checked_wave(output), rate, RATE), (0, len(real.wave)))[: len(real.wave)]
        runs.append((fake := Analysis.of(output), compare(real, fake) | {"rtf": factor}))
    known = {name: [value for _, scores in runs if (value := scores[name]) is not None] for name in TITLES}
    return runs[0][0], {name: float(np.mean(values)) if values else None for name, values in known.items()}


def _told_apart(names: Sequence[str], folders: Sequence[str]) -> list[str]:
    """Names that repeat get their folder's. No more of a path than that, since reports get shared."""
    counts = Counter(names)
    pairs = zip(names, folders, strict=True)
    return unique_names(f"{folder} {name}".strip() if counts[name] > 1 else name for name, folder in pairs)


def _labels(models: Sequence[str]) -> list[str]:
    paths = [Path(name) if name in BUILT_IN or not Path(name).exists() else Path(name).resolve() for name in models]
    names = [
        f"{path.parent.name} {path.stem}".strip() if path.suffix == ".onnx" or path.name in BUILT_IN else path.name
        for path in paths
    ]
    return _told_apart(names, [path.parent.name for path in paths])


def _check_replaceable(output: Path) -> None:
    scores = output / "scores.json"
    if not (scores.is_file() and scores.read_bytes().split()[:2] == [b"{", b'"format_version":']):
        check_nothing_lost(output, [scores.name, "report.html"])


def _cell(summary: dict[str, float] | None, clips: int) -> str:
    if summary is None:
        return "-"
    return f"{summary['mean']:.3f}" + ("" if summary["clips"] == clips else f" ({summary['clips']} of {clips} clips)")


def _print_table(models: dict[str, Any]) -> None:
    rows = [["", *models]]
    for name, title in TITLES.items():
        rows.append(
            [
                title[: title.rfind(" →" if "→" in title else " ")],
                *(_cell(model["summary"][name], len(model["clips"])) for model in models.values()),
            ]
        )
    if all(notes := [model["notes"] for model in models.values()]):
        rows.append(["notes held", *(f"{sum(note['holds'] for note in sung)}/{len(sung)}" for sung in notes)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    notice("\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows))


def evaluate(
    recordings: Sequence[Path],
    output: Path,
    models: Sequence[str],
    options: EvaluationOptions,
    engine_options: EngineOptions,
) -> int:
    """Returns how many recordings failed. One that fails for any model is left out for all."""
    if not 0 < options.seconds <= MAX_SECONDS or options.seeds < 1:
        raise ValueError(f"--seconds must be above 0 and at most {MAX_SECONDS}, and --seeds at least 1")
    _check_replaceable(output)
    inputs = list_inputs(recordings)
    names = _told_apart([item.name for item in inputs], [item.path.absolute().parent.name for item in inputs])
    engines = dict(zip(_labels(models), (load_engine(name, engine_options) for name in models), strict=True))
    results: dict[str, Any] = {label: {"engine": engine.description, "clips": {}} for label, engine in engines.items()}
    shown, skipped, excerpts = list[dict[str, Any]](), [], {}
    with locked(output), staged(output) as stage:
        for engine in engines.values():  # so that no model's first clip pays for its start-up
            engine.render(
                Features(log_mel(quiet := np.full(RATE // 4, 1e-3, np.float32), engine.definition), wave=quiet), 0
            )
        for item, name in zip(tqdm(inputs, unit="clip", disable=None), names, strict=True):
            try:
                with naming(item.path):
                    wave, start = _read(item, RATE, options.seconds)
                    if np.abs(wave).max() < SILENT_PEAK:
                        raise ValueError("it is silent")
                    real = Analysis.of(wave)
                    outputs = {}
                    for label, engine in engines.items():
                        with naming(f"the output of {label}"):
                            outputs[label] = _resynthesise(item, real, start, engine, options)
            except (ValueError, OSError) as error:
                skipped.append(name)
                notice(f"pwgan: error: {describe_error(error)}")
                continue
            excerpts[name] = {"start": start, "seconds": len(wave) / RATE}
            for label, (_, scores) in outputs.items():
                results[label]["clips"][name] = scores
            if len(shown) < SHOWN_CLIPS:
                shown.append(clip_entry(name, real, {label: fake for label, (fake, _) in outputs.items()}))
        if not shown:
            raise ValueError("no recording could be scored")
        durations = [excerpt["seconds"] for excerpt in excerpts.values()]
        for label, result in results.items():
            result["summary"] = {  # a scrap's time is all overhead, so speed counts by duration
                name: summarise(
                    [scores[name] for scores in result["clips"].values()], durations if name == "rtf" else None
                )
                for name in TITLES
            }
            result["notes"] = check_notes(engines[label], options.seed) if options.notes else []
        everything = {
            "format_version": FORMAT_VERSION,
            "options": dataclasses.asdict(options),
            "skipped": skipped,
            "excerpts": excerpts,
            "models": results,
        }
        (stage / "scores.json").write_text(json.dumps(everything, indent=1, allow_nan=False), encoding="utf-8")
        (stage / "report.html").write_text(render_report(everything, shown), encoding="utf-8")
    _print_table(results)
    notice(f"Wrote {output / 'report.html'} and {output / 'scores.json'}.")
    return len(skipped)
