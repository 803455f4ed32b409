"""The command line's flags. Nothing heavy is imported here."""

import argparse
from pathlib import Path
from typing import Any

from . import __version__

TORCH_HELP = "run the bundled model in torch on a CPU too; its ONNX graph starts seconds sooner"
MODEL_HELP = "`default`, a model folder, a Hub id, an export's .onnx file, `griffin-lim` or `world`"
CORPUS_HELP = "Opencpop, a folder of recordings or a Hugging Face dataset"
SMOOTHINGS = "median", "rate", "cepstrum", "bands", "rank", "dct", "savgol", "wiener", "median2d", "gaussian"
QUANTISER_TUNING = (
    "--algo", "--round_type", "--hist_percent", "--batch_size", "--batch_num", "--weight_bits", "--activation_bits",
    "--is_full_quantize", "--bias_correction", "--onnx_format", "--save_model_path", "--model_filename",
    "--params_filename",
)  # fmt: skip


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0", "yes", "no"):
        raise ValueError(text)
    return text.lower() in ("true", "1", "yes")


def path(text: str) -> Path:
    """A shell leaves the ~ of `--rootdir=~/data` alone, and the recipe's scripts are written that way."""
    return Path(text).expanduser()


def place(text: str) -> str:
    """A path or a Hub id."""
    return str(path(text)) if text.startswith("~") else text


def count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def _hub_flags(parser: Any) -> None:
    parser.add_argument("--push-to-hub", metavar="ORG/NAME", help="upload the model; a new repository is private")
    parser.add_argument("--public", action="store_true", help="make a new repository public")


def _engine_flags(parser: Any) -> None:
    parser.add_argument("--seed", type=count, default=0, help="of the noise (default: 0)")
    parser.add_argument("--device", help="cpu, cuda, cuda:N or, for ONNX, tensorrt (default: the best present)")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="of torch's weights"
    )
    parser.add_argument("--threads", type=count, help="CPU threads (default: all cores)")


def _settings_flags(parser: Any) -> None:
    parser.add_argument(
        "--preset", help="singing (default), opencpop, openutau, hifigan_v1 to _v3, mb_melgan, style_melgan, vocos"
    )
    parser.add_argument("--config", type=path, help="a YAML file of settings, ours or the recipe's")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="any setting, such as loss.stft=2"
    )


def _training_flags(parser: Any) -> None:
    _settings_flags(parser)
    parser.add_argument(
        "--from", type=place, dest="start_from", metavar="MODEL", help="a model to fine-tune, or `scratch`"
    )
    parser.add_argument("--max-steps", "--max-iter", type=int)
    parser.add_argument("--max-minutes", type=float, help="counted from the start of `train`, or of `run`'s stage 1")
    for name in (
        "batch-size",
        "crop-frames",
        "gradient-accumulation",
        "seed",
        "save-every",
        "eval-every",
        "num-workers",
    ):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--learning-rate", type=float, help="the generator's")
    parser.add_argument("--mixed-precision", choices=("auto", "no", "bf16", "fp16"))
    parser.add_argument("--ngpu", type=count, help="0 keeps to the CPU; for several GPUs use `accelerate launch`")


