"""Compiles csrc on first use, and loads its CPU library with ctypes."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_SOURCES = Path(__file__).parent.parent / "csrc" / "cpu"
_FLAGS = ("-O3", "-std=c++17", "-fPIC", "-fopenmp", "-ffp-contract=fast", "-Wno-ignored-attributes")


def cache_dir() -> Path:
    if chosen := os.environ.get("CENTRIFUGE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "centrifuge"


def build() -> Path:
    return compile_library(shlex.split(os.environ.get("CXX") or "c++"), _FLAGS, _SOURCES, "*.cpp")


def compile_library(compiler: list[str], flags: tuple[str, ...], folder: Path, pattern: str) -> Path:
    """Returns the library's path. It appears by an atomic rename, so builds need no lock."""

    def run(*arguments: str | Path) -> None:
        subprocess.run([*compiler, *flags, *arguments], capture_output=True, check=True)

    version = subprocess.run([*compiler, "--version"], capture_output=True, check=True).stdout
    digest = hashlib.sha256(repr((compiler, version, flags, platform.machine(), platform.libc_ver())).encode())
    units = sorted(folder.glob(pattern))
    for source in (*units, *sorted({*folder.glob("*.h"), *_SOURCES.glob("*.h")})):  # csrc/cuda includes from both
        digest.update(source.read_bytes())
    target = cache_dir() / f"{folder.name}-{digest.hexdigest()[:20]}.so"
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


@functools.cache
def load() -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    way_out = "install g++ or point CXX at a C++17 compiler with OpenMP; CENTRIFUGE_CACHE sets the build folder"
    try:
        return ctypes.CDLL(str(build()))
    except subprocess.CalledProcessError as error:
        return f"the CPU kernels did not compile ({error.stderr.decode(errors='replace')[-400:].strip()}): {way_out}"
    except OSError as error:
        return f"the CPU kernels could not be built or loaded ({error}): {way_out}"
