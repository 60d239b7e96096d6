"""What `centrifuge bench` measures of BOF4 weights, and its targets. docs/benchmarks.md describes each suite."""

import copy
import functools
import importlib.util
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

import centrifuge
from centrifuge._bof4 import launching, products
from centrifuge._bof4.hf import replacing
from centrifuge._runtime import backends, native, private
from centrifuge.cli._bench import llama_cpp
from centrifuge.cli._shared.cases import SMOLLM2_360M, Candidate, Case, Skip, llama, twin
from centrifuge.cli._shared.machine import now
from centrifuge.nn import BOF4Linear

SHAPE = 14336, 4096
EXPERTS, CHOSEN, HIDDEN, INNER = 128, 8, 2048, 768  # of Qwen3-30B-A3B
_COLD_BYTES = 640 * 2**20  # of copies that take turns, which is twice the largest cache
_PEER, _OURS, _DENSE, _LIMIT = "bitsandbytes NF4", "BOF4", "dense", "a limit of 30 s"
_INT8, _LLAMA_CPP = "BOF4, int8", "llama.cpp IQ4_NL"
_PROMPT = 16


def target(suite: str, case: Case, ours: str, theirs: str) -> float | None:
    """The highest ratio of our time to the baseline's."""
    if ours not in (_OURS, "BOF4, cuda"):
        return None
    if suite == "generate":
        return 2.0 if theirs == _LLAMA_CPP else None
    if suite == "experts":
        return None if case.tokens > 1 else 0.4 if case.device.type == "cpu" else 0.45
    if suite == "quantize":
        return 1.0 if theirs == _LIMIT else None
    if case.device.type == "cpu":
        return {(1, _PEER): 0.8, (8, _PEER): 0.8, (256, _DENSE): 1.1}.get((case.tokens, theirs))
    return 0.9 if theirs == _PEER and case.tokens <= 16 else 1 / 2.5 if case.tokens == 1 else None


def _nf4(layer: Any) -> nn.Module:
    """Blocks of 64 and no double quantization, in eval mode: its fastest setting."""
    import bitsandbytes as bnb

    weight, options = layer.weight.detach(), {"compress_statistics": False, "quant_type": "nf4"}
    peer = bnb.nn.Linear4bit(*weight.shape[::-1], False, weight.dtype, **options, device="meta")
    peer.weight, peer.bias = bnb.nn.Params4bit(weight, False, **options, module=peer), layer.bias
    return peer.to(weight.device).eval()


def nf4_model(model: nn.Module) -> nn.Module:
    replacing.swap(model, {m: _nf4(m) for m in replacing.choose(model).values()})
    return model


def _peer(build: Callable[[], Candidate], skip: Skip) -> list[Candidate]:
    if importlib.util.find_spec("bitsandbytes") is None:
        skip("bitsandbytes: not measured, as it is not installed")
        return []
    try:
        candidate = build()
        candidate.run()
    except (RuntimeError, OSError, ImportError) as error:
        skip(f"bitsandbytes: not measured, as it failed ({str(error).strip().splitlines()[0]})")
        return []
    return [candidate]


@functools.lru_cache(maxsize=3)
@torch.no_grad()
def _copies(name: str, device: torch.device, dtype: torch.dtype, shape: tuple[int, int]) -> list[Any]:
    """Weights have heavier tails than a Gaussian, for as many outliers as SmolLM2 has."""
    torch.manual_seed(0)
    dense = nn.Linear(*shape[::-1], device=device, dtype=dtype).requires_grad_(False)
    dense.weight.normal_(0, 0.02).mul_(1 + 2 * (torch.rand(shape, device=device) < 0.003))
    layer = {_DENSE: lambda x: x, _PEER: _nf4, _OURS: BOF4Linear.from_linear}[name](dense)
    count = min(32, math.ceil(_COLD_BYTES / sum(p.nbytes for p in layer.parameters())))
    layers = [layer, *(copy.deepcopy(layer) for _ in range(count - 1))]
    for each in layers:  # bitsandbytes repacks on its first call
        each(dense.weight[:1])
    return layers


