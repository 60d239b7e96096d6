"""What every op does to its inputs: checks, and autocast."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private

_NOTHING = nullcontext()


def autocast_inputs(*tensors: Tensor) -> list[Tensor]:
    """Casts as autocast does for SDPA."""
    if not private.any_autocast() or not torch.is_autocast_enabled(kind := tensors[0].device.type):
        return list(tensors)
    return [x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(kind)) for x in tensors]


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Entering `torch.autocast` takes as long as a launch, so it is left alone where it is off."""
    return torch.autocast(device.type, enabled=False) if private.any_autocast() else _NOTHING


def check_mask(name: str, mask: object, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} must be a bool tensor of shape {list(shape)}; got {found}")
    if mask.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, one entry for each token; got {list(mask.shape)}")
    return mask


def check_options(scale: float | None, window: int | None, softcap: float | None) -> None:
    for name, value in (("scale", scale), ("softcap", softcap)):
        if isinstance(value, Tensor):
            raise TypeError(f"{name} must be a number, as it gets no gradient; multiply q by a learned scale instead")
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"scale must be finite, or None for 1/sqrt(dim); got {scale}")
    if window is not None and (isinstance(window, bool) or not isinstance(window, int) or window < 1):
        raise ValueError(f"window must be a count of keys, at least 1, or None for all; got {window!r}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap; got {softcap}")
