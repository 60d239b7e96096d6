"""Compiles csrc on first use, and loads its CPU library with ctypes."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

ISAS = ("portable", "AVX2", "AVX-512", "AVX-512 BF16")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SOURCES = Path(__file__).parent.parent / "csrc"
_FLAGS = ("-O3", "-std=c++17", "-fPIC", "-fopenmp", "-ffp-contract=fast", "-Wno-ignored-attributes")


def cache_dir() -> Path:
    if chosen := os.environ.get("CENTRIFUGE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "centrifuge"


def build() -> Path:
    return compile_library(shlex.split(os.environ.get("CXX") or "c++"), _FLAGS, "*.cpp")


def compile_library(compiler: list[str], flags: tuple[str, ...], pattern: str) -> Path:
    """Returns the library's path. It appears by an atomic rename, so builds need no lock."""

    def run(*arguments: str | Path) -> None:
        subprocess.run([*compiler, *flags, *arguments], capture_output=True, check=True)

    version = subprocess.run([*compiler, "--version"], capture_output=True, check=True).stdout
    digest = hashlib.sha256(repr((compiler, version, flags, platform.machine(), platform.libc_ver())).encode())
    units = sorted(SOURCES.rglob(pattern))
    for source in (*units, *sorted(SOURCES.rglob("*.h"))):
        digest.update(source.read_bytes())
    target = cache_dir() / f"{pattern.rpartition('.')[2]}-{digest.hexdigest()[:20]}.so"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            partial = Path(scratch) / target.name
            objects = [Path(scratch) / f"{unit.stem}.o" for unit in units]
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(lambda unit, out: run("-c", unit, "-o", out), units, objects))
            run("-shared", *objects, "-o", partial)
            partial.replace(target)
    return target


def opened(build: Callable[[], Path], what: str, way_out: str) -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    try:
        return ctypes.CDLL(str(build()))
    except subprocess.CalledProcessError as error:
        return f"{what} did not compile ({error.stderr.decode(errors='replace')[-400:].strip()}): {way_out}"
    except OSError as error:
        return f"{what} could not be built or loaded ({error}): {way_out}"


@functools.cache
def load() -> ctypes.CDLL | str:
    way_out = "install g++ or point CXX at a C++17 compiler with OpenMP; CENTRIFUGE_CACHE sets the build folder"
    return opened(build, "the CPU kernels", way_out)


@functools.cache
def library_name() -> str:
    """It holds a digest of the compiler, its flags and the sources."""
    return build().name


def structure(counts: str, floats: str = "", pointers: str = "") -> Any:
    """The class of a C struct with these fields, in this order."""
    kinds = (counts, ctypes.c_int64), (floats, ctypes.c_float), (pointers, ctypes.c_void_p)
    return type(
        "Struct", (ctypes.Structure,), {"_fields_": [(x, kind) for names, kind in kinds for x in names.split()]}
    )


def library() -> ctypes.CDLL:
    found = load()
    if isinstance(found, str):
        raise RuntimeError(found)
    return found


@functools.cache
def best_isa(dtype: torch.dtype = torch.float32) -> int:
    """An index into ISAS, for a kernel that multiplies numbers of this dtype."""
    isa = int(library().centrifuge_best_isa())
    return 3 if isa == 2 and dtype == torch.bfloat16 and library().centrifuge_has_bf16() else isa