def timer(
    name: str,
    layers: list[Any],
    call: Callable[[Any], object],
    case: Case,
    *baselines: Candidate,
    metric: str = "product",
    work: dict[str, float] | None = None,
) -> Candidate:
    """Each call finds its weights cold. On a GPU, one CUDA graph holds a call on every copy."""
    turns, calls = itertools.cycle(layers), len(layers)

    @torch.no_grad()
    def run_all() -> None:
        for layer in itertools.islice(turns, calls):
            call(layer)

    replay = run_all
    if case.device.type == "cuda":
        run_all()
        with torch.cuda.device(case.device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run_all()
        replay = graph.replay
    elif metric == "product":
        calls = max(1, min(calls, 64 // case.tokens))
    repeats = 20 if case.device.type == "cuda" else 1

    def run() -> dict[str, float]:
        start = now(case.device)
        for _ in range(repeats):
            replay()
        return {metric: (now(case.device) - start) / calls / repeats}

    return Candidate(name, run, None, baselines, work or {})


def _work(layer: nn.Module, rows: int, weights: int, share: float = 1) -> dict[str, float]:
    """A layer's bytes or operations.

    With few rows, a product waits for the memory. It uses this `share` of the layer.
    """
    size = share * sum(p.nbytes for p in layer.parameters())
    return {"bytes": size} if rows < 8 else {"operations": 2.0 * rows * weights}


def as_if_decoding(rows: int) -> None:
    """Sends up to this many rows through the kernel that `compute_dtype="int8"` has for a few."""
    launching.FUSED_ROWS[launching.INT8] = rows


def layer(case: Case, skip: Skip) -> Iterator[Candidate]:
    """One layer with its bias and outliers, on `tokens` rows."""
    x = torch.randn(case.batch * case.tokens, SHAPE[1], dtype=case.dtype, device=case.device)

    def candidate(name: str, *baselines: Candidate) -> Candidate:
        layers = _copies(name, case.device, case.dtype, SHAPE)
        return timer(name, layers, lambda m: m(x), case, *baselines, work=_work(layers[0], len(x), math.prod(SHAPE)))

    yield from (baselines := (candidate(_DENSE), *_peer(lambda: candidate(_PEER), skip)))
    yield candidate(_OURS, *baselines)
    backend = backends.native_to(case.device)
    ways = {}
    if 16 < len(x) <= 128:  # around the crossover
        ways = {"fused": (launching.fused_linear, backend), "dequantized": (launching.dense_linear, backend)}
    elif case.device.type == "cuda" and len(x) <= 16:
        ways = {name: (launching.fused_linear, name) for name in ("triton", "cuda")}
    for name, (way, backend) in ways.items():
        if reason := products.declines(backend, case.device, case.dtype):
            skip(f"BOF4, {name}: not measured, as {reason}")
        else:
            layers, call = _copies(_OURS, case.device, case.dtype, SHAPE), functools.partial(_by_way, way, backend, x)
            yield timer(
                f"BOF4, {name}", layers, call, case, *baselines, work=_work(layers[0], len(x), math.prod(SHAPE))
            )


def _by_way(way: Callable[..., Tensor], backend: str, x: Tensor, layer: BOF4Linear) -> Tensor:
    return way(x, layer._packed, layer.bias, backend)


@functools.lru_cache(maxsize=1)
@torch.no_grad()
def _experts(device: torch.device, dtype: torch.dtype) -> tuple[nn.Module, nn.Module]:
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": EXPERTS, "num_hidden_layers": 1}
    with device:
        block = (
            AutoModel.from_config(AutoConfig.for_model("qwen3_moe", vocab_size=8, **sizes), dtype=dtype).layers[0].mlp
        )
    for weight in (matrix for stack in block.experts.parameters() for matrix in stack):
        weight.mul_(1 + 2 * (torch.rand_like(weight) < 0.003))
    return block.experts, centrifuge.quantize(twin(block)).experts


def experts(case: Case, _: Skip) -> Iterator[Candidate]:
    """One layer's experts on `tokens` tokens. Each call is routed to others, so that their weights are cold."""
    count, (dense, ours) = case.batch * case.tokens, _experts(case.device, case.dtype)
    x = torch.randn(count, HIDDEN, dtype=case.dtype, device=case.device)
    shares = torch.full((count, CHOSEN), 1 / CHOSEN, dtype=case.dtype, device=case.device)
    routes = list(torch.rand(count, EXPERTS, device=case.device).argsort().split(CHOSEN, 1))
    ways = "eager" if case.device.type == "cpu" else "batched_mm" if count == 1 else None, "grouped_mm"
    baselines = []
    for way in filter(None, ways):  # of transformers' own; on a GPU, "eager" cannot be captured
        private.name_experts((each := twin(dense)).config, way)
        baselines.append(timer(f"{_DENSE}, {way}", routes, functools.partial(_routed, each, x, shares), case))
    yield from baselines
    work = _work(ours, count, 3 * CHOSEN * HIDDEN * INNER, min(1, count * CHOSEN / EXPERTS))
    yield timer(_OURS, routes, functools.partial(_routed, ours, x, shares), case, *baselines, work=work)


def _routed(module: nn.Module, x: Tensor, shares: Tensor, ids: Tensor) -> Tensor:
    return module(x, ids, shares)


def _llama_cpp(stock: Any, case: Case, skip: Skip) -> list[Candidate]:
    if (
        reason := "it is compared on a CPU, at batch 1"
        if stock.device.type != "cpu" or case.batch > 1
        else llama_cpp.missing()
    ):
        skip(f"llama.cpp: not measured, as {reason}")
        return []
    folder = tempfile.TemporaryDirectory()
    path = llama_cpp.quantized(stock, Path(folder.name))

    def run() -> dict[str, float]:
        return {"token": llama_cpp.seconds_a_token(Path(folder.name) / path.name, _PROMPT, case.tokens)}

    return [Candidate(_LLAMA_CPP, run)]


def _model(case: Case) -> Any:
    model = llama(case, SMOLLM2_360M).eval()
    model.config.max_position_embeddings += _PROMPT
    return model


def generate(case: Case, skip: Skip) -> Iterator[Candidate]:
    """Greedy decoding of `tokens` tokens, after a short prompt."""
    stock = _model(case)
    ids = torch.randint(stock.config.vocab_size, (case.batch, _PROMPT), device=case.device)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": case.tokens, "min_new_tokens": case.tokens}

    def candidate(name: str, model: Any, *baselines: Candidate) -> Candidate:
        def run() -> dict[str, float]:
            start = now(case.device)
            model.generate(ids, pad_token_id=0, **options)
            return {"token": (now(case.device) - start) / case.tokens}

        return Candidate(name, run, None, baselines)

    peer = _peer(lambda: candidate(_PEER, nf4_model(twin(stock))), skip)
    yield from (baselines := (candidate(_DENSE, stock), *peer, *_llama_cpp(stock, case, skip)))
    yield candidate(_OURS, centrifuge.quantize(twin(stock)), *baselines)
    if case.device.type == "cpu" and native.best_isa():
        config = centrifuge.BOF4Config(compute_dtype=launching.INT8)
        yield candidate(_INT8, centrifuge.quantize(twin(stock), config), *baselines)


def quantize(case: Case, skip: Skip) -> Iterator[Candidate]:
    stock = _model(case)
    native.load()

    def run(convert: Callable[[Any], object]) -> dict[str, float]:
        model, start = twin(stock), now(case.device)
        convert(model)
        return {"quantizing": now(case.device) - start}

    limit = [Candidate(_LIMIT, lambda: {"quantizing": 30.0})] if case.device.type == "cpu" else []
    yield from (baselines := (*limit, *_peer(lambda: Candidate(_PEER, functools.partial(run, nf4_model)), skip)))
    yield Candidate(_OURS, functools.partial(run, centrifuge.quantize), None, baselines)
