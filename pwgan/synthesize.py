"""`pwgan synthesize`: inputs to WAV files."""

import errno
import time
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from processing.audio import check_replaceable, checked_wave, write_audio
from processing.files import naming, unique_names
from processing.pitch import f0_beside
from processing.postprocess import PostProcessing

from .engines import Engine
from .inputs import Input, MelOptions, read_features
from .labels import check_unit
from .messages import describe_error, is_user_error, notice


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of one file, through links and whatever the case."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else None


def synthesize(
    inputs: Sequence[Input],
    output: Path,
    engine: Engine,
    seed: int,
    options: MelOptions,
    post: PostProcessing,
    as_float: bool = False,
) -> int:
    """Returns how many inputs failed. Each is named, and the others go on."""
    rate = engine.definition.sampling_rate
    post.check(rate)
    output.mkdir(parents=True, exist_ok=True)
    protected = {_identity(item.path) for item in inputs} - {None}
    names, failures, audio_seconds, busy_seconds = unique_names(item.name for item in inputs), 0, 0.0, 0.0
    for item, name in zip(bar := tqdm(inputs, unit="file", disable=None), names, strict=True):
        target = output / f"{name}.wav"
        try:
            if _identity(target) in protected:
                raise ValueError(f"{item.path}: its output {target} would overwrite an input: choose another -o folder")
            check_replaceable(target)
            features = read_features(item, engine.definition, engine.statistics, options)
            if engine.uses_f0 and features.f0 is not None:
                with naming(f0_beside(item.path)):
                    check_unit(features.f0, features.mel, features.wave, engine.definition)
            with naming(item.path):
                began = time.perf_counter()
                wave = engine.render(features._replace(mel=post.before(features.mel)), seed)
                busy_seconds, audio_seconds = (
                    busy_seconds + time.perf_counter() - began,
                    audio_seconds + len(wave) / rate,
                )
                del features  # an hour's recording is as large as its output
                with naming("the model's output"):
                    wave, final_rate = post.after(checked_wave(wave), rate)
                lowered = write_audio(target, wave, final_rate, "FLOAT" if as_float else "PCM_16")
        except Exception as error:
            if not is_user_error(error) or getattr(error, "errno", None) == errno.ENOSPC:
                raise
            failures += 1
            named = isinstance(error, ValueError | OSError)  # the others are a lack of memory
            notice(f"pwgan: error: {'' if named else f'{item.path}: '}{describe_error(error)}")
            continue
        if name != item.name:
            notice(f"{item.path}: written as {target.name}")
        if lowered:
            notice(f"{target}: turned down by {lowered:.1f} dB so that it does not clip; --float keeps the level")
        bar.set_postfix_str(f"RTF {busy_seconds / audio_seconds:.3f}")
    if written := len(inputs) - failures:
        speed = (
            f"real-time factor (RTF) {busy_seconds / audio_seconds:.4f}, {audio_seconds / busy_seconds:.1f}x real time"
        )
        notice(
            f"Wrote {written} of {len(inputs)} files ({audio_seconds:.1f} s) to {output} with "
            f"{engine.description}; {speed}."
        )
    return failures
