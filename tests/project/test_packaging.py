"""The package works when installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.check_output([*map(str, command)], text=True, **options)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_an_installed_copy_runs_the_demo(source, tmp_path, saved_model):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=ignored)
    if source == "wheel":  # by way of the sdist, as a release is built
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout)
        (target,) = tmp_path.glob("centrifuge_kernels-*-py3-none-any.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *arguments, cwd=checkout)
        target = f"git+{checkout.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
        target,
    )
    shutil.rmtree(checkout)

    assert sorted(p.name for p in site.iterdir() if "-" not in p.name) == ["bin", "centrifuge"]
    for folder in ("kernels", "csrc"):
        shipped = [p.relative_to(ROOT) for p in (ROOT / folder).rglob("*.*") if p.suffix != ".pyc"]
        assert [p for p in shipped if not (site / "centrifuge" / p).exists()] == []
    strict = "error:Centrifuge,ignore:Centrifuge expects no gain,ignore:Centrifuge leaves attention"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "PYTHONWARNINGS": strict}}
    assert str(site) in run(sys.executable, "-c", "import centrifuge; print(centrifuge.__file__)", **options)
    command = [site / "bin/centrifuge"] if source == "wheel" else [sys.executable, "-m", "centrifuge"]
    assert "held-out loss" in run(*command, "demo", "--model", saved_model, "--tokens", 32, "--steps", 2, **options)
