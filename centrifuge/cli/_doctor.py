"""`centrifuge doctor`: each op's back end on this machine, checked against the op's definition."""

import argparse
import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import logging

import centrifuge
from centrifuge import ops
from centrifuge._bof4 import grouped, products
from centrifuge._bof4 import reference as reference_bof4
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.quantizer import quantize_stack
from centrifuge._quoka.options import RULES
from centrifuge._runtime import backends, native
from centrifuge._runtime.swapping import swapped
from centrifuge._training.cuts import costs
from centrifuge._training.ops import reference, spans_merged
from centrifuge._training.ops.attention import visibility_of
from centrifuge._training.ops.head import CrossEntropy
from centrifuge._training.ops.passes import Attention
from centrifuge._training.packing.shared import as_tree
from centrifuge.cli._shared import machine
from centrifuge.cli._shared.cases import Case, llama, tokens
from centrifuge.nn import BOF4Linear

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_SEQ, _HEAD, _CLASSES = 150, 64, 2500
_MODEL = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
_HYBRID = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "vocab_size": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
_COLUMNS = "{:<28}{:<10}{:<11}{:<20}{}"

Op = Callable[..., Tensor]


class Check(NamedTuple):
    op: str
    dtype: torch.dtype
    backend: str
    why: str
    error: Callable[[], float]

    def run(self) -> bool:
        """Prints its line, and says whether it passed."""
        try:
            error = self.error()
            verdict = f"{'ok' if error <= _TOLERANCE[self.dtype] else 'WRONG'}, error {error:.0e}"
        except Exception as failure:  # a broken driver or compiler is a finding, not a crash
            verdict = f"FAILED: {failure}; "
        dtype = str(self.dtype).removeprefix("torch.")
        print(_COLUMNS.format(self.op, dtype, self.backend, verdict, self.why), flush=True)
        return verdict.startswith("ok")


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, backend: str) -> Tensor:
        ctx.op = CrossEntropy(backend)
        losses = ctx.op.of_head(x, weight, None, targets)
        ctx.save_for_backward(x, weight, targets, losses.lse)
        return losses.loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *rows = ctx.saved_tensors
        return *ctx.op.head_gradients(x, weight, None, *rows, dloss, (True, True, False)), None


