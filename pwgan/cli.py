"""The `pwgan` command. Each job is imported only when it runs."""

import atexit
import os
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .arguments import build_parser
from .deploy import require_export_extra

if TYPE_CHECKING:
    from .engines import EngineOptions
    from .training.planning import Request

SETTING_FLAGS = (
    "max_steps", "max_minutes", "batch_size", "crop_frames", "gradient_accumulation", "seed", "save_every",
    "eval_every", "num_workers", "mixed_precision",
)  # fmt: skip


def settings_from(args: Namespace) -> dict[str, Any]:
    """What the YAML file and the flags ask for, flags last."""
    from processing.files import naming

    from .settings import merged, parse_yaml
    from .training.config import read_settings

    layers = [read_settings(args.config) if args.config else {}]
    layers.append({name: value for name in SETTING_FLAGS if (value := getattr(args, name, None)) is not None})
    if (rate := getattr(args, "learning_rate", None)) is not None:
        layers.append({"generator_optimizer": {"learning_rate": rate}})
    for assignment in getattr(args, "set", []):
        path, equals, text = assignment.partition("=")
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE, not {assignment}")
        with naming(f"--set {path}"):
            layer: Any = parse_yaml(text)
        for key in reversed(path.split(".")):
            layer = {key: layer}
        layers.append(layer)
    return merged(*layers, {"preset": args.preset} if getattr(args, "preset", None) else {})


def engine_options(args: Namespace) -> "EngineOptions":
    from .engines import EngineOptions

    device = "cpu" if getattr(args, "ngpu", None) == 0 else args.device
    quick_start = not getattr(args, "torch", True)  # `evaluate` compares models in torch
    return EngineOptions(device, args.dtype, args.threads, getattr(args, "mel_from", None), quick_start)


def synthesize(args: Namespace) -> int:
    from processing.postprocess import PostProcessing

    from .engines import load_engine
    from .inputs import MelOptions, check_only_recording, list_inputs
    from .synthesize import synthesize

    post = PostProcessing(**{name: getattr(args, name) for name in PostProcessing.__dataclass_fields__})
    inputs = list_inputs([*args.inputs, *filter(None, [args.test_metadata])], args.output_dir)
    check_only_recording(inputs)
    if args.checkpoint or args.config or args.generator_type:
        from .convert.recipe import checkpoint_engine

        engine = checkpoint_engine(args, engine_options(args))
    else:
        engine = load_engine(args.model or "default", engine_options(args))
    mel_options = MelOptions(args.log_base, not args.no_mel_check)
    return int(synthesize(inputs, args.output_dir, engine, args.seed, mel_options, post, args.float) > 0)


def demo(args: Namespace) -> None:
    from .demo import demo
    from .engines import load_engine

    demo(load_engine(args.model, engine_options(args)), args.output_dir, args.seed)


def prepare(args: Namespace) -> None:
    from .training.config import definition_in

    definition = definition_in(settings_from(args))
    from .training.prepare import prepare

    prepare(args.corpus, args.output_dir, definition, args.workers)


def training_request(args: Namespace, output: Path, *source: Any) -> "Request":
    """What `train` and `run` share. `source` makes a `DataSource`."""
    settings = settings_from(args)
    if (args.ngpu or 0) > int(os.environ.get("WORLD_SIZE", "1")):
        raise ValueError(
            f"for {args.ngpu} GPUs, train with `accelerate launch --num_processes {args.ngpu} -m pwgan train`"
        )
    from .training.clips import DataSource
    from .training.planning import Request

    return Request(DataSource(*source), output, args.start_from, settings, args.ngpu == 0)


def train(args: Namespace) -> int:
    if args.dev_metadata and not args.train_metadata:
        raise ValueError("--dev-metadata goes with --train-metadata; --data finds its own dev split")
    if args.train_metadata and not Path(args.train_metadata).exists():
        raise ValueError(f"{args.train_metadata}: no such file")
    request = training_request(args, args.output_dir, args.data or args.train_metadata, args.dev_metadata, args.mels)
    from .training.loop import train

    request.push_to_hub, request.public = args.push_to_hub, args.public
    return (stop := train(request, args.began)) and 128 + stop


def evaluate(args: Namespace) -> int:
    from .evaluation.evaluate import EvaluationOptions, evaluate

    options = EvaluationOptions(args.seconds, args.seed, args.seeds, args.smooth, not args.no_notes)
    return int(evaluate(args.recordings, args.output_dir, args.model or ["default"], options, engine_options(args)) > 0)


def export(args: Namespace) -> None:
    if args.int8 != bool(args.calibration):
        raise ValueError("--int8 and --calibration DATA go together")
    if not args.voc_ckpt and not (args.model and args.output_dir):
        raise ValueError("give a MODEL and -o DIR")
    require_export_extra()
    from .deploy.export import export
    from .model_folder import load_model

    if args.voc_ckpt:
        from .convert.recipe import export_checkpoint

        return export_checkpoint(args)
    return export(load_model(args.model), args.output_dir, args.calibration, args.openutau, args.model)


def convert(args: Namespace) -> None:
    from .convert.convert import convert

    convert(args.checkpoint, args.output_dir, args.config, args.stats, args.push_to_hub, args.public)


def run(args: Namespace) -> int:
    from .stages import run

    return run(args)


def _recipe_command(args: Namespace) -> int | None:
    from .convert import recipe

    return getattr(recipe, args.command)(args)


HANDLERS = {handler.__name__: handler for handler in (synthesize, demo, prepare, train, evaluate, export, convert, run)}


def main(argv: Sequence[str] | None = None) -> int:
    began, args = time.monotonic(), build_parser().parse_args(argv)
    args.began = began
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    from .messages import describe_error, is_user_error, notice

    if args.ignored:
        notice(f"No meaning here, and ignored: {', '.join(args.ignored)}")
    try:
        return HANDLERS.get(args.command, _recipe_command)(args) or 0
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("PWGAN_DEBUG") or not (isinstance(error, KeyboardInterrupt) or is_user_error(error)):
            raise
        from .settings import SettingError

        stopped = isinstance(error, KeyboardInterrupt)
        from_file = isinstance(error, SettingError) and getattr(args, "config", None)
        where = f"{args.config}{' or --set' if getattr(args, 'set', None) else ''}: " if from_file else ""
        notice("Interrupted." if stopped else f"pwgan: error: {where}{describe_error(error)}")
        return 130 if stopped else 1


def run_script(*command: str) -> None:
    """As a program: `pwgan` itself, or with its command given, `train.py` and `export.py`."""
    words, status = [*command, *sys.argv[1:]], None

    @atexit.register  # early, so that it runs after the libraries' own handlers
    def skip_teardown() -> None:
        """Freeing torch's and transformers' modules takes longer than a short clip. The files are closed by now."""
        if status is not None and words[0] in ("synthesize", "demo"):
            for stream in filter(None, (sys.stdout, sys.stderr)):  # None if the shell closed it
                stream.flush()
            os._exit(status)

    sys.exit(status := main(words))
