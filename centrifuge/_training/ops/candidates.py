"""Picks the kernels for a pass of attention on all rows: of those that have proven right, the fastest."""

from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.proofs import timings, verdicts
from centrifuge._training.ops import spans_merged
from centrifuge._training.ops.attention_checks import (
    DOCUMENTS,
    FLASH_4,
    FLEX,
    MERGED,
    TREE,
    AttentionVariant,
    Kernels,
    flex,
    kernels_of,
)
from centrifuge._training.ops.visibility import Spans
from centrifuge.kernels import _tuning

_LEAST_TIMED = 1024  # queries. With fewer, the host's time decides, and the usual kernels take least of it
_DEEPEST_TIMED = 3  # PyTorch's flash kernels take a call for each depth of a tree, and are timed on a shallow one
_SETTINGS = {TREE: "attention.merged", DOCUMENTS: "attention.varlen"}  # of a tuning table, which overrule the times


def _is_gpu(device: torch.device) -> bool:
    return backends.native_to(device) == "triton"


def libraries_for(device: torch.device, variant: AttentionVariant) -> list[str]:
    """The libraries whose kernels take this variant, on a device where ours do."""
    if not _is_gpu(device):
        return [] if variant.capped else [MERGED]
    if variant.dtype.itemsize != 2 or variant.dim % 8 or variant.dim > backends.LARGEST_FLASH_HEAD:
        return []
    found = []
    has_flash = torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.is_flash_attention_available()
    if has_flash and not variant.capped:
        found.append(MERGED)
    if variant.dim >= 16 and flex().can_compile():
        found.append(FLEX)
        major, _ = torch.cuda.get_device_capability(device)
        if major in (9, 10, 11) and flex().flash_version():  # elsewhere it has no backward for a list of tiles
            found.append(FLASH_4)
    return found


def usual_order(case: str, device: torch.device, variant: AttentionVariant) -> list[str]:
    """The order where nothing is timed. Ours come first, but for documents on a GPU, which are one flash call.

    On a CPU, ours have won at every size.
    """
    order = [backends.native_to(device), *libraries_for(device, variant)]
    if MERGED in order and _tuning.setting(device, _SETTINGS[case], case == DOCUMENTS and _is_gpu(device)):
        order.insert(0, order.pop(order.index(MERGED)))
    return order


def timed_order(case: str, device: torch.device, variant: AttentionVariant) -> list[str]:
    """Those that are right, fastest first."""
    right = [name for name in usual_order(case, device, variant) if backends.is_right(name, device, variant)]
    fastest = timings.fastest_first(right, case, device, variant)
    wanted = _tuning.setting(device, _SETTINGS[case], None)
    return fastest if wanted is None else sorted(fastest, key=lambda name: (name == MERGED) != wanted)


def _depth(spans: Spans) -> int | None:
    """Of the tree. None where the mask is more than one, or cannot be read now."""
    nodes = None if verdicts.is_capturing(spans.ends.device) else spans_merged.nodes(spans)
    return None if nodes is None else max(depth for *_, depth in nodes)


def _is_own_first_and_right(device: torch.device, variant: AttentionVariant) -> bool:
    """On a CPU, the mask need then not be read."""
    is_first = usual_order(TREE, device, variant)[:1] == usual_order(DOCUMENTS, device, variant)[:1] == ["cpu"]
    return is_first and verdicts.of("cpu", device, variant).failure is None


def _order(backend: str, q: Tensor, variant: AttentionVariant, spans: Spans) -> list[str]:
    device = q.device
    if _is_own_first_and_right(device, variant):
        return ["cpu"]
    depth = _depth(spans) if MERGED in libraries_for(device, variant) else None
    case = DOCUMENTS if depth == 0 else TREE
    may_differ = torch.are_deterministic_algorithms_enabled() or verdicts.is_capturing(device)
    if backend == "auto" and _is_gpu(device) and len(q) >= _LEAST_TIMED and not may_differ:
        order = timed_order(case, device, variant)
        if depth is not None and depth > _DEEPEST_TIMED:
            order = sorted(order, key=lambda name: name == MERGED)
    else:
        order = [name for name in usual_order(case, device, variant) if name not in (FLEX, FLASH_4)]
    return [name for name in order if name != MERGED or depth is not None]


class _Compiled:
    """A library that compiles again for a new kind of call, and so may fail after its check. Ours then take over."""

    def __init__(self, name: str, variant: AttentionVariant) -> None:
        self.name = name
        self.variant = variant

    def _call(self, function: str, first: Tensor, *others: Any) -> Any:
        device = first.device
        if backends.is_right(self.name, device, self.variant):
            try:
                return getattr(kernels_of(self.name, self.variant.sinks), function)(first, *others)
            except verdicts.OUT_OF_MEMORY:
                raise
            except Exception as error:
                verdicts.distrust(self.name, device, self.variant, error)
                return self._call(function, first, *others)
        return getattr(kernels_of(backends.choose("auto", device, self.variant)), function)(first, *others)

    def forward(self, *arguments: Any) -> Any:
        return self._call("forward", *arguments)

    def backward(self, *arguments: Any) -> Any:
        return self._call("backward", *arguments)


def choose(backend: str, q: Tensor, variant: AttentionVariant, spans: Spans, scale: float) -> Kernels:
    """q is [rows, heads, dim]. A back end that was named still leaves documents to PyTorch's flash kernel on a GPU."""
    device = q.device
    own = backends.native_to(device)
    if backend not in ("auto", own) or scale <= 0 or backends.declines(own, device, variant.dtype, variant.dim):
        return kernels_of(backends.choose(backend, device, variant))
    if backend == own:
        backends.check_named(own, device, variant)
    right = (name for name in _order(backend, q, variant, spans) if backends.is_right(name, device, variant))
    chosen = next(right, "reference")
    return _Compiled(chosen, variant) if chosen in (FLEX, FLASH_4) else kernels_of(chosen)
