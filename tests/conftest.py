import os
import tempfile

# Before any library reads them: no test may reach a real Hub or fill the user's cache.
_home = tempfile.TemporaryDirectory(prefix="pwgan-tests-")
os.environ |= {
    "HF_HOME": _home.name,
    "HF_ENDPOINT": "http://127.0.0.1:9",
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
for _name in ("PWGAN_DEBUG", "HF_TOKEN", "HF_HUB_ETAG_TIMEOUT"):  # a huge timeout overflows in httpcore2
    os.environ.pop(_name, None)

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import hypothesis
import pytest
from accelerate.state import AcceleratorState
from helpers import PHRASE, tiny, write_wav
from hub import StandInHub

from pwgan import DEFAULT_MODEL, PWGanModel
from pwgan.model_folder import write_model

torch.set_num_threads(1)
hypothesis.settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(scope="session")
def default_model():
    return PWGanModel.from_pretrained(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("tiny"), tiny("noise"), None, "A tiny model.")
    return folder


@pytest.fixture
def recordings(tmp_path):
    for number in range(5):
        write_wav(tmp_path / "recordings" / f"take {number}.wav", PHRASE[number * 15000 :][:18000])
    return tmp_path / "recordings"


@pytest.fixture
def hub(tmp_path):
    with StandInHub(tmp_path / "hub-home") as server:
        yield server
