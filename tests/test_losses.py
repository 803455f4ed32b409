"""Losses and discriminators against the recipe's stored outputs and the peers' own code."""

import numpy as np
import pytest
import torch
import yaml
from helpers import DATA, PHRASE, SHARED, needs, needs_shared

from benchmarks import peers
from modeling_pwgan import VocosConfig, VocosDiscriminator, VocosModel
from modeling_pwgan.spectral import Spectral
from pwgan.convert.convert import read_peer_model
from pwgan.convert.readers import fold_norms
from pwgan.convert.weights import load_discriminator
from pwgan.settings import read_yaml
from pwgan.training import losses
from pwgan.training.config import LossConfig, build_config, read_preset, read_settings

REAL = torch.from_numpy(PHRASE[8000:24000]).view(2, -1)
FAKE = REAL.flip(0) + 0.01 * torch.randn(REAL.shape, generator=torch.Generator().manual_seed(0))


def close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(
        torch.as_tensor(ours).flatten(), torch.as_tensor(theirs).flatten(), atol=tolerance, rtol=tolerance
    )


@torch.no_grad()
def test_the_recipes_losses_and_scores():
    case = DATA / "reference" / "paddle-pwgan"
    io, critic, config = np.load(case / "io.npz"), read_peer_model(case).discriminator, LossConfig()
    real, fake = (torch.from_numpy(io[name][:, 0]) for name in ("pair_real", "pair_fake"))
    on_real, on_fake = critic.layer_outputs(real), critic.layer_outputs(fake)
    ours = dict(zip(("sc_loss", "mag_loss"), losses.stft_loss(fake, real, config.stft_resolutions), strict=True))
    ours |= dict(zip(("real_loss", "fake_loss"), losses.discriminator_loss(on_fake, on_real, config), strict=True))
    ours |= {
        "adv_loss": losses.generator_adversarial_loss(on_fake, config),
        "disc_real": critic(real),
        "disc_fake": critic(fake),
    }
    for name, value in ours.items():
        np.testing.assert_allclose(value.flatten(), io[name].flatten(), atol=1e-5, rtol=0, err_msg=name)


@needs_shared
@needs("parallel_wavegan")
@pytest.mark.parametrize("case", ["kb-pwgan", "kb-hifigan", "kb-mb_melgan", "kb-style_melgan"])
@torch.no_grad()
def test_discriminators_and_their_losses_match_parallel_wavegan(case, monkeypatch):
    folder, their_losses = SHARED / "reference" / case, peers.parallel_wavegan("losses")
    values, settings = read_yaml(folder / "config.yml"), read_settings(folder / "config.yml")
    config = build_config(read_preset(settings.pop("preset")), settings).loss
    theirs = getattr(peers.parallel_wavegan("models"), values.get("discriminator_type", "ParallelWaveGANDiscriminator"))
    theirs = theirs(**values["discriminator_params"]).eval()
    theirs.load_state_dict(torch.load(folder / "checkpoint-4steps.pkl")["model"]["discriminator"])
    monkeypatch.setattr(np.random, "randint", lambda _: 77)
    monkeypatch.setattr(torch, "randint", lambda *_: 77)
    critic = read_peer_model(folder).discriminator
    ours, wanted = (
        [critic.layer_outputs(wave) for wave in (FAKE, REAL)],
        [theirs(wave[:, None]) for wave in (FAKE, REAL)],
    )
    options = values.get("generator_adv_loss_params", {})
    close(
        losses.generator_adversarial_loss(ours[0], config), their_losses.GeneratorAdversarialLoss(**options)(wanted[0])
    )
    close(losses.discriminator_loss(*ours, config), their_losses.DiscriminatorAdversarialLoss(**options)(*wanted))
    if case == "kb-pwgan":
        return close(critic(FAKE), wanted[0])
    for mine, other in zip(sum(ours[0], []), sum(wanted[0], []), strict=True):
        close(mine, other)
    matching = their_losses.FeatureMatchLoss(**values.get("feat_match_loss_params", {}))
    close(losses.feature_matching_loss(*ours, config), matching(*wanted))
    if config.mel:
        mel = losses.loss_spectral(Spectral.of(critic.config), config)
        close(
            losses.mel_loss(FAKE, REAL, mel), their_losses.MelSpectrogramLoss(**values["mel_loss_params"])(FAKE, REAL)
        )
    return None


