"""The recipe's own command lines."""

import re
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from processing import dump
from processing.files import locked, read_array, staged, write_array

from ..arguments import QUANTISER_TUNING
from ..deploy import QUANTISED, WHOLE, require_export_extra
from ..engines import Engine, EngineOptions, torch_engine
from ..messages import notice

if TYPE_CHECKING:
    from modeling_pwgan import VocoderModel

RECIPE_TYPES = {
    "pwgan": "pwgan",
    "hifigan": "pwgan_hifigan",
    "mb_melgan": "pwgan_melgan",
    "style_melgan": "pwgan_style_melgan",
}


def preprocess(args: Namespace) -> None:
    from processing.corpus import find_segments

    from ..cli import settings_from
    from ..training.config import definition_in

    if args.cut_sil:
        raise ValueError(
            "--cut-sil true is not supported (it crashes the recipe on Opencpop); use the setting `avoid_silence`"
        )
    segments = find_segments(Path(args.rootdir))
    if segments is None:
        raise ValueError(f"{args.rootdir}: Opencpop needs wavs/, transcriptions.txt, train.txt and test.txt")
    if args.dur_file and args.dur_file.read_bytes() != (segments / "transcriptions.txt").read_bytes():
        raise ValueError(
            f"{args.dur_file}: --dur-file chooses the clips, so it must be the corpus's transcriptions.txt"
        )
    from ..training.prepare import prepare

    prepare(args.rootdir, args.dumpdir, definition_in(settings_from(args)), args.num_cpu, normalise=False)


def compute_statistics(args: Namespace) -> None:
    if dump.is_normalised(args.metadata) and not args.output:
        raise ValueError(f"{args.metadata}: its features are normalised already: give raw/{dump.METADATA}")

    def mels() -> Any:
        for row in dump.read_metadata(args.metadata):
            if (mel := read_array(row["feats"])).ndim != 2 or len(mel) == 0 or not np.isfinite(mel).all():
                raise ValueError(f"{row['feats']}: not a finite [frames, mels] array")
            yield mel

    write_array(
        output := args.output or args.metadata.resolve().parent.with_name(dump.STATISTICS),
        dump.compute_statistics(mels()),
    )
    notice(f"Wrote {output}.")


def normalize(args: Namespace) -> None:
    rows, statistics, folder = (
        dump.read_metadata(args.metadata),
        dump.read_statistics(args.stats),
        args.dumpdir.resolve(),
    )
    if dump.is_normalised(args.metadata) or any(Path(row["feats"]).resolve().parent == folder for row in rows):
        raise ValueError(
            f"{args.metadata}: --metadata must list raw features, and --dumpdir must be another folder than theirs"
        )
    if (folder / dump.METADATA).exists() and not dump.is_normalised(folder / dump.METADATA):
        raise ValueError(f"{args.dumpdir}: its raw features would be lost: choose another --dumpdir")
    with locked(folder), staged(folder) as stage:
        dump.write_normalised(rows, statistics, stage, not args.skip_wav_copy, home=folder)
        np.save(stage / dump.NORMALISED_BY, statistics)
    notice(f"Wrote {len(rows)} clips to {args.dumpdir}.")


def load_checkpoint(
    path: Path, config: Path | None, stats: Path | None, kind: str | None, fallback: Any = None
) -> "VocoderModel":
    """A peer's checkpoint, one of ours, or a model folder. `snapshot_iter_N.pdz` also finds our step N."""
    from .. import model_folder
    from ..training.checkpoints import load_generator
    from .convert import read_peer_model

    model_folder.quiet_libraries()
    path = path.parent if path.name == "model.safetensors" else path
    if not path.exists() and (step := re.fullmatch(r"snapshot_iter_(\d+)\.pdz", path.name)):
        path = ours if (ours := path.with_name(f"step-{int(step[1]):08d}.safetensors")).exists() else path
    if (path / "model.safetensors").is_file() or path.suffix == ".safetensors":
        model = model_folder.load_model(str(path)) if path.is_dir() else load_generator(path)
        if config or stats:
            notice(f"{path} holds its own settings and statistics, so those given as files are ignored.")
    else:
        model = read_peer_model(path, config, stats, fallback, with_discriminator=False).generator
    if kind and RECIPE_TYPES.get(kind) != model.config.model_type:
        raise ValueError(f"{path}: it holds a {type(model).__name__}, not a {kind} generator")
    return model


def checkpoint_engine(args: Namespace, options: EngineOptions) -> Engine:
    if args.model or not args.checkpoint:
        raise ValueError("--config and --generator-type go with --checkpoint, in place of --model")
    fallback = dump.find_statistics(args.test_metadata) if args.test_metadata else None
    return torch_engine(load_checkpoint(args.checkpoint, args.config, None, args.generator_type, fallback), options)


def _quantised_folder(export: Path) -> Path:
    return export.with_name(f"{export.name}_quant")


def export_checkpoint(args: Namespace) -> None:
    from ..deploy.export import export
    from ..deploy.graphs import export_id

    if args.model or not (args.voc and args.inference_dir):
        raise ValueError("--voc_ckpt goes with --voc and --inference_dir, in place of MODEL")
    model = load_checkpoint(args.voc_ckpt, args.voc_config, args.voc_stat, args.voc.rpartition("_")[0])
    folder = args.inference_dir / Path(args.voc).name
    replaced = export_id(folder / WHOLE)
    export(model, folder, args.calibration, args.openutau)
    if replaced not in (None, export_id(folder / WHOLE)):
        for path in (_quantised_folder(folder) / name for name in QUANTISED.values()):
            if export_id(path) == replaced:
                path.unlink()


def quantize(args: Namespace) -> None:
    require_export_extra()
    from ..deploy.export import quantize_export

    given = {flag: value for flag in QUANTISER_TUNING if (value := getattr(args, flag[2:])) is not None}
    if wrong := [flag for flag in ("--weight_bits", "--activation_bits") if given.get(flag, "8") != "8"]:
        raise ValueError(f"{wrong[0]} {given[wrong[0]]} is not supported; only 8 is")
    if given:
        notice(f"No meaning here, where the output is ONNX and a quality gate tunes it; ignored: {', '.join(given)}")
    folder = args.inference_dir / Path(args.model_name).name
    quantize_export(folder, _quantised_folder(folder), args.dev_metadata)
