"""The packages that we compare with, at the sizes of our presets. `install_peers.sh` installs them."""

import importlib
import importlib.util
import sys
import types
import warnings

import scipy.signal
import torch


def parallel_wavegan(part):
    """A module of `parallel_wavegan`, which predates the current SciPy and Python."""
    import setuptools  # noqa: F401  (provides distutils)

    scipy.signal.kaiser = scipy.signal.windows.kaiser
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module(f"parallel_wavegan.{part}")


def vocos(part):
    """A module of `vocos`, without the package's start-up, which needs EnCodec."""
    if "vocos" not in sys.modules:
        sys.modules["vocos"] = package = types.ModuleType("vocos")
        package.__path__ = importlib.machinery.PathFinder.find_spec("vocos").submodule_search_locations
    with warnings.catch_warnings(action="ignore"):
        return importlib.import_module(f"vocos.{part}")


def generator(preset, for_training=False):
    """The peer's generator for a preset, with random weights."""
    warnings.filterwarnings("ignore", module="torch.nn.utils.weight_norm")
    models = parallel_wavegan("models")
    hifigan = {"upsample_scales": [8, 4, 2, 2], "upsample_kernel_sizes": [16, 8, 4, 4]}
    model = {
        "opencpop": lambda: models.ParallelWaveGANGenerator(upsample_params={"upsample_scales": [8, 4, 2, 2]}),
        "hifigan_v1": lambda: models.HiFiGANGenerator(**hifigan),
        "hifigan_v2": lambda: models.HiFiGANGenerator(channels=128, **hifigan),
        "hifigan_v3": lambda: models.HiFiGANGenerator(
            channels=256,
            upsample_scales=[8, 4, 4],
            upsample_kernel_sizes=[16, 8, 8],
            resblock_kernel_sizes=[3, 5, 7],
            resblock_dilations=[[1, 2], [2, 6], [3, 12]],
            use_additional_convs=False,
        ),
        "mb_melgan": lambda: models.MelGANGenerator(out_channels=4, channels=384, upsample_scales=[4, 4, 2], stacks=4),
        "style_melgan": lambda: models.StyleMelGANGenerator(upsample_scales=[2] * 7 + [1, 1]),
    }[preset]()
    if preset == "mb_melgan":
        model.pqmf = parallel_wavegan("layers").PQMF(4)
    if not for_training:
        model.remove_weight_norm()
    return model.train(for_training)


def training_step(device, batch=8, frames=199):
    """One step of the recipe after the discriminator's start, from the peer's own modules, in its trainer's order."""
    losses = parallel_wavegan("losses")
    model = generator("opencpop", for_training=True).to(device)
    critic = parallel_wavegan("models").ParallelWaveGANDiscriminator().to(device)
    stft, adversarial = losses.MultiResolutionSTFTLoss().to(device), losses.GeneratorAdversarialLoss()
    critic_loss = losses.DiscriminatorAdversarialLoss()
    optimizers = {network: torch.optim.Adam(network.parameters(), 1e-4, eps=1e-6) for network in (model, critic)}
    mel, real = (
        torch.randn(batch, 80, frames + 4, device=device),
        torch.randn(batch, 1, frames * 128, device=device) / 10,
    )

    def update(network, loss, most):
        optimizers[network].zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), most)
        optimizers[network].step()
        return loss.item()

    def step():
        fake = model(noise := torch.randn_like(real), mel)
        update(model, sum(stft(fake, real)) + 4 * adversarial(critic(fake)), 10)
        with torch.no_grad():
            fake = model(noise, mel)
        update(critic, sum(critic_loss(critic(fake), critic(real))), 1)

    return step
