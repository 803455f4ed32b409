"""`pwgan train`: one Accelerate loop for every generator."""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import platform
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from tqdm import tqdm

from modeling_pwgan import FAMILIES
from processing.files import locked

from .. import model_folder
from ..messages import notice, report_skipped
from ..settings import flattened
from .augmentation import make_batch
from .checkpoints import list_checkpoints, read_header, restore, save_checkpoint
from .clips import TrainingData, load_data, minutes_of
from .config import TrainConfig
from .crops import Crops, CropSampler
from .monitor import RECORD, Monitor
from .planning import Request, build_state, check_losses, new_model_config, origin_of, plan_new_run, plan_resumed_run
from .state import State
from .step import train_step

MAX_BAD_STEPS = 30  # in a row; float16's loss scale needs a few to settle
SAVING_SECONDS = 6.0  # kept back from a time limit for the last evaluation


def choose_precision(config: TrainConfig, has_bf16: bool) -> str:
    """Only `PWGanModel` keeps its sensitive sums in float32. HiFi-GAN in bfloat16 hisses in every pause."""
    if config.mixed_precision != "auto":
        return config.mixed_precision
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    return "bf16" if launched == "no" and has_bf16 and config.architecture == "pwgan" else launched


def make_accelerator(config: TrainConfig, cpu: bool) -> Accelerator:
    has_bf16 = not cpu and torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    precision = choose_precision(config, has_bf16)
    # Other devices lack the float64 that the harmonic source keeps its phase in.
    return Accelerator(mixed_precision=precision, cpu=cpu or not torch.cuda.is_available())


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and Ctrl-C, so that the step can end and be saved."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, and faulting it in again costs a fifth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)  # never
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 25)


def _start_worker(_: int) -> None:
    """A loader process ends with the trainer alone: not at Ctrl-C, before it has saved, nor long after its death."""

    def follow_trainer() -> None:  # torch watches the direct parent, which is the fork server
        if trainer := multiprocessing.parent_process():
            trainer.join()
            os._exit(1)

    threading.Thread(target=follow_trainer, daemon=True).start()
    if hasattr(os, "setsid"):
        os.setsid()


def crop_loader(state: State, data: TrainingData) -> tuple[CropSampler, Iterator[Crops]]:
    config, accelerator, augment = state.config, state.accelerator, state.config.augment
    fresh_mel = bool(augment.speed or augment.tone or augment.synthetic) and not data.predicted
    sampler = CropSampler(
        data.train, config, config.definition, state.generator.module.config.context_frames, fresh_mel
    )
    first = state.step * config.gradient_accumulation * accelerator.num_processes + accelerator.process_index
    indices = range(first, 1 << 62, accelerator.num_processes)
    loader: Any = DataLoader(
        sampler, None, sampler=indices, num_workers=config.num_workers, worker_init_fn=_start_worker
    )
    return sampler, iter(loader)


def take_step(state: State, sampler: CropSampler, loader: Iterator[Crops]) -> dict[str, float] | None:
    """Random numbers depend on the seed, the step and the process alone, so a checkpoint needs none of their state."""
    config, device, began = state.config, state.accelerator.device, time.perf_counter()
    drawn = [
        Crops(*(part.to(device) for part in crops)) for crops in itertools.islice(loader, config.gradient_accumulation)
    ]
    loaded = time.perf_counter()
    torch.manual_seed(
        np.random.SeedSequence([config.seed, state.step, state.accelerator.process_index]).generate_state(1)[0]
    )
    values = train_step(
        state, [make_batch(crops, config.augment, state.spectral, sampler.margin, sampler.context) for crops in drawn]
    )
    state.step += 1
    return values and values | {"time/loader_seconds": loaded - began, "time/step_seconds": time.perf_counter() - began}


def run_steps(
    state: State, data: TrainingData, run: Path, origin: dict[str, Any], monitor: Monitor | None, began: float
) -> int:
    """Train to a limit or a signal; returns the signal's number, or 0. Only the main process has a monitor."""
    config, accelerator, (sampler, loader) = state.config, state.accelerator, crop_loader(state, data)
    deadline = began + max(config.max_minutes * 60 - SAVING_SECONDS, config.max_minutes * 54)
    start, resumed_at = time.monotonic(), state.progress if state.progress < 1 else 0.0
    state.progress, stop, bad_steps, recent = state.step / config.max_steps, 0, 0, []
    if config.max_minutes:
        state.progress = max(state.progress, resumed_at)
    bar = tqdm(
        total=None if config.max_minutes else config.max_steps,
        initial=state.step,
        unit="step",
        disable=None if monitor else True,
    )
    with deferred_signals() as received, bar:
        while state.progress < 1 and not stop:
            values = take_step(state, sampler, loader)
            bad_steps = 0 if values else bad_steps + 1
            elapsed = (time.monotonic() - start) / max(deadline - start, 1e-3)
            by_time = resumed_at + (1 - resumed_at) * elapsed if config.max_minutes else 0.0
            shared = [by_time, float(max(received, default=0))]
            if accelerator.num_processes > 1:
                shared = accelerator.gather(torch.tensor([shared], device=accelerator.device)).amax(0).tolist()
            state.progress, stop = min(1.0, max(state.step / config.max_steps, shared[0])), int(shared[1])
            finished = state.progress == 1
            if bad_steps == MAX_BAD_STEPS or (finished and state.generator.updates == 0):
                raise ValueError(
                    f"the loss was not finite for {bad_steps} steps up to step {state.step}; none was applied or saved"
                )
            if monitor is None:
                continue
            bar.update()
            if values is None:
                notice(f"Step {state.step} was skipped: its loss or gradient was not finite.")
            else:
                recent.append(values)
                bar.set_postfix_str(f"loss {values['generator/total']:.3f}, {state.progress:.0%} done", refresh=False)
            if recent and (state.step % config.log_every == 0 or finished or stop):
                monitor.log(
                    {name: np.mean([one[name] for one in recent if name in one]) for name in recent[-1]}, state.step
                )
                recent.clear()
            # A skipped step changed nothing, so a run that ends on one still holds only good weights.
            saving = finished or (bad_steps == 0 and state.step % config.save_every == 0)
            scoring = finished or (bad_steps == 0 and state.step % config.eval_every == 0)
            if not monitor.has_contender:  # a run's folder has both a checkpoint and a model, in that order
                saving = scoring = saving or scoring
            if saving or stop:
                save_checkpoint(run, state, origin)
            if scoring or (stop and not monitor.has_contender):
                scores = monitor.evaluate(state, stand_in=not scoring)
                named = (f"{monitor.split} {name} {value:.3f}" for name, value in scores.items())
                notice(f"Step {state.step}: {', '.join(named)}")
    return stop


