"""Every feature on the CPU, beside its fastest peer: `python -m benchmarks.cpu -o DIR`. Needs the `export` extra."""

import argparse
import functools
import itertools
import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import librosa
import numpy as np
import onnxruntime
import soundfile
import threadpoolctl
import torch

from processing.mel import MelDefinition, log_mel
from processing.voice import phrase
from pwgan import DEFAULT_MODEL, OnnxVocoder, PWGanConfig, PWGanModel, VocosConfig
from pwgan.deploy.export import export

from . import ours, peers
from .measure import available_mb, median_race
from .report import write_report

MEL, STREAM_FRAMES = MelDefinition(), 9  # 48 ms
TRAINING_BATCH = 4  # at the recipe's 8, the peer needs more memory than most machines have
PRESETS = ("opencpop", "hifigan_v1", "hifigan_v2", "hifigan_v3", "mb_melgan", "style_melgan", "vocos")
PEER_COMMAND = """
import sys, numpy, soundfile, torch
from benchmarks import peers
with torch.no_grad():
    wave = peers.generator("hifigan_v2").inference(torch.from_numpy(numpy.load(sys.argv[1])))
soundfile.write(sys.argv[2], wave.numpy(), 24000)
"""


@functools.cache
def clip(seconds):
    wave = np.resize(phrase(24000), round(seconds * 24000))
    return wave, log_mel(wave, MEL)


@functools.cache
def model(name):
    if name == "default":
        return PWGanModel.from_pretrained(DEFAULT_MODEL)
    return (
        PWGanModel(PWGanConfig(source="harmonic", layers=0)).eval() if name == "small source" else ours.generator(name)
    )


@functools.cache
def peer(name):
    if name != "vocos":
        network = peers.generator(name)
        return torch.no_grad()(lambda mel: network.inference(torch.from_numpy(mel)))
    config = VocosConfig()
    backbone = peers.vocos("models").VocosBackbone(80, config.channels, config.intermediate_channels, config.layers)
    head = peers.vocos("heads").ISTFTHead(config.channels, 512, 128)
    return torch.no_grad()(lambda mel: head(backbone(torch.from_numpy(mel).T[None])))