@needs("parallel_wavegan")
@pytest.mark.parametrize(
    "options",
    [
        {"use_causal_conv": True},
        {"bias": False, "kernel_size": 5, "aux_context_window": 0},
        {"upsample_params": {"nonlinear_activation": "ReLU", "freq_axis_kernel_size": 3}},
        {"upsample_params": {"interpolate_mode": "bilinear"}},
    ],
)
@torch.no_grad()
def test_every_generator_option_matches_parallel_wavegan(options, tmp_path):
    params = {"layers": 4, "stacks": 2, "residual_channels": 6, "gate_channels": 8, "skip_channels": 4} | options
    params["upsample_params"] = {"upsample_scales": [4, 3]} | options.get("upsample_params", {})
    (tmp_path / "config.yml").write_text(
        yaml.safe_dump(
            {"sampling_rate": 24000, "fft_size": 512, "hop_size": 12, "num_mels": 80, "generator_params": params}
        )
    )
    torch.manual_seed(0)
    theirs = peers.parallel_wavegan("models").ParallelWaveGANGenerator(**params).eval()
    for weight in theirs.parameters():
        weight += torch.randn_like(weight) * 0.1
    torch.save({"model": {"generator": theirs.state_dict()}}, tmp_path / "checkpoint.pkl")
    ours = read_peer_model(tmp_path, fallback=np.array([[0.0] * 80, [1.0] * 80])).generator
    mel, noise = torch.randn(20, 80), torch.randn(240)
    close(ours(mel, noise=noise), theirs.inference(mel, noise[:, None]), 1e-5)


@needs("vocos")
@torch.no_grad()
def test_vocos_matches_its_package():
    torch.manual_seed(0)
    backbone, head = (
        peers.vocos("models").VocosBackbone(80, 32, 48, 2),
        peers.vocos("heads").ISTFTHead(32, 512, 128, "same"),
    )
    weights = {f"head.{name[4:]}": value for name, value in head.state_dict().items() if name.startswith("out.")}
    for name, value in backbone.state_dict().items():
        value += torch.randn_like(value) * 0.1
        renames = {
            "convnext": "blocks",
            "dwconv": "mix",
            "pwconv1": "up",
            "pwconv2": "down",
            "gamma": "gain",
            "final_layer_norm": "final_norm",
        }
        weights[".".join(renames.get(part, part) for part in name.split("."))] = value
    ours, mel = VocosModel(VocosConfig(32, 48, 2, center=False)).eval(), torch.randn(2, 30, 80)
    ours.load_state_dict(weights)
    close(ours(mel), head(backbone(mel.mT)))


@needs("vocos")
@torch.no_grad()
def test_vocos_discriminators_and_losses_match_its_package():
    torch.manual_seed(0)
    critics, their_losses = peers.vocos("discriminators"), peers.vocos("loss")
    theirs = torch.nn.ModuleList([critics.MultiPeriodDiscriminator((3,)), critics.MultiResolutionDiscriminator((512,))])
    ours = VocosDiscriminator(VocosConfig(discriminator_periods=[3], discriminator_fft_sizes=[512]))
    load_discriminator(
        ours, fold_norms({name: value for name, value in theirs.state_dict().items() if "window" not in name})
    )
    real, fake, real_maps, fake_maps = (
        sum(parts, []) for parts in zip(*(critic(REAL, FAKE) for critic in theirs), strict=True)
    )
    config, judged = build_config(read_preset("vocos")).loss, [ours.layer_outputs(wave) for wave in (FAKE, REAL)]
    close(ours(FAKE), torch.cat([scores.flatten(1) for scores in fake], 1))
    close(losses.generator_adversarial_loss(judged[0], config), their_losses.GeneratorLoss()(fake)[0] / 2)
    close(sum(losses.discriminator_loss(*judged, config)), their_losses.DiscriminatorLoss()(real, fake)[0] / 2)
    close(losses.feature_matching_loss(*judged, config), their_losses.FeatureMatchingLoss()(real_maps, fake_maps) / 2)
    mel = losses.loss_spectral(Spectral.of(ours.config), config)
    close(losses.mel_loss(FAKE, REAL, mel), their_losses.MelSpecReconstructionLoss()(FAKE, REAL))
