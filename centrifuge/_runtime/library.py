"""Ops that `torch.compile` and `torch.export` can hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import private


def define(
    name: str, schema: str, compute: Callable[..., Any], fake: Callable[..., Any], capturable: bool = True
) -> Any:
    """An op that reads values on the host, or keeps what it derives from them, is not `capturable` in a CUDA graph."""
    torch.library.define(f"centrifuge::{name}", schema, tags=() if capturable else (torch.Tag.cudagraph_unsafe,))
    torch.library.impl(f"centrifuge::{name}", "default", compute)
    torch.library.register_fake(f"centrifuge::{name}", fake)
    return getattr(torch.ops.centrifuge, name).default


def is_unobserved(x: Tensor) -> bool:
    """Whether x holds plain values, and nothing traces or transforms the ops on it.

    A call may then go around the dispatcher, which takes longer than a small kernel.
    """
    if torch.compiler.is_compiling():
        return False
    return type(x) is Tensor and not (private.is_traced() or x.is_meta or x.is_nested or x.is_neg())
