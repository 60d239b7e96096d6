"""What the compiler makes of the variants that the benchmarks launch, on the oldest Triton and on the one installed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from backends import ON_GPU
from models import FAMILIES

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
OLDEST = Path(sys.prefix) / "oldest-triton"
SHARED_MEMORY = {80: 99, 90: 227, 100: 227, 120: 99}  # in KiB. sm_86 and sm_89 run the sm_80 tilings in 99
TENSOR_CORES = {80: "mma", 90: "wgmma", 100: "tcgen05", 120: "mma"}
FEW_SPILLED_BYTES = {100: 40, 120: 40}  # there the assembler spills up to ten registers in some rare variants
PRODUCTS = "attention_forward", "attention_dq", "attention_dkdv", "score_keys", "attend"
HEADLINE = "train", "prefill: heads", "bof4: 1 rows"
THE_REST = (
    "checkpointing",
    "memory",
    "host",
    "prefill",
    "first-token",
    "decode",
    "next-token",
    "bof4",
    "experts",
    "generate",
    "wide",
    "tf32",
    "fast",
)


def environment(triton):
    if triton == "oldest" and not OLDEST.exists():
        pytest.skip("`make test` installs the oldest Triton beside the newest")
    folders = [ROOT, *[OLDEST] * (triton == "oldest")]
    return os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(str, folders))}


def compile_kernels(triton, arch, names):
    command = [sys.executable, ROOT / "tests/runtime/compile_kernels.py", str(arch), *names]
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment(triton)).splitlines()]
    assert [name for name in names if not any(kernel["variant"].startswith(name) for kernel in kernels)] == []
    assert triton != "oldest" or kernels[0]["triton"].startswith("3.6.")
    assert [kernel for kernel in kernels if kernel["shared"] > 1024 * SHARED_MEMORY[arch]] == []
    assert [kernel for kernel in kernels if kernel["tensor memory"] > 512] == []
    return kernels


def faults(kernel, arch):
    name = kernel["kernel"]
    has_few_rows = any(x in kernel["variant"] for x in ("decod", "next-token"))
    used = {kind for kind in TENSOR_CORES.values() if kernel[kind]}
    if kernel["spilled"] > FEW_SPILLED_BYTES.get(arch, 0):
        yield "it spills"
    if name in PRODUCTS:
        if used != {"mma" if has_few_rows else TENSOR_CORES[arch]}:
            yield "it does not use this GPU's tensor cores"
        if 2 * kernel["wgmma waits"] > kernel["wgmma"]:
            yield "its wgmma is serialized"
        if not kernel["prefetches"]:
            yield "it does not load ahead"
    if name in (*PRODUCTS, "gather_rows") and kernel["2-byte loads"]:
        yield "it loads 2 bytes at a time"
    if name in (*PRODUCTS, "multiply", "logits_statistics", "logits_gradient") and not kernel["wide loads"]:
        yield "it has no wide load"
    if name in ("multiply", "multiply_shares") and not used:
        yield "it does not use the tensor cores"
    if kernel["variant"] == "bof4: 1 rows" and not 128 < kernel["longest loop"] <= 4.5 * 128:  # a thread's weights
        yield "it takes too many instructions for a weight"


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("triton", "arch", "names"),
    [
        ("oldest", 90, ("train: attention", "train: head", *HEADLINE[1:])),
        *(("installed", arch, ("train: attention",)) for arch in (80, 100, 120)),
        *(exhaustive("installed", arch, names) for arch in (100, 120) for names in (HEADLINE, THE_REST)),
        *(exhaustive(triton, arch, THE_REST) for triton in ("installed", "oldest") for arch in (80, 90)),
        *(exhaustive(triton, arch, HEADLINE) for triton in ("installed", "oldest") for arch in (80, 90)),
    ],
    ids=lambda x: "+".join(x[:2]) if isinstance(x, tuple) else None,
)
def test_wide_loads_tensor_cores_and_no_spills(triton, arch, names):
    kernels = compile_kernels(triton, arch, names)
    assert [(fault, kernel) for kernel in kernels for fault in faults(kernel, arch)] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", TENSOR_CORES)
@pytest.mark.parametrize("triton", ["installed", "oldest"])
def test_other_variants_compile_and_fit(triton, arch):
    assert compile_kernels(triton, arch, ["other"])


def on_a_stub(triton, folder, script, *arguments, **variables):
    """What a script of this folder prints, with a stub in place of CUDA's driver."""
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("stub_libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    (folder / "libcuda.so").symlink_to(library)
    variables = environment(triton) | variables | {"TRITON_LIBCUDA_PATH": str(folder)}
    variables |= {"TRITON_CACHE_DIR": str(folder / "cache")}
    variables["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tests'}"
    command = [sys.executable, source.with_name(script), library, *arguments]
    return subprocess.check_output(command, env=variables, text=True)


@pytest.mark.parametrize("triton", ["installed", "oldest"])
@pytest.mark.rare(when=lambda triton: triton == "installed")
def test_a_cached_launch_gives_the_driver_what_tritons_own_does(triton, tmp_path):
    on_a_stub(triton, tmp_path, "launch_on_a_stub.py")


@pytest.mark.skipif(ON_GPU, reason="there the tests take the cached launches themselves")
@pytest.mark.parametrize("cases", [("doctor",), ("lora", *FAMILIES)], ids=["doctor", "training"])
def test_no_compiled_kernel_gets_pointers_of_other_dtypes_than_its_own(cases, tmp_path):
    cached = on_a_stub("installed", tmp_path, "train_on_a_stub.py", *cases, TRITON_INTERPRET="1").split()
    assert {"attention_dq", "attention_dkdv", "gather_rows", "logits_gradient"} <= set(cached)
