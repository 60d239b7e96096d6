"""Which back end runs an op, and why."""

import functools
import importlib.util
import warnings

import torch

from centrifuge._runtime import native
from centrifuge._runtime.proofs import verdicts
from centrifuge._runtime.proofs.variant import Variant

NAMES = ("auto", "reference", "cpu", "triton", "cuda")
_TITLES = {"cpu": "C++", "triton": "Triton", "cuda": "CUDA"}
LARGEST_FLASH_HEAD = 256  # that the flash kernels of other libraries take
_MAX_TRITON_HEAD = 512
_warned: set[tuple[str, Variant]] = set()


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


def check_runs(backend: str, reason: str | None) -> None:
    """Raises if there is a `reason` why a back end that the user named cannot run."""
    if reason is not None:
        raise RuntimeError(f"backend={backend!r} cannot run: {reason}. backend='auto' picks one that can.")


def title(backend: str) -> str:
    return _TITLES.get(backend, backend)


def fault(backend: str, variant: Variant, failure: str) -> str:
    return f"the {title(backend)} kernel for {variant} failed its check on this device: it {failure}"


def is_right(backend: str, device: torch.device, variant: Variant) -> bool:
    """Whether the kernel passes its check. The first time that it does not, this warns."""
    failure = verdicts.of(backend, device, variant).failure
    if failure is not None and (backend, variant) not in _warned:
        warnings.warn(
            f"Centrifuge found that {fault(backend, variant, failure)}. It uses the next best kernel, so results are "
            "right, and may come more slowly. Run `centrifuge doctor` to check it again.",
            stacklevel=2,
        )
        _warned.add((backend, variant))
    return failure is None


def check_named(backend: str, device: torch.device, variant: Variant) -> None:
    """Raises if the kernel of a back end that the user named is wrong on this device."""
    if backend != "reference" and (failure := verdicts.of(backend, device, variant).failure):
        check_runs(backend, fault(backend, variant, failure))


def check_device(backend: str, device: torch.device, dtype: torch.dtype) -> None:
    """Raises if a back end that the user named can run no kernel on this device."""
    check_name(backend)
    if backend != "auto":
        check_runs(backend, declines(backend, device, dtype))


def choose(backend: str, device: torch.device, variant: Variant) -> str:
    """The back end for this kernel: one that can run it on this device, and has proven right there."""
    check_name(backend)
    if backend == "triton" and device.type == "meta":  # where it is compiled, and computes nothing
        return backend
    wanted = native_to(device) if backend == "auto" else backend
    reason = declines(wanted, device, variant.computes_in, variant.head_size)
    if backend != "auto":
        check_runs(backend, reason)
        check_named(backend, device, variant)
        return backend
    if reason is not None:
        _warn_of_reference(reason)
        return "reference"
    return wanted if is_right(wanted, device, variant) else "reference"
