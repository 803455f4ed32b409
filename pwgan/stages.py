"""`pwgan run`: the recipe's stages 0 to 4, in one folder."""

from argparse import Namespace
from pathlib import Path

from processing import dump
from processing.mel import MelDefinition
from processing.postprocess import PostProcessing

from . import cli, model_folder
from .deploy import WHOLE, require_export_extra
from .engines import EngineOptions, load_engine
from .inputs import MelOptions, list_inputs
from .messages import notice
from .synthesize import synthesize
from .training.checkpoints import list_checkpoints, read_header
from .training.config import definition_in
from .training.loop import train
from .training.planning import plan_resumed_run
from .training.prepare import prepare


def run(args: Namespace) -> int:
    if args.stop_stage < args.stage:
        raise ValueError(f"--stop-stage {args.stop_stage} comes before --stage {args.stage}")
    if args.stop_stage >= 3:
        require_export_extra()  # now, and not after days of training
    if args.output_dir.resolve().is_relative_to(Path(args.corpus).resolve()):
        raise ValueError(f"{args.output_dir}: inside the corpus, its samples would be taken for recordings")
    data, model, samples, exported = (args.output_dir / name for name in ("dump", "model", "test", "inference"))
    request = cli.training_request(args, model, str(data))

    def prepare_stage() -> None:
        if checkpoints := list_checkpoints(model):
            definition = plan_resumed_run(request, read_header(checkpoints[-1]))[0].config.definition
        elif args.start_from in (None, "scratch"):
            definition = definition_in(request.settings)
        else:
            definition = MelDefinition.of(model_folder.load_config(args.start_from))
        prepare(args.corpus, data, definition)

    def train_stage() -> int:
        stop = train(request)
        return stop and 128 + stop

    def synthesize_stage() -> int:
        listed = next(
            path
            for split in ("test", "dev", "train")
            if (path := dump.find_metadata(data, split)) and path.stat().st_size
        )
        engine = load_engine(str(model), EngineOptions("cpu" if args.ngpu == 0 else None))
        return int(synthesize(list_inputs([listed]), samples, engine, 0, MelOptions(), PostProcessing()) > 0)

    def export_stage() -> None:
        from .deploy.export import export

        export(model_folder.load_model(str(model)), exported, source=str(model))

    def quantise_stage() -> None:
        from .deploy.export import quantize_export

        quantize_export(exported, exported, data)

    stages = [
        ("prepare", [], prepare_stage),
        ("train", [data / "train"], train_stage),
        ("synthesize", [data / "train", model / "config.json"], synthesize_stage),
        ("export", [model / "config.json"], export_stage),
        ("quantise", [data / "train", exported / WHOLE], quantise_stage),
    ]
    for number, (name, needs, stage) in list(enumerate(stages))[args.stage : args.stop_stage + 1]:
        if missing := [path for path in needs if not path.exists()]:
            raise ValueError(f"{missing[0]} is missing: run the stages before {number} first")
        notice(f"Stage {number}: {name}")
        if code := stage():
            return code
    return 0
