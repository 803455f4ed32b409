"""Synthesis and a training step on one GPU, beside `parallel_wavegan`: `python -m benchmarks.gpu [-o FILE]`."""

import argparse
import gc
import json
import statistics
import time
from pathlib import Path

import torch

from pwgan import DEFAULT_MODEL, PWGanModel

from . import ours, peers


def measure(work, repeats=15):
    """Median milliseconds, and the peak megabytes reserved, which counts a CUDA graph's own, after a warm-up."""
    gc.collect()
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    for _ in range(4):
        work()
    torch.cuda.empty_cache()  # what cuDNN took to try its algorithms
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return {"ms": statistics.median(times) * 1000, "mb": (torch.cuda.max_memory_reserved() - held) / 1e6}


@torch.no_grad()
def synthesis():
    peer, model, half = (
        peers.generator("opencpop").cuda(),
        ours.generator("opencpop").cuda(),
        ours.generator("opencpop").cuda().half(),
    )
    default = PWGanModel.from_pretrained(DEFAULT_MODEL).cuda()
    for seconds in (0.5, 7, 300):
        mel = torch.randn(int(seconds * 187.5), 80, device="cuda") / 2 - 3
        theirs = measure(lambda mel=mel: peer.inference(mel, torch.randn(len(mel) * 128, 1, device="cuda")), 5)
        for name, one in (("recipe generator", model), ("recipe generator, float16", half), ("default model", default)):
            yield {"work": name, "seconds": seconds, "peer": theirs, "ours": measure(lambda one=one, mel=mel: one(mel))}


def training():
    yield {
        "work": "training step",
        "peer": measure(peers.training_step("cuda")),
        "ours": measure(ours.training_step("cuda")),
    }
    yield {
        "work": "training step without the discriminator",
        "ours": measure(ours.training_step("cuda", adversarial=False)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="also write the rows as JSON")
    output, rows = parser.parse_args().output, []
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for job in (synthesis, training):
        torch.backends.cudnn.benchmark = job is training  # as the peer's trainer and decoder set it
        for row in job():
            rows.append(row)
            mine, peer = row["ours"], row.get("peer")
            ratios = f"; peer {peer['ms']:.1f} ms, {peer['mb']:.0f} MB: {peer['ms'] / mine['ms']:.1f}x" if peer else ""
            print(
                f"{row['work']} {row.get('seconds', '')}: {mine['ms']:.2f} ms, {mine['mb']:.0f} MB{ratios}", flush=True
            )
    print(f"400,000 steps: {(rows[-2]['ours']['ms'] * 300_000 + rows[-1]['ours']['ms'] * 100_000) / 3.6e6:.1f} hours")
    if output:
        output.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
