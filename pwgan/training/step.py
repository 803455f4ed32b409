"""One training step: the generator's update, then the discriminator's."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parametrize

from modeling_pwgan.harmonic_source import SILENCE, pitch_of
from modeling_pwgan.pqmf import split_bands
from modeling_pwgan.timeline import Timeline

from . import losses
from .augmentation import Batch
from .config import learning_rate
from .state import Network, State

type Terms = dict[str, Tensor]


class Example(NamedTuple):
    """A batch with its random draws, so that the generator can be run on it twice."""

    batch: Batch
    noise: Tensor
    first_phase: Tensor


def generate(state: State, example: Example) -> tuple[Tensor, Tensor, Terms]:
    """The generated and the real waveforms without their edges, and the generator's by-products."""
    model, (batch, noise, first_phase), rows = state.generator.module, example, len(example.noise)
    timeline = Timeline(model.config.hop_length)
    timeline.mel_has_context, timeline.first_phase = model.config.context_frames > 0, first_phase
    timeline.f0_is_own = True
    with state.accelerator.autocast(), parametrize.cached():
        fake = model.render(batch.mel[:rows], batch.f0[:rows] if model.uses_f0 else None, noise, timeline)
    edge = state.config.loss.edge_frames * timeline.hop
    return fake[:, edge : -edge or None], batch.wave[:rows, edge : -edge or None], timeline.extras


def judge(state: State, wave: Tensor) -> losses.LayerOutputs:
    assert state.discriminator is not None
    with state.accelerator.autocast():
        return state.discriminator.module.layer_outputs(wave)


