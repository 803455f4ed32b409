"""The package as users get it, outside the checkout."""

import shutil
import subprocess

import pytest
from helpers import ROOT, python, read_wav


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("modeling_pwgan", "processing", "pwgan"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", "NOTICE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        subprocess.run(["git", *identity, *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_demo_and_synthesize_run_once_installed(route, repository, tmp_path):
    source, outside = f"git+{repository.as_uri()}", {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    if route == "wheel":
        python("-m", "build", "--outdir", tmp_path, repository, **outside)
        (source,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", "site", source, **outside)
    assert python("-c", "import pwgan; print(pwgan.DEFAULT_MODEL)", **outside).startswith(str(tmp_path))
    assert (tmp_path / "site/pwgan/evaluation/report.html").exists() and (
        tmp_path / "site/pwgan/presets/singing.yaml"
    ).exists()
    python("site/bin/pwgan", "demo", **outside)
    python("site/bin/pwgan", "synthesize", "pwgan-demo/demo.wav", "-o", "again", **outside)
    assert read_wav(tmp_path / "again/demo.wav").std() == pytest.approx(
        read_wav(tmp_path / "pwgan-demo/demo.wav").std(), rel=0.05
    )
