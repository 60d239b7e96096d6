"""flash-linear-attention's kernels give the right gradient across a cut. `with_fla.py` runs them."""

import importlib.machinery
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from backends import ON_GPU, needs_triton

HERE = Path(__file__).parent
PATH = [*sys.path, str(Path(sys.prefix) / "fla")]  # `make test` installs it apart, so that no other test finds it


@needs_triton
@pytest.mark.parametrize("kind", ["qwen3_5_text", "kimi_linear"])
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu) if ON_GPU else "cpu"])
@pytest.mark.rare(when=lambda kind: kind == "kimi_linear")
def test_its_kernels_across_a_cut(kind, device):
    if importlib.machinery.PathFinder.find_spec("fla", PATH) is None:
        pytest.skip("fla-core is not installed")
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers has no such type")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(PATH)}
    command = [sys.executable, HERE / "with_fla.py", kind, device]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