def train(request: Request, began: float | None = None) -> int:
    """Returns the number of the signal that stopped the run, or 0. `began` is the command's `time.monotonic()`."""
    began, run = began or time.monotonic(), request.output
    model_folder.quiet_libraries()
    with contextlib.ExitStack() as resources:
        if int(os.environ.get("RANK", "0")) == 0:
            resources.enter_context(locked(run))
        checkpoint, changes = next(reversed(list_checkpoints(run)), None), list[str]()
        if checkpoint:
            model_folder.check_new_code_fits(run)
            plan, changes = plan_resumed_run(request, header := read_header(checkpoint))
        else:
            if peers := sorted(run.glob("checkpoints/*.pdz")):
                raise ValueError(
                    f"{peers[-1]}: to go on from it, `pwgan convert` it and train --from the result elsewhere"
                )
            model_folder.check_nothing_lost(run, [*model_folder.model_files(), model_folder.DISCRIMINATOR, RECORD])
            plan = plan_new_run(request)
        config, model = plan.config, new_model_config(plan.config)
        check_losses(config, model)
        accelerator = make_accelerator(config, request.cpu)
        resources.callback(accelerator.end_training)
        say = notice if accelerator.is_main_process else lambda text: None
        if (repo_id := request.push_to_hub) and accelerator.is_main_process:
            repo_id = model_folder.create_repository(repo_id, request.public)
        with accelerator.main_process_first():
            data = load_data(request.source, config.definition, getattr(model, "source", None) == "harmonic")
        if checkpoint:
            state = build_state(config, FAMILIES[config.architecture][0](**header["model"]), accelerator)
            restore(checkpoint, state)
            if any(header.get(name, digest) != digest for name, digest in data.fingerprints().items()):
                if state.step >= config.max_steps:
                    raise ValueError(
                        f"{run} is finished, at step {state.step}: raise --max-steps to train on the changed data"
                    )
                changes.append("changed the data")
            say(f"Resuming from step {state.step}" + "".join(f"\n  {change}" for change in changes))
        else:
            base = None if plan.start_from == "scratch" else model_folder.load_config(plan.start_from)
            statistics = data.statistics() if base is None else np.array([base.mean, base.scale]) if base.mean else None
            state = build_state(config, new_model_config(config, statistics), accelerator, plan.start_from)
            say(f"Training `{plan.preset}` from {plan.start_from} on {len(data.train)} clips, on {accelerator.device}.")
            train_minutes, dev_minutes = (minutes_of(clips, config.definition) for clips in (data.train, data.dev))
            say(f"They last {train_minutes:.1f} minutes; {dev_minutes:.1f} more are held out as dev.")
        if data.predicted:
            say("The mels are not the recordings' own, so they are used as stored, without waveform augmentation.")
        origin = (
            {key: header[key] for key in ("preset", "from", "from_digest", "credits")}
            if checkpoint
            else origin_of(plan)
        )
        origin |= data.fingerprints()
        origin |= {"asked": sorted(flattened(request.settings)), "given_mels": bool(request.source.mels)}
        monitor = None
        if accelerator.is_main_process:
            report_skipped(data.skipped)
            about = origin | {"corpus": model_folder.public_name(request.source.data)}
            monitor = Monitor(run, data, about, repo_id or run.resolve().name, state)
            resources.callback(monitor.writer.close)
            is_stored = monitor.has_contender and monitor.best["step"] == state.step
            if state.step >= config.max_steps and not is_stored:  # a run may die between its checkpoint and its model
                monitor.evaluate(state)
        keep_freed_memory()
        stop = run_steps(state, data, run, origin, monitor, began)
        accelerator.wait_for_everyone()
        if monitor and repo_id and not stop:
            model_folder.push_to_hub(run, repo_id)
        best = (
            f"; the best weights, from step {monitor.best['step']}, are in {run}"
            if monitor and monitor.has_model
            else ""
        )
        say(f"{'Stopped and saved' if stop else 'Finished'} at step {state.step}{best}.")
    return stop
