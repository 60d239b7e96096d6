"""The checks that `"auto"` makes before it trusts a kernel: on usual variants, and on those that runs have used."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from centrifuge._bof4 import products
from centrifuge._bof4.checks import DequantizeVariant, ExpertsVariant, ProductVariant, QuantizeVariant
from centrifuge._quoka.checks import DecodeVariant, PrefillVariant
from centrifuge._runtime import backends, native
from centrifuge._runtime.proofs import store, timings, verdicts
from centrifuge._runtime.proofs.variant import Variant, uses_tf32
from centrifuge._training.ops import candidates, libraries
from centrifuge._training.ops.attention_checks import FLASH_4, FLEX, AttentionVariant, CausalForwardVariant
from centrifuge._training.ops.gathering import GatherVariant
from centrifuge._training.ops.head_check import HeadVariant
from centrifuge.cli._doctor.check import Check

_KINDS: dict[str, type[Variant]] = {
    kind.kernel: kind
    for kind in (
        *(AttentionVariant, CausalForwardVariant, GatherVariant, HeadVariant),
        *(PrefillVariant, DecodeVariant),
        *(ProductVariant, DequantizeVariant, ExpertsVariant, QuantizeVariant),
    )
}
_HEADS = 2, 1, 64  # of queries, of keys, and their size
_MATRIX = 600, 64, True  # its columns, its block, and that it has column scales


class Kernel(NamedTuple):
    backend: str
    variant: Variant
    tf32: bool


def _usual_variants(dtype: torch.dtype, own: str) -> Iterator[Variant]:
    yield AttentionVariant(dtype, *_HEADS)
    yield AttentionVariant(dtype, *_HEADS, capped=True, sinks=True)
    yield HeadVariant(dtype)
    if own == "triton":
        yield AttentionVariant(dtype, 2, 1, 512)
        yield GatherVariant(dtype, (2, 64))
    prefill = PrefillVariant(dtype, *_HEADS, value_dim=64, budget=64, chunk=128, probes=(128,))
    yield prefill
    yield replace(prefill, rule="pooled", probes=(8, 128), page=32)
    yield replace(prefill, rule="paper", probes=(16,), padded=True)
    yield DecodeVariant(dtype, *_HEADS, value_dim=64, budget=64)
    yield ProductVariant(dtype, *_MATRIX, biased=True)
    yield DequantizeVariant(dtype, *_MATRIX)
    yield ExpertsVariant(dtype, *_MATRIX)
    yield QuantizeVariant(dtype, 64, signed=True, absolute=False, search=True)


def _of_others(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Variant]]:
    """The libraries' kernels, and our CUDA one. Those that `torch.compile` takes a minute for are checked in bf16."""
    attention = AttentionVariant(dtype, *_HEADS)
    for name in candidates.libraries_for(device, attention):
        if name not in (FLEX, FLASH_4) or dtype == torch.bfloat16:
            yield name, attention
    q, k = (torch.empty(2, count, 150, _HEADS[2], device=device, dtype=dtype) for count in _HEADS[:2])
    if provider := libraries.provider(q, k, k, 1.0):
        yield provider, CausalForwardVariant(dtype, *_HEADS)
    if products.declines("cuda", device, dtype) is None:
        yield "cuda", ProductVariant(dtype, *_MATRIX, biased=True)


def usual(device: torch.device) -> Iterator[Kernel]:
    own = backends.native_to(device)
    for dtype in native.DTYPES:
        tf32 = uses_tf32(device, dtype)
        for variant in _usual_variants(dtype, own):
            if backends.declines(own, device, variant.computes_in, variant.head_size) is None:
                yield Kernel(own, variant, tf32)
        if backends.declines(own, device, dtype, _HEADS[2]) is None:
            yield from (Kernel(*each, tf32) for each in _of_others(device, dtype))


def _variant_of(question: store.Fields) -> Variant:
    return _KINDS[question["kernel"]].from_fields(question["variant"])


def _can_run(backend: str, device: torch.device, variant: Variant) -> bool:
    """A verdict may be from a run with Triton's interpreter, or with a compiler or a library that has gone since."""
    if backend in backends.NAMES:
        return products.declines(backend, device, variant.computes_in) is None
    if isinstance(variant, AttentionVariant):
        return backend in candidates.libraries_for(device, variant)
    return backend != "flash-attn" or libraries.has_flash_attn()


def stored(device: torch.device) -> Iterator[Kernel]:
    for question in store.questions(device):
        variant = _variant_of(question)
        for backend in question["backends"]:
            if "timed_on" not in question and _can_run(backend, device, variant):
                yield Kernel(backend, variant, question["tf32"])


@contextmanager
def _precision(tf32: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _renew(kernel: Kernel, device: torch.device) -> verdicts.Verdict:
    with _precision(kernel.tf32):
        return verdicts.renew(kernel.backend, device, kernel.variant)


def check(kernel: Kernel, device: torch.device) -> Check:
    variant = kernel.variant
    details = variant.details() + ", TF32" * kernel.tf32
    return Check(variant.kernel, variant.dtype, kernel.backend, details, functools.partial(_renew, kernel, device))


def _forget_timings(device: torch.device) -> list[tuple[str, AttentionVariant]]:
    """Returns the cases and the variants that had been timed."""
    timed = []
    for question in list(store.questions(device)):
        variant = _variant_of(question)
        if "timed_on" in question and isinstance(variant, AttentionVariant):
            timed.append((question["timed_on"], variant))
            store.remove(device, question)
    return list(dict.fromkeys(timed))


def renew_timings(device: torch.device) -> Iterator[str]:
    """A line for each case of attention that a run has timed, with the fastest kernel first."""
    for case, variant in _forget_timings(device):
        order = candidates.usual_order(case, device, variant)
        right = [name for name in order if verdicts.of(name, device, variant).failure is None]
        seconds = timings.renew(right, case, device, variant)
        times = (f"{backends.title(name)} {1000 * seconds[name]:.2f} ms" for name in timings.ranked(right, seconds))
        yield f"{variant}, on {case}: {', '.join(times) if seconds else 'not timed'}"
