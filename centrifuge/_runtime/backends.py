"""Which back end runs an op, and why."""

import functools
import importlib.util
import warnings

import torch

from centrifuge._runtime import native

NAMES = ("auto", "reference", "cpu", "triton", "cuda")
_MAX_TRITON_HEAD = 256


def check_name(backend: str) -> None:
    if backend not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}; got {backend!r}")


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _triton_declines(device: torch.device, dtype: torch.dtype, head_size: int | None) -> str | None:
    if not _has_triton():
        return "Triton is not installed"
    import triton

    if triton.knobs.runtime.interpret:
        if dtype == torch.bfloat16 and head_size is not None:
            return "Triton's interpreter computes bf16 wrongly; use fp16 or fp32 there"
    elif device.type != "cuda":
        return f"the tensors are on {device.type}, not on a GPU"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need compute capability 8.0 or later"
    if head_size is not None and head_size > _MAX_TRITON_HEAD:
        return f"head size {head_size} is over {_MAX_TRITON_HEAD}"
    return None


def declines(backend: str, device: torch.device, dtype: torch.dtype, head_size: int | None = None) -> str | None:
    """Why `backend` cannot run attention at this head size (0: another kernel; None: a gather), if it cannot."""
    if backend == "reference":
        return None
    if backend == "cuda":
        return "this op has no CUDA C++ kernel; on a GPU use 'triton'"
    if head_size is not None and dtype not in native.DTYPES:
        return f"the kernels take fp32, bf16 and fp16, not {dtype}"
    if backend == "triton":
        return _triton_declines(device, dtype, head_size)
    if device.type != "cpu":
        return f"the tensors are on {device.type}, not on the CPU"
    if head_size is not None and isinstance(library := native.load(), str):
        return library
    return None


@functools.cache
def _warn_of_reference(reason: str) -> None:
    warnings.warn(
        f"Centrifuge is using its slow reference path, as {reason}. Pass backend='reference' to accept that.",
        stacklevel=2,
    )


def native_to(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "triton"


def choose(backend: str, device: torch.device, dtype: torch.dtype, head_size: int | None = None) -> str:
    check_name(backend)
    wanted = native_to(device) if backend == "auto" else backend
    return settle(backend, wanted, declines(wanted, device, dtype, head_size))


def settle(backend: str, wanted: str, reason: str | None) -> str:
    """`wanted`, unless there is a `reason` why it cannot run."""
    if reason is None:
        return wanted
    if backend != "auto":
        raise RuntimeError(f"backend={backend!r} cannot run: {reason}. backend='auto' picks one that can.")
    _warn_of_reference(reason)
    return "reference"
