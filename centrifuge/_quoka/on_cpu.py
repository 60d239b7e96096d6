"""Launches the QuoKA kernels of csrc/quoka."""

import ctypes

import torch
from torch import Tensor

from centrifuge._quoka.planning import Plan
from centrifuge._quoka.reference import Softmax
from centrifuge._runtime import native

_SIZES = "chunks kv_heads group dim value_dim dtype page table_width longest"
_OF_THE_RULE = "chunk", "queries", "sinks", "window", "paper"


class _Strided(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 4))


class _Prefill(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in (*_SIZES.split(), *_OF_THE_RULE, "block", "most_weight")),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
        *((name, _Strided) for name in ("q", "k", "v", "out", "index", "k_means", "v_means")),
        *((name, ctypes.c_void_p) for name in ("plan", "table", "sink_logits", "head_queries", "scratch")),
    )


def _located(problem: _Prefill, plan: Plan, index: Tensor | None) -> _Prefill:
    if plan.table is not None:
        problem.table, problem.table_width = plan.table.data_ptr(), plan.table.shape[1]
    if index is not None:
        problem.index = _Strided(index.data_ptr(), index.stride())
    return problem


def index_keys(k: Tensor, index: Tensor, spans: Tensor, plan: Plan) -> None:
    sizes = {"chunks": len(spans), "kv_heads": k.shape[1], "dim": k.shape[3], "dtype": native.DTYPES.index(k.dtype)}
    problem = _located(_Prefill(**sizes, page=plan.page, k=_Strided(k.data_ptr(), k.stride())), plan, index)
    arguments = ctypes.c_void_p(spans.data_ptr()), native.best_isa(), torch.get_num_threads()
    native.library().centrifuge_quoka_index(ctypes.byref(problem), *arguments)


def attention(q: Tensor, k: Tensor, v: Tensor, out: Tensor, plan: Plan, softmax: Softmax) -> None:
    """Fills the rows of `out` that the plan names. All tensors are [outer, heads, rows, dim], with any strides."""
    rule, library, threads = plan.rule, native.library(), torch.get_num_threads()
    problem = _Prefill(
        chunks=len(plan.chunks),
        kv_heads=k.shape[1],
        group=q.shape[1] // k.shape[1],
        dim=q.shape[3],
        value_dim=v.shape[3],
        dtype=native.DTYPES.index(q.dtype),
        page=plan.page,
        longest=plan.longest,
        **{name: getattr(rule, name) for name in _OF_THE_RULE},
        block=plan.block,
        most_weight=plan.most_weight,
        scale=softmax.scale,
        softcap=softmax.softcap or 0.0,
        **{name: _Strided(x.data_ptr(), x.stride()) for name, x in {"q": q, "k": k, "v": v, "out": out}.items()},
        plan=plan.chunks.data_ptr(),
    )
    _located(problem, plan, plan.index)
    if softmax.sink_logits is not None:
        problem.sink_logits = softmax.sink_logits.data_ptr()
    if rule.head_queries:
        counts = (ctypes.c_int32 * q.shape[1])(*rule.head_queries)
        problem.head_queries = ctypes.addressof(counts)
    library.centrifuge_quoka_blocks.restype = ctypes.c_int64
    if blocks := library.centrifuge_quoka_blocks(ctypes.byref(problem)):
        k_means, v_means = (x.new_empty(1, x.shape[1], blocks, x.shape[3]) for x in (k, v))
        problem.k_means, problem.v_means = (_Strided(x.data_ptr(), x.stride()) for x in (k_means, v_means))
    library.centrifuge_quoka_scratch.restype = ctypes.c_int64
    scratch = q.new_empty(threads, library.centrifuge_quoka_scratch(ctypes.byref(problem)), dtype=torch.float32)
    problem.scratch = scratch.data_ptr()
    library.centrifuge_quoka_attention(ctypes.byref(problem), native.best_isa(q.dtype), threads)