class Bench:
    """Each method gives rows of (work, interface, peer's name, ours, the peer's); the last two take a clip's length."""

    def __init__(self, folder, threads):
        self.folder, self.threads = folder, threads

    def exported(self, name, file="model.onnx"):
        if not (folder := self.folder / "exports" / name).joinpath(file).exists():
            soundfile.write(calibration := self.folder / "exports" / "phrase.wav", clip(4)[0], 24000)
            export(model(name), folder, calibration if "quantized" in file else None)
        return folder / file

    def onnx(self, name, file="model.onnx"):
        runtime = functools.cache(lambda: OnnxVocoder(self.exported(name, file), "cpu", self.threads))
        return lambda seconds: runtime()(clip(seconds)[1], seed=0)

    @functools.cached_property
    def peer_session(self):
        """The peer's recipe generator, exported as it is."""
        if not (path := self.folder / "exports" / "peer.onnx").exists():
            example, axes = (
                (torch.zeros(1, 1, 1280), torch.zeros(1, 80, 14)),
                {"noise": {2: "samples"}, "mel": {2: "frames"}},
            )
            torch.onnx.export(
                peers.generator("opencpop"), example, path, input_names=list(axes), dynamic_axes=axes, dynamo=False
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        return onnxruntime.InferenceSession(path, options)

    def peer_onnx(self, seconds):
        mel = np.pad(clip(seconds)[1], ((2, 2), (0, 0)), "edge").T[None]
        noise = np.random.default_rng(0).standard_normal((1, 1, (mel.shape[2] - 4) * 128), np.float32)
        return self.peer_session.run(None, {"noise": noise, "mel": np.ascontiguousarray(mel)})

    def command(self, *words):
        """Run a new interpreter; returns its peak megabytes."""
        environment = os.environ | {"OMP_NUM_THREADS": str(self.threads)}
        timed = subprocess.run(
            ["time", "-f", "%M", sys.executable, *map(str, words)], env=environment, capture_output=True, check=True
        )
        return int(timed.stderr.split()[-1]) / 1000

    def mel_file(self, seconds):
        if not (path := self.folder / "exports" / f"{seconds}.npy").exists():
            np.save(path, clip(seconds)[1])
        return path

    def features(self):
        bank = librosa.filters.mel(sr=24000, n_fft=512, n_mels=80, fmin=30)

        def theirs(seconds):
            return np.log10(
                np.maximum(bank @ np.abs(librosa.stft(clip(seconds)[0], n_fft=512, pad_mode="reflect")), 1e-10)
            )

        yield "log-mel", "Python", "librosa", lambda seconds: log_mel(clip(seconds)[0], MEL), theirs

    def generators(self):
        def in_torch(network):
            return lambda seconds: network(torch.from_numpy(clip(seconds)[1]), seed=0)

        def by_peer(name):
            return lambda seconds: peer(name)(clip(seconds)[1])

        for name in PRESETS:
            yield name, "Python", "its own", in_torch(model(name)), by_peer(name)
            against, theirs = ("its export", self.peer_onnx) if name == "opencpop" else ("its own", by_peer(name))
            yield name, "ONNX", against, self.onnx(name), theirs
        yield (
            "opencpop, bfloat16",
            "Python",
            "its export",
            in_torch(ours.generator("opencpop").bfloat16()),
            self.peer_onnx,
        )
        for rival in ("hifigan_v2", "mb_melgan"):
            yield "small source", "Python", rival, in_torch(model("small source")), by_peer(rival)
        yield "default", "Python", "opencpop", in_torch(model("default")), by_peer("opencpop")
        yield "default", "ONNX", "hifigan_v2", self.onnx("default"), by_peer("hifigan_v2")
        yield "default, int8", "ONNX", "hifigan_v2", self.onnx("default", "model_quantized.onnx"), by_peer("hifigan_v2")

    def streaming(self):
        def streamed(runtime):
            return lambda seconds: sum(
                map(len, runtime().stream(torch.from_numpy(clip(seconds)[1]).split(STREAM_FRAMES), seed=0))
            )

        yield "default, streamed", "Python", None, streamed(lambda: model("default")), None
        runtime = functools.cache(
            lambda: OnnxVocoder(self.exported("default", "model_streaming.onnx"), "cpu", self.threads)
        )
        yield "default, streamed", "ONNX", None, streamed(runtime), None

    def commands(self):
        def synthesize(*flags):
            flags += "-o", self.folder / "exports", "--threads", self.threads, "--device", "cpu"
            return lambda seconds: self.command("-m", "pwgan", "synthesize", self.mel_file(seconds), *flags)

        def theirs(seconds):
            return self.command("-c", PEER_COMMAND, self.mel_file(seconds), self.folder / "exports" / "peer.wav")

        yield "synthesize", "command", "hifigan_v2 in a script", synthesize(), theirs
        yield "synthesize --torch", "command", "hifigan_v2 in a script", synthesize("--torch"), theirs

    def once(self):
        """Work whose size is fixed: (work, interface, peer's name, audio seconds, a maker of the pair)."""

        def prepare():
            (corpus := self.folder / "exports" / "corpus").mkdir(exist_ok=True)
            for number in range(180):
                soundfile.write(corpus / f"{number}.flac", clip(10)[0], 24000)
            return {
                "ours": lambda: self.command(
                    "-m", "pwgan", "prepare", corpus, "-o", corpus.with_name("dump"), "--workers", self.threads
                )
            }

        yield "--help", "command", None, None, lambda: {"ours": lambda: self.command("-m", "pwgan", "--help")}
        yield "prepare", "command", None, 1800, prepare
        yield (
            "training step",
            "Python",
            "its own",
            None,
            lambda: {
                "ours": ours.training_step("cpu", TRAINING_BATCH),
                "peer": peers.training_step("cpu", TRAINING_BATCH),
            },
        )


def over_lengths(works, lengths, budget, bounded, runs):
    """Skips a side that would take longer than `budget` seconds or, unless `bounded`, more memory than there is."""
    for work in works.values():
        work(lengths[0])
    results, before = {name: {"seconds": 0, "mb": 0} for name in works}, lengths[0]
    for seconds in lengths:
        growth, before = seconds / before, seconds
        fits = [
            name
            for name, last in results.items()
            if last["seconds"] * growth < budget and (name in bounded or last["mb"] * growth < available_mb())
        ]
        clip(seconds)
        sized = {name: functools.partial(works[name], seconds) for name in fits}
        if results := median_race(sized, runs) if fits else {}:
            yield {"audio_seconds": seconds} | results


def measure_clips(bench, args):
    for group in (bench.features, bench.generators, bench.streaming, bench.commands):
        for work, interface, against, mine, theirs in group():
            if re.search(args.only, f"{work} {interface}"):
                allowed = args.budget * (20 if interface == "command" else 1)  # start-up does not grow with the clip
                works = {"ours": mine} | ({"peer": theirs} if theirs else {})
                bounded = () if work == "style_melgan" else ["ours"]
                for row in over_lengths(works, args.seconds, allowed, bounded, args.runs):
                    yield {"work": work, "interface": interface, "against": against} | row


def measure_fixed(bench, args):
    for work, interface, against, seconds, make in bench.once():
        if re.search(args.only, f"{work} {interface}"):
            results = median_race(make(), args.runs, warm=True)
            yield {"work": work, "interface": interface, "against": against, "audio_seconds": seconds} | results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="rows measured earlier stay, unless measured again"
    )
    parser.add_argument("--only", default="", help="a regular expression for the work and its interface")
    parser.add_argument("--seconds", type=float, nargs="+", default=[0.5, 7.0, 300.0])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument(
        "--budget", type=float, default=600, help="skip a measurement that would take more seconds than this"
    )
    parser.add_argument("--runs", type=int, default=1, help="of each race; the one with the median ratio counts")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    (args.output / "exports").mkdir(parents=True, exist_ok=True)
    stored = args.output / "cpu.json"
    rows = json.loads(stored.read_text()) if stored.exists() else {}
    # Training comes last, since it changes the allocator for the rest of the process.
    for measure, threads in itertools.product((measure_clips, measure_fixed), args.threads):
        torch.set_num_threads(threads)
        with threadpoolctl.threadpool_limits(threads):
            for row in measure(Bench(args.output, threads), args):
                key = "{work}, {interface}, against {against}, {audio_seconds} s, {} threads".format(threads, **row)
                rows[key], mine, theirs = row | {"threads": threads}, row.get("ours"), row.get("peer")
                stored.write_text(json.dumps(rows, indent=1))
                ratio = f" = {theirs['seconds'] / mine['seconds']:.2f}x" if mine and theirs else ""
                print(
                    key,
                    *(f"| {side['seconds']:.4g} s, {side['mb']:.0f} MB" for side in (mine, theirs) if side),
                    ratio,
                    flush=True,
                )
    write_report(list(rows.values()), args.output)


if __name__ == "__main__":
    main()
