import numpy as np
import pytest
import torch
from helpers import PHRASE, sung

from pwgan.evaluation.tracker import track_pitch
from pwgan.training.augmentation import blur, in_a_room


def test_a_room_changes_its_share_of_crops_and_keeps_their_pitch_and_level():
    torch.manual_seed(0)
    dry = torch.from_numpy(PHRASE[6000:16000]).expand(40, -1)
    wet = in_a_room(dry, 0.5, 24000)
    changed = wet[(wet != dry).any(1)]
    assert 10 < len(changed) < 30 and (changed.std(1) / dry.std()).median() == pytest.approx(1, abs=0.2)
    pitches = np.array([track_pitch(wave.numpy(), 24000).f0 for wave in (dry[0], *changed)])
    assert np.isclose(pitches[1:], pitches[0], rtol=0.02).mean() > 0.9
    assert not in_a_room(dry * 0, 1, 24000).any()


def test_blur_loses_detail_alike_in_any_logarithm():
    mel, results = sung(40)[0].expand(60, -1, -1), []
    for to_log10 in (1, 0.25):
        torch.manual_seed(0)
        results.append(blur(mel / to_log10, 1, to_log10) * to_log10)
    torch.testing.assert_close(*results)
    assert abs(results[0].mean() - mel.mean()) < 1e-3
    assert all(results[0].diff(dim=axis).std() < 0.95 * mel.diff(dim=axis).std() for axis in (1, 2))