def _synthesize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", nargs="*", type=path, metavar="INPUT", help="audio, .npy log-mel, folder or metadata.jsonl"
    )
    parser.add_argument("-o", "--output-dir", type=path, required=True, metavar="DIR")
    parser.add_argument("--model", type=place, help=f"{MODEL_HELP} (default: default)")
    _engine_flags(parser)
    parser.add_argument("--torch", action="store_true", help=TORCH_HELP)
    parser.add_argument("--log-base", choices=("10", "e", "2", "db"), help="of the .npy mels, if it is not the model's")
    parser.add_argument("--no-mel-check", action="store_true", help="render mels that look mis-scaled, too")
    parser.add_argument(
        "--mel-from", metavar="MODEL", help="the mel definition for griffin-lim and world (default: Opencpop's)"
    )
    parser.add_argument("--float", action="store_true", help="write 32-bit float WAV, not 16-bit")
    post = parser.add_argument_group("post-processing, all off by default")
    post.add_argument(
        "--smooth-mel", type=float, metavar="FRAMES", help="blur the mel over time first, by this deviation"
    )
    post.add_argument("--declick", action="store_true", help="mend isolated spikes")
    post.add_argument("--high-pass", type=float, metavar="HZ")
    post.add_argument("--low-pass", type=float, metavar="HZ")
    post.add_argument("--gate", type=float, metavar="DB", help="mute what stays under this level, such as -60")
    post.add_argument("--fade", type=float, metavar="MS", help="fade in and out")
    level = post.add_mutually_exclusive_group()
    level.add_argument("--peak", type=float, metavar="DB", help="normalise the peak, such as -1")
    level.add_argument("--loudness", type=float, metavar="LUFS", help="normalise the loudness, such as -23")
    post.add_argument("--output-rate", type=int, metavar="HZ")
    recipe = parser.add_argument_group("the recipe's flags")
    for name in ("checkpoint", "config", "test-metadata"):
        recipe.add_argument(f"--{name}", type=path)
    recipe.add_argument("--generator-type", choices=("pwgan", "hifigan", "mb_melgan", "style_melgan"))
    recipe.add_argument("--ngpu", type=count)


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output-dir", type=path, default=Path("pwgan-demo"), metavar="DIR")
    parser.add_argument("--model", type=place, default="default", help=MODEL_HELP)
    _engine_flags(parser)
    parser.add_argument("--torch", action="store_true", help=TORCH_HELP)


def _prepare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=place, help=CORPUS_HELP)
    parser.add_argument("-o", "--output-dir", type=path, required=True, metavar="DUMP")
    parser.add_argument("--workers", type=count, help="(default: one for each core)")
    _settings_flags(parser)


def _train(parser: argparse.ArgumentParser) -> None:
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument("--data", type=place, help=f"{CORPUS_HELP}, or a dump")
    data.add_argument("--train-metadata", type=place, help="the recipe's way to name a dump")
    parser.add_argument("--dev-metadata", type=path)
    parser.add_argument("-o", "--output-dir", type=path, required=True, metavar="DIR")
    parser.add_argument("--mels", type=path, metavar="DIR", help="an acoustic model's raw log-mels, as <id>.npy")
    _training_flags(parser)
    _hub_flags(parser)
    parser.add_argument("--run-benchmark", "--profiler_options", action=Ignored)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recordings", nargs="+", type=path, help="audio files or folders")
    parser.add_argument("-o", "--output-dir", type=path, required=True, metavar="DIR")
    parser.add_argument("--model", type=place, action="append", help=f"{MODEL_HELP}; repeat it to compare")
    parser.add_argument("--seconds", type=float, default=10.0, help="scored from each clip's start (default: 10)")
    parser.add_argument("--seeds", type=count, default=1, help="noise seeds to average over (default: 1)")
    parser.add_argument("--smooth", choices=SMOOTHINGS, help="smooth the mels first")
    parser.add_argument("--no-notes", action="store_true", help="skip the held-note checks")
    _engine_flags(parser)


def _export(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="`default`, a model folder or a Hub id")
    parser.add_argument("-o", "--output-dir", type=path, metavar="DIR")
    parser.add_argument("--int8", action="store_true", help="also write a quantised model; needs --calibration")
    parser.add_argument("--calibration", type=path, metavar="DATA", help="recordings, mels, a dump or a metadata.jsonl")
    parser.add_argument("--openutau", action="store_true", help="also write an .oudep for OpenUtau")
    recipe = parser.add_argument_group("the recipe's flags")
    recipe.add_argument("--type", choices=("voc",))
    recipe.add_argument("--voc", help="such as pwgan_opencpop")
    for name in ("voc_config", "voc_ckpt", "voc_stat", "inference_dir"):
        recipe.add_argument(f"--{name}", type=path)
    recipe.add_argument("--ngpu", action=Ignored)


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=path, help="a .pdz, a .pkl, a HiFi-GAN generator file, or its folder")
    parser.add_argument("-o", "--output-dir", type=path, required=True, metavar="DIR")
    parser.add_argument("--config", type=path, help="(default: found beside the checkpoint)")
    parser.add_argument("--stats", type=path, help="(default: found beside the checkpoint)")
    _hub_flags(parser)


