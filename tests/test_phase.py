import pytest
import torch
import torch.nn.functional as F
from helpers import PHRASE, decibels, sung, tiny

from modeling_pwgan import PWGanConfig
from modeling_pwgan.phase_network import PhaseSteps
from modeling_pwgan.phase_tracking import detuning, track
from modeling_pwgan.spectral import Spectral
from modeling_pwgan.timeline import Timeline, run_loop
from pwgan.training.losses import phase_loss, true_steps

BINS, WAVE = 40, torch.from_numpy(PHRASE[12000:27000])[None]


def exact_steps(wave, spectral):
    steps, magnitude = true_steps(wave, spectral, BINS)
    certainty = torch.tensor([[6.0], [9.0]]).expand(steps.shape)  # firm ties between bins soon outvote the draft
    return PhaseSteps(steps.sgn().real, steps.sgn().imag, certainty, (magnitude + 1e-7).log())


@pytest.mark.parametrize("mel", [{}, {"n_fft": 1024, "hop_length": 300, "win_length": 900, "center": False}])
def test_a_recordings_own_steps_give_its_spectrum_back_up_to_one_rotation(mel):
    spectral = Spectral.of(PWGanConfig(source="harmonic", layers=0, **mel))
    wave, timeline = F.pad(WAVE, (0, -WAVE.shape[1] % spectral.hop_length)), Timeline(spectral.hop_length)
    true = spectral.stft(wave[..., None], timeline)
    draft = torch.randn(true.shape, generator=torch.Generator().manual_seed(0))
    tracked = track(
        exact_steps(wave, spectral), draft, torch.ones(1, true.shape[1], 1), None, spectral, timeline, False
    )
    assert torch.equal(tracked[..., BINS:], draft[..., BINS:])
    ours, theirs = (torch.complex(*x[0, 20:, :, : BINS - 5].unbind(1)) for x in (tracked, true))
    turned = ours * (theirs * ours.conj()).sum().sgn()
    assert decibels(torch.view_as_real(turned), torch.view_as_real(theirs)) < -50


def test_the_loss_prefers_right_steps_and_then_honest_doubt():
    spectral, wave = Spectral.of(PWGanConfig()), WAVE[:, :12800]
    right = exact_steps(wave, spectral)
    wrong = right._replace(cos=-right.sin, sin=right.cos)
    doubtful = wrong._replace(log_certainty=-right.log_certainty)
    values = [phase_loss(steps, wave, spectral, 4) for steps in (right, doubtful, wrong)]
    assert values[0] < values[1] < values[2]


@pytest.mark.parametrize(("cents", "lead"), [(0, 0), (-7, 0), (12, 0.5), (-25, 1), (90, 1), (1200, 0)])
def test_f0_leads_only_when_it_differs_a_little_from_the_mel(cents, lead):
    own = torch.full((1, 20, 1), 220.0)
    assert detuning(own * 2 ** (cents / 1200), own, Timeline(128))[0, -1].item() == pytest.approx(lead, abs=1e-3)


def test_an_f0_that_only_wavers_around_the_mels_never_leads():
    own = torch.full((1, 90, 1), 220.0)
    assert not detuning(own * 2 ** (torch.arange(90)[:, None].div(4).sin() * 40 / 1200), own, Timeline(128)).any()


def test_the_gradient_knows_that_a_louder_mel_gives_a_louder_waveform():
    gain = torch.zeros((), requires_grad=True)
    tiny("tracked")(sung(30)[0] + gain, seed=0).std().log10().backward()
    assert gain.grad.item() == pytest.approx(1, abs=0.02)


def test_tracking_in_numpy_matches_torch(monkeypatch):
    model, mel = tiny("tracked"), sung(80)[0].view(2, 40, 80)
    in_numpy = model(mel, seed=0)
    monkeypatch.setattr("modeling_pwgan.phase_tracking._loop_in_numpy", run_loop)
    assert -200 < decibels(in_numpy, model(mel, seed=0)) < -80