def levelled(fake: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    gain = 0.1 / real.std(1, keepdim=True).clamp_min(0.003)
    return fake * gain, real * gain


def generator_terms(state: State, example: Example) -> Terms:
    """Each term that has a weight, unweighted."""
    config, model, spectral, batch = state.config.loss, state.generator.module, state.spectral, example.batch
    fake, real, extras = generate(state, example)
    rate, even = spectral.sampling_rate, levelled(fake, real)
    pair = even if config.equal_levels else (fake, real)

    def subband_stft() -> Tensor:
        edge = config.edge_frames * spectral.hop_length // model.config.subbands
        ours, theirs = extras["subbands"][:, edge : -edge or None].mT, split_bands(real, model.config.pqmf)
        return torch.add(*losses.stft_loss(ours.flatten(0, 1), theirs.flatten(0, 1), config.subband_resolutions))

    @functools.cache
    def pitch_logits() -> Tensor:
        with state.accelerator.autocast():
            return model.pitch_head.logits(batch.mel * spectral.to_log10, Timeline(spectral.hop_length))

    def phase() -> Tensor:
        rows, timeline = max(len(fake), state.config.phase_batch_size), Timeline(spectral.hop_length)
        f0 = pitch_of(pitch_logits()[:rows].detach())  # with the head's errors, as in use
        with state.accelerator.autocast():
            steps = model.source.phase_steps(batch.mel[:rows] * spectral.to_log10, f0, timeline)
        return losses.phase_loss(steps, batch.wave[:rows], spectral, config.edge_frames)

    def restoration() -> Tensor:
        return F.l1_loss(extras["restored_mel"], (batch.true_mel[: len(fake)] * spectral.to_log10).clamp_min(SILENCE))

    makers: dict[str, Callable[[], Tensor]] = {
        "stft": lambda: torch.add(*losses.stft_loss(*pair, config.stft_resolutions)),
        "subband_stft": subband_stft,
        "mel": lambda: losses.mel_loss(*pair, losses.loss_spectral(spectral, config)),
        "waveform": lambda: F.l1_loss(*pair),
        "harmonics": lambda: losses.harmonics_loss(fake, real, rate),
        "onsets": lambda: losses.onsets_loss(fake, real, rate),
        "loudness": lambda: losses.loudness_loss(*even, rate, config.loudness_excess),
        "restoration": restoration,
        "pitch": lambda: losses.pitch_loss(pitch_logits(), batch.f0),
    }
    if model.uses_f0 and model.config.phase_bins:
        makers["phase"] = phase
    terms = {name: make() for name, make in makers.items() if getattr(config, name)}
    if state.adversarial:
        # Both passes draw the same windows, where a discriminator draws any.
        with torch.random.fork_rng([]):
            judged = judge(state, pair[0])
        terms["adversarial"] = losses.generator_adversarial_loss(judged, config)
        if config.feature_matching:
            with torch.no_grad():
                wanted = judge(state, pair[1])
            terms["feature_matching"] = losses.feature_matching_loss(judged, wanted, config)
    return terms


def discriminator_terms(state: State, example: Example) -> Terms:
    """On what the updated generator makes of the same noise, as in the recipe."""
    with torch.no_grad():
        fake, real, _ = generate(state, example)
        fake, real = levelled(fake, real) if state.config.loss.equal_levels else (fake, real)
    on_real, on_fake = losses.discriminator_loss(judge(state, fake), judge(state, real), state.config.loss)
    return {"real": on_real, "fake": on_fake}


def _average_gradients(state: State, weights: list[Tensor]) -> None:
    """One all-reduce. Unlike DDP, this minds neither unused weights nor a discriminator that starts late."""
    flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
    flat = state.accelerator.reduce(flat, "sum") / state.accelerator.num_processes
    for weight, gradient in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
        weight.grad = None if weight.grad is None else gradient.view_as(weight)


def accumulate(
    state: State, network: Network, terms_of: Callable[[State, Example], Terms], examples: Sequence[Example]
) -> Terms:
    """Leave the examples' mean gradient on the network's weights, and return their mean terms."""

    def run(tensors: Sequence[Tensor]) -> Terms:
        for other in state.networks.values():
            other.module.requires_grad_(other is network)
        sums = dict[str, Tensor]()
        for *batch, noise, first_phase in itertools.batched(tensors, len(tensors) // len(examples)):
            terms = terms_of(state, Example(Batch(*batch), noise, first_phase))
            total = torch.stack([term * getattr(state.config.loss, name, 1.0) for name, term in terms.items()]).sum()
            state.accelerator.backward(total / len(examples))
            for name, term in (terms | {"total": total}).items():
                sums[name] = sums.get(name, 0) + term.detach() / len(examples)
        return sums

    tensors = [tensor for batch, *draws in examples for tensor in (*batch, *draws)]
    if state.replays is None:
        return run(tensors)
    return state.replays.run((terms_of, state.adversarial), run, tensors, list(network.module.parameters()))


def update(
    state: State, network: Network, terms_of: Callable[[State, Example], Terms], examples: Sequence[Example]
) -> dict[str, float] | None:
    """Accumulate, clip and step. Returns the terms, or None without stepping if anything is not finite."""
    accelerator, weights = state.accelerator, list(network.module.parameters())
    sums = accumulate(state, network, terms_of, examples)
    values = torch.stack(list(sums.values()))
    if accelerator.num_processes > 1:
        _average_gradients(state, weights)
        values = accelerator.reduce(values, "sum") / accelerator.num_processes
    if accelerator.scaler is not None:  # per network: `accelerator.clip_grad_norm_` would unscale the other one too
        for optimizer in network.optimizers:
            accelerator.scaler.unscale_(optimizer)
    norm = torch.nn.utils.clip_grad_norm_(weights, network.config.max_grad_norm or float("inf"))
    values = torch.cat([values, norm[None]]).cpu()
    if finite := bool(values.isfinite().all()):
        rate = learning_rate(network.config, network.updates, state.progress)
        for optimizer in network.optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        network.updates += 1
    network.module.zero_grad()
    return (
        dict(zip([*sums, "gradient_norm"], values.tolist(), strict=True)) | {"learning_rate": rate} if finite else None
    )


def train_step(state: State, batches: Sequence[Batch]) -> dict[str, float] | None:
    """Returns values keyed like `generator/stft`, or None if a loss or a gradient was not finite."""
    rows, examples = state.config.batch_size, []
    for batch in batches:
        examples.append(
            Example(batch, torch.randn_like(batch.wave[:rows]), torch.rand(rows, 1, 1, device=batch.wave.device))
        )
    results = {"generator": update(state, state.generator, generator_terms, examples)}
    if state.adversarial and state.discriminator and results["generator"]:
        results["discriminator"] = update(state, state.discriminator, discriminator_terms, examples)
    if state.accelerator.scaler is not None:
        state.accelerator.scaler.update()
    if None in results.values():
        return None
    return {f"{role}/{name}": value for role, values in results.items() for name, value in (values or {}).items()}