def _run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=place, help=CORPUS_HELP)
    parser.add_argument("-o", "--output-dir", type=path, required=True, metavar="DIR")
    parser.add_argument(
        "--stage", type=int, choices=range(5), default=0, help="prepare, train, synthesize, export, quantise"
    )
    parser.add_argument("--stop-stage", type=count, default=4)
    _training_flags(parser)


def _preprocess(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rootdir", type=place, required=True)
    parser.add_argument("--dumpdir", type=path, required=True)
    parser.add_argument("--config", type=path)
    parser.add_argument(
        "--dataset", default="opencpop", choices=("opencpop",), help="for any other, use `pwgan prepare`"
    )
    parser.add_argument("--dur-file", type=path)
    parser.add_argument("--cut-sil", type=boolean, default=False)
    parser.add_argument("--num-cpu", type=count)


def _compute_statistics(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metadata", type=path, required=True)
    parser.add_argument("--field-name", default="feats", choices=("feats",))
    parser.add_argument("--output", type=path, help="(default: feats_stats.npy in the split's folder)")
    parser.add_argument("--use-relative-path", action=Ignored)


def _normalize(parser: argparse.ArgumentParser) -> None:
    for name in ("metadata", "dumpdir", "stats"):
        parser.add_argument(f"--{name}", type=path, required=True)
    parser.add_argument("--skip-wav-copy", action="store_true")


def _quantize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dev-metadata", type=path, required=True)
    parser.add_argument("--inference_dir", type=path, required=True)
    parser.add_argument("--model_name", required=True)
    for flag in QUANTISER_TUNING:
        parser.add_argument(flag)


class Ignored(argparse.Action):
    """A flag of the recipe that changes nothing here."""

    def __init__(self, option_strings: list[str], dest: str) -> None:
        super().__init__(option_strings, dest, nargs="?", help=argparse.SUPPRESS)

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: str | None = None
    ) -> None:
        namespace.ignored = [*namespace.ignored, option_string]


COMMANDS = {
    "synthesize": (_synthesize, "turn recordings or mels into WAV files", []),
    "demo": (_demo, "sing a short synthetic phrase; needs no input", []),
    "prepare": (_prepare, "turn a corpus into the recipe's dump", []),
    "train": (_train, "train or fine-tune a vocoder; the same command resumes", []),
    "evaluate": (_evaluate, "score models side by side, with a report to look at and listen to", []),
    "export": (_export, "write ONNX, int8 and OpenUtau files", ["dygraph_to_static"]),
    "convert": (_convert, "turn a PaddleSpeech, parallel_wavegan or HiFi-GAN checkpoint into a model folder", []),
    "run": (_run, "the recipe's stages 0 to 4", []),
    "preprocess": (_preprocess, "the recipe's preprocess.py", []),
    "compute_statistics": (_compute_statistics, "the recipe's compute_statistics.py", ["compute-statistics"]),
    "normalize": (_normalize, "the recipe's normalize.py", []),
    "quantize": (_quantize, "the recipe's PTQ_static.py", ["quantise", "PTQ_static"]),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pwgan", description="Turn mel spectrograms into singing.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (add_flags, summary, aliases) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, aliases=aliases)
        add_flags(command)
        command.add_argument("--verbose", action=Ignored)
        command.set_defaults(command=name, ignored=[])
    return parser