def _cases(device: torch.device) -> Iterator[tuple[str, Op, Op, list[Tensor], int | None]]:
    """A name, the op, its definition, its differentiable inputs, and its head size (0: the LM head)."""
    keep = torch.rand(2, _SEQ, device=device) < 0.5
    linear = [torch.randn(shape, device=device) for shape in ((2, _SEQ, 48), (80, 48), (80,))]
    qkv = [torch.randn(2, heads, _SEQ, _HEAD, device=device) for heads in (4, 2, 2)]
    position = torch.arange(_SEQ, device=device).expand(2, -1)
    masks = {"window": 40, "softcap": 5.0, "key_mask": position >= 3, "documents": position // 90}
    for name, kind, inputs, head_size, options in (
        ("filtered_linear", "", linear, None, {}),
        ("filtered_attention", "", qkv, _HEAD, {}),
        ("filtered_attention", ", packed", qkv, _HEAD, {"documents": position // 140}),
        ("filtered_attention", ", masked", qkv, _HEAD, masks),
    ):
        op, definition = (functools.partial(getattr(home, name), keep=keep, **options) for home in (ops, reference))
        yield name + kind, op, definition, inputs, head_size
    index = torch.stack((position[0], torch.where(position[0] < 100, position[0], position[0] + 50)))
    index[1, -5:], rows = -1, [torch.randn(_SEQ + 45, heads, _HEAD, device=device) for heads in (4, 2, 2)]
    for kind, window in (("", None), (", window", 120)):
        op, definition = (functools.partial(x.shared_attention, index=index, window=window) for x in (ops, reference))
        yield f"shared_attention{kind}", op, definition, rows, _HEAD
    targets = torch.randint(_CLASSES, (_SEQ,), device=device)
    yield (
        "fused head",
        lambda x, weight, backend: _Head.apply(x, weight, targets, backend),
        lambda x, weight: F.cross_entropy(F.linear(x, weight), targets, reduction="none"),
        [torch.randn(_SEQ, 48, device=device), torch.randn(_CLASSES, 48, device=device) / 4],
        0,
    )


def _error(op: Op, definition: Op, inputs: list[Tensor]) -> float:
    """The worst relative error of the output and the gradients, against float64."""
    results = []
    for function, dtype in ((op, inputs[0].dtype), (definition, torch.float64)):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = function(*leaves)
        seed = torch.arange(out.numel(), device=out.device).cos().bfloat16().to(dtype).view(out.shape)
        results.append([out.detach(), *torch.autograd.grad(out, leaves, seed)])
    return float(torch.stack([(got - want).norm() / want.norm() for got, want in zip(*results, strict=True)]).max())


def _backend(device: torch.device, dtype: torch.dtype, head_size: int | None) -> tuple[str, str | None]:
    """What "auto" takes, and why if that is the reference."""
    reason = backends.declines(backends.native_to(device), device, dtype, head_size)
    return "reference" if reason else backends.native_to(device), reason


def _language(backend: str, dtype: torch.dtype = torch.float32) -> str:
    return "Triton" if backend == "triton" else f"C++ ({native.ISAS[native.best_isa(dtype)]})"


def _explain(backend: str, inputs: list[Tensor], head_size: int | None, op: Op) -> str:
    if head_size is None:
        return f"PyTorch's GEMMs on rows gathered by {'Triton' if backend == 'triton' else 'PyTorch'}"
    ours = _language(backend)
    if not head_size:
        return f"PyTorch's GEMMs; cross-entropy in {ours}"
    assert isinstance(op, functools.partial)
    q = inputs[0].transpose(1, 2) if "keep" in op.keywords else inputs[0][None]
    if "index" in op.keywords:
        spans = as_tree(op.keywords["index"], q.shape[1], op.keywords["window"], None)[2]
    else:
        seen = visibility_of(op.keywords["keep"], *map(op.keywords.get, ("window", "key_mask", "documents")))
        spans = seen.spans(q.shape[0], q.shape[1], q.device)
    attention = Attention(spans, head_size**-0.5, op.keywords.get("softcap"), backend)
    merged = "PyTorch's flash kernel, merged" if attention.kernels(q[0]) is spans_merged else ours
    if "index" in op.keywords:
        return f"forward and backward: {merged}"
    return f"forward: {attention.library(*inputs) or merged}; backward: {ours}"


def _training_checks(device: torch.device) -> Iterator[Check]:
    for name, op, definition, inputs, head_size in _cases(device):
        for dtype in _TOLERANCE:
            cast = [x.to(dtype) for x in inputs]
            backend, why = _backend(device, dtype, head_size)
            error = functools.partial(_error, functools.partial(op, backend=backend), definition, cast)
            yield Check(name, dtype, backend, why or _explain(backend, cast, head_size, op), error)


def _gradient_error(*models: nn.Module) -> float:
    got, want = (torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None]) for each in models)
    return float((got - want).norm() / want.norm())


def _step_error(device: torch.device, dtype: torch.dtype, backend: str, replays: bool) -> float:
    """The error of the gradient with a shared prompt and nothing dropped, against the stock model's in float64."""
    case, drop = Case(device, dtype, 2, 40, 1, ()), centrifuge.DropSchedule(0, 0, steps=1) if replays else 0
    model = llama(case, _MODEL | {"num_hidden_layers": 1, "vocab_size": 128})
    stock, ids = copy.deepcopy(model).double(), tokens(case, model)
    ids[1, :32], ids[1, 32] = ids[0, :32], (ids[0, 32] + 1) % 128
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Centrifuge")
        for each in (stock, centrifuge.patch(model, drop, backend=backend)):
            each(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    if (centrifuge.last_step(model).rows or {})["shared"] != 32:
        raise RuntimeError("the prompt was not shared")
    return _gradient_error(model, stock)


def _whole_step_error(device: torch.device, dtype: torch.dtype, backend: str) -> float:
    """The error of the gradient of three micro-batches with one prompt."""
    case = Case(device, dtype, 3, 40, 1, ())
    model = llama(case, _MODEL | {"num_hidden_layers": 1, "vocab_size": 128})
    stock, ids, cached = copy.deepcopy(model).double(), tokens(case, model), 0
    ids[:, :32], ids[:, 32] = ids[0, :32].clone(), torch.arange(3)
    for batch in centrifuge.whole_step(ids.split(1), centrifuge.patch(model, backend=backend)):
        for each in (stock, model):
            each(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        cached += (centrifuge.last_step(model).rows or {})["cached"]
    if cached != 32:
        raise RuntimeError("the prompt was not cached")
    return _gradient_error(model, stock)


def _cut_error(device: torch.device, dtype: torch.dtype) -> float:
    """The same on a hybrid, against the stock model with the same kernels. It is cut, however little that pays."""
    case = Case(device, dtype, 3, 48, 2, ())
    model = llama(case, _MODEL | _HYBRID)
    stock = copy.deepcopy(model)
    ids = tokens(case, model)
    ids[:, :40] = ids[0, :40].clone()
    ids[:, 40] = torch.arange(3)
    cached = 0
    with ExitStack() as stack, warnings.catch_warnings():
        stack.enter_context(swapped(vars(costs), "call_cost", lambda *_: 0))
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()  # or transformers would say, amid the table, which kernels it lacks
        warnings.filterwarnings("error", "Centrifuge")
        for batch in centrifuge.whole_step(ids.split(1), centrifuge.patch(model)):
            for each in (stock, model):
                each(input_ids=batch, labels=batch, use_cache=False).loss.backward()
            cached += (centrifuge.last_step(model).rows or {})["cached"]
    if cached != 40:
        raise RuntimeError("the prompt was not cached")
    return _gradient_error(model, stock)


def _step_checks(device: torch.device) -> Iterator[Check]:
    for dtype in _TOLERANCE:
        backend, why = _backend(device, dtype, _HEAD)
        error, ours = functools.partial(_step_error, device, dtype, backend), "Triton" if backend == "triton" else "C++"
        yield Check(
            "patch", dtype, backend, why or "the model's own layers, on packed rows", functools.partial(error, False)
        )
        cached = functools.partial(_whole_step_error, device, dtype, backend)
        yield Check("whole_step", dtype, backend, why or f"attention to cached keys in {ours}", cached)
        why = why or f"each layer replayed on the kept rows, with its attention in {ours}"
        yield Check("patch, filtered", dtype, backend, why, functools.partial(error, True))
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    why = "through the model's cache, with the kernels that transformers picks"
    yield Check("whole_step, hybrid", dtype, "its own", why, functools.partial(_cut_error, device, dtype))


def _prefill_error(op: Op, backend: str) -> float:
    """Against the reference in the same dtype: which keys are kept depends on how the probes are rounded."""
    got, want = (op(backend=name).double() for name in (backend, "reference"))
    return float((got - want).norm() / want.norm())


def _decode(q: Tensor, k: Tensor, v: Tensor, backend: str) -> Tensor:
    """Some keys stand out, as the tensor cores' rounding may settle near ties among the others differently."""
    k = k.clone()
    strength = 1 if q.dtype == torch.float32 else 2  # in fp32, the sampled keys keep a share that shows their weights
    k[0, 0, 50:450:25] += strength * q[0, :, 0].repeat(4, 1)
    return ops.quoka_decode_attention(q[:, :, :1], k, v, ops.QuokaIndex(), 64, backend=backend)


def _prefill_checks(device: torch.device) -> Iterator[Check]:
    table, starts, lengths = (
        torch.tensor(x, device=device) for x in ([[3, 0, 2], [1, 0, 0]], [0, 150, 151], [370, 90])
    )
    for dtype in _TOLERANCE:
        q, k, v = (torch.randn(shape, device=device).to(dtype) for shape in ((151, 4, _HEAD), *[(512, 1, _HEAD)] * 2))
        backend, why = _backend(device, dtype, _HEAD)
        why = why or _language(backend, dtype)
        by_head = q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None]
        paged = q, k.unflatten(0, (4, 128)), v.unflatten(0, (4, 128)), table, starts, lengths
        calls = {f"quoka_attention, {r}": functools.partial(ops.quoka_attention, *by_head, rule=r) for r in RULES}
        calls["quoka_paged_attention"] = functools.partial(ops.quoka_paged_attention, *paged)
        calls["quoka_attention, heads"] = functools.partial(calls["quoka_attention, pooled"], queries=[8, 128, 8, 8])
        calls = {name: functools.partial(call, budget=64, dense_tail=16) for name, call in calls.items()}
        calls["quoka_decode_attention"] = functools.partial(_decode, *by_head)
        for name, op in calls.items():
            yield Check(name, dtype, backend, why, functools.partial(_prefill_error, op, backend))


def _bof4_error(dense: nn.Linear, backend: str) -> float:
    """The error of quantizing, by how much its error exceeds the reference's; of the products, against float64."""
    layer, plain = (BOF4Linear.from_linear(dense, backend=name) for name in (backend, "reference"))
    weight, other = (reference_bof4.dequantize(m._packed, dense.in_features, torch.float64) for m in (layer, plain))
    original = dense.weight.detach().double()
    errors = [float((weight - original).norm() / (other - original).norm()) - 1]
    for rows in (1, 8, 16, 100):
        x = torch.randn(rows, dense.in_features).to(dense.weight)
        errors.append(_error(layer, lambda x: F.linear(x, weight, dense.bias.double()), [x]))
    return float(torch.tensor(errors).max())


def _experts_error(device: torch.device, dtype: torch.dtype, backend: str) -> float:
    """The experts' error with few rows for each expert, and with many."""
    packed = quantize_stack(torch.randn(4, 70, 200, device=device).pow_(3).mul_(0.02), Recipe(), "reference", "experts")
    stack, errors = reference_bof4.dequantize(packed, 200, torch.float64).unflatten(0, (4, -1)), []
    for shares in ([1, 1, 3, 12], [100, 100, 170, 171]):
        x, ends = torch.randn(shares[-1], 200, device=device).to(dtype), torch.tensor(shares, device=device).int()
        ours = functools.partial(grouped.linear, packed=packed, ends=ends, backend=backend)
        errors.append(_error(ours, functools.partial(reference_bof4.grouped, stack=stack, ends=ends), [x]))
    return float(torch.tensor(errors).max())


def _bof4_checks(device: torch.device) -> Iterator[Check]:
    for dtype in _TOLERANCE:
        dense = nn.Linear(600, 70, device=device, dtype=dtype).requires_grad_(False)
        dense.weight.normal_().pow_(3).mul_(0.02)  # with many outliers
        backend, why = _backend(device, dtype, 0)
        why = (
            why or f"{_language(backend, dtype)} up to {products.fused_rows(backend, device)} rows, then PyTorch's GEMM"
        )
        yield Check("BOF4Linear", dtype, backend, why, functools.partial(_bof4_error, dense, backend))
        why = _backend(device, dtype, 0)[1] or _language(backend, dtype)
        yield Check("BOF4 experts", dtype, backend, why, functools.partial(_experts_error, device, dtype, backend))
        if products.declines("cuda", device, dtype) is None:
            why = "up to 16 rows" if products.choose("auto", device, dtype) == "cuda" else "only with backend='cuda'"
            yield Check("BOF4Linear", dtype, "cuda", why, functools.partial(_bof4_error, dense, "cuda"))


def checks(device: torch.device) -> Iterator[Check]:
    torch.manual_seed(0)
    for group in (_training_checks, _step_checks, _prefill_checks, _bof4_checks):
        yield from group(device)


def run(options: argparse.Namespace) -> int:
    device = machine.pick_device(options.device)
    print(machine.describe(machine.hardware(device)))
    print(", ".join(f"{name} {version}" for name, version in machine.versions().items()), end="\n\n")
    print(_COLUMNS.format("op", "dtype", "back end", "check", "why"), flush=True)
    failures = sum(not check.run() for check in checks(device))
    print()
    for backend in ("cpu", "triton", "cuda"):
        if reason := products.declines(backend, device, torch.float16):
            print(f"Not {backend}: {reason}.")
    print(f"{failures} checks failed." if failures else "All checks passed.")
    return 1 if failures else 0
