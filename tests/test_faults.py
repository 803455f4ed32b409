"""After `kill -9` or a full disk, the last good result is whole and the same command goes on."""

import errno
import os
import pathlib
import random
import signal
import threading
import time

import pytest
from helpers import DATA, needs, pwgan, python, snapshot, tiny_training, write_wav
from tqdm import tqdm

from processing.files import locked
from pwgan import PWGanModel
from pwgan.training.checkpoints import list_checkpoints, read_header

# Forks after the imports, so that every kill lands in the work and not in the start-up.
KILLER = """
import importlib.util, os, random, signal, sys, time
sys.path.insert(0, "tests")
import test_faults, pwgan.training.loop, pwgan.training.prepare, torch._dynamo, scipy.signal
if importlib.util.find_spec("optimum"):
    import pwgan.deploy.export, pwgan.deploy.tracing
test_faults.kill_repeatedly(sys.argv[1:])
"""


def kill_repeatedly(words):
    def run(seconds=None):
        if (child := os.fork()) == 0:
            os._exit(pwgan(*words))
        if seconds is not None:
            time.sleep(seconds)
            os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    tqdm.set_lock(threading.RLock())  # its own lock is shared with the children, and a killed one may keep it
    tqdm.monitor_interval = 0
    output, moments, began = pathlib.Path(words[words.index("-o") + 1]), random.Random(0), time.monotonic()
    assert run() == 0
    good, longest, step = snapshot(output), time.monotonic() - began, 0
    if words[0] == "train":
        words, good = [*words, "--max-steps", "9999"], None
    for _ in range(20):
        assert run(moments.uniform(0, longest)) in (0, -signal.SIGKILL)
        if good is None:
            PWGanModel.from_pretrained(output)
            assert step <= (step := read_header(list_checkpoints(output)[-1])["step"])
        else:
            assert snapshot(output) == good
    words += [] if good else ["--max-steps", str(step + 2)]
    assert run() == 0


def job(name, recordings, output):
    return {
        "prepare": ["prepare", recordings, "-o", output],
        "train": [
            "train",
            "--data",
            recordings,
            "-o",
            output,
            *tiny_training("noise", "opencpop"),
            "--max-steps",
            3,
            "--save-every",
            1,
            "--eval-every",
            2,
        ],
        "export": ["export", DATA / "format_1" / "model", "-o", output],
        "synthesize": ["synthesize", recordings, "-o", output, "--model", DATA / "format_1" / "model"],
    }[name]


JOBS = ["prepare", "train", pytest.param("export", marks=needs("optimum"))]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", JOBS)
def test_twenty_kills(name, recordings, tmp_path):
    python("-c", KILLER, *job(name, recordings, tmp_path / "out"))


@pytest.mark.parametrize("name", [*JOBS, "synthesize"])
def test_a_full_disk(name, recordings, tmp_path, monkeypatch, capsys):
    command, write_bytes = job(name, recordings, tmp_path / "out"), pathlib.Path.write_bytes
    assert pwgan(*command) == 0
    good = {file: contents for file, contents in snapshot(tmp_path / "out").items() if "logs" not in file}
    command += ["--max-steps", 5] if name == "train" else []

    def write_half(path, contents):
        write_bytes(path, contents[: len(contents) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "write_bytes", write_half)
        assert pwgan(*command) == 1 and "No space left" in capsys.readouterr().err
    assert {file: contents for file, contents in snapshot(tmp_path / "out").items() if "logs" not in file} == good
    assert pwgan(*command) == 0


@pytest.mark.parametrize("name", JOBS)
def test_two_runs_cannot_share_a_folder(name, tmp_path, capsys):
    with locked(tmp_path / "out"):
        assert pwgan(*job(name, write_wav(tmp_path / "in/a.wav").parent, tmp_path / "out")) == 1
    assert "another run" in capsys.readouterr().err
