"""What users stored in format version 1 keeps opening. Never remake these files; add a folder for a new version."""

import json
import shutil

import numpy as np
import pytest
from helpers import DATA, decibels, pwgan
from safetensors.numpy import load_file, save_file

from pwgan import OnnxVocoder, PWGanFeatureExtractor, PWGanModel
from pwgan.training import checkpoints

STORED = DATA / "format_1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def test_the_model_the_checkpoint_and_the_export_still_sound_the_same():
    io, exported = np.load(STORED / "io.npz"), OnnxVocoder(STORED / "export/model.onnx")
    (checkpoint,) = checkpoints.list_checkpoints(STORED / "model")
    for model in (PWGanModel.from_pretrained(STORED / "model"), checkpoints.load_generator(checkpoint), exported):
        assert decibels(model(io["mel"], f0=io["f0"], seed=0), io["wave"]) < -70
    assert decibels(np.concatenate(list(exported.stream([(io["mel"], io["f0"])], seed=0))), io["wave"]) < -70
    assert PWGanFeatureExtractor.from_pretrained(STORED / "model").definition == exported.definition


def test_a_model_with_a_phase_network_still_sounds_the_same():
    io, model = np.load(STORED / "io.npz"), PWGanModel.from_pretrained(STORED / "phase_model")
    assert decibels(model(io["mel"], f0=io["f0"], seed=0), np.load(STORED / "phase_model/wave.npy")) < -60


def test_the_run_resumes_on_the_dump(stored, capsys):
    assert pwgan("train", "--data", stored / "dump", "-o", stored / "model", "--max-steps", 4) == 0
    assert "Resuming from step 3" in (said := capsys.readouterr().err) and "the data" not in said


def test_resuming_spares_a_users_file_that_has_the_name_of_newer_code(stored, capsys):
    command, mine = ("train", "--data", stored / "dump", "-o", stored / "model"), stored / "model/generator_vocos.py"
    mine.write_text("# mine")
    assert pwgan(*command, "--max-steps", 4) == 1 and str(mine) in capsys.readouterr().err
    assert mine.read_text() == "# mine"
    mine.unlink()
    (stored / "model/training.json").unlink(missing_ok=True)
    assert pwgan(*command, "--max-steps", 4) == 0
    mine.write_text(f"{mine.read_text()}# as another release wrote it\n")
    assert pwgan(*command, "--max-steps", 5) == 0


def test_a_newer_version_is_refused(stored, capsys):
    def refused(*words):
        return pwgan(*words) == 1 and "format version 2" in capsys.readouterr().err

    for path in (
        stored / "model/config.json",
        stored / "model/preprocessor_config.json",
        stored / "dump/features.json",
    ):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    (graph := stored / "export/model.onnx").write_bytes(
        graph.read_bytes().replace(b'"format_version": 1', b'"format_version": 2')
    )
    (checkpoint,) = checkpoints.list_checkpoints(stored / "model")
    header = json.dumps(checkpoints.read_header(checkpoint) | {"format_version": 2})
    save_file({name: value.copy() for name, value in load_file(checkpoint).items()}, checkpoint, {"pwgan": header})
    assert refused("demo", "-o", stored, "--model", stored / "model") and refused(
        "demo", "-o", stored, "--model", graph
    )
    assert refused("train", "--data", STORED / "dump", "-o", stored / "model")
    assert refused("train", "--data", stored / "dump", "-o", stored / "new")
    with pytest.raises(ValueError, match="format version 2"):
        PWGanFeatureExtractor.from_pretrained(stored / "model")
