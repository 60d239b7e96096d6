"""Sparse decoding: the kernels against the reference, and models against an oracle."""

import copy
import functools
import pickle

import pytest
import torch
from backends import ALL, KERNELS, ON_GPU, device_of, relative_error
from models import as_mask, attending, build, eager, tokens
from tiny import tiny
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import Cache, DynamicLayer, QuantizedLayer

import centrifuge
from centrifuge._hf.cache import cache_argument
from centrifuge._quoka import on_cpu, reference
from centrifuge._runtime import native
from centrifuge.ops import QuokaIndex, quoka_decode_attention

BUDGET = 64


def inputs(keys, heads=4, kv_heads=2, dim=24, value_dim=None, batch=2, device="cpu", dtype=torch.float32):
    shapes = (1, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim or dim)
    return [torch.randn(batch, *shape).to(device, dtype).transpose(1, 2) for shape in shapes]


def plain(q, k, v, budget=BUDGET, **options):
    return quoka_decode_attention(q, k, v, QuokaIndex(), budget, backend="reference", **options)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    ("keys", "sizes"),
    [(161, {}), (64, {}), (65, {"heads": 2}), (1, {}), (610, {"heads": 7, "kv_heads": 1, "dim": 64, "value_dim": 9})],
)
@pytest.mark.rare(when=lambda backend, keys: backend == "triton" and keys != 161)
def test_against_the_reference(backend, keys, sizes, poisoned_empty):
    for dtype in native.DTYPES if backend == "cpu" or ON_GPU else [torch.float32]:
        (q, k, v), index = inputs(keys, **sizes, device=device_of(backend), dtype=dtype), QuokaIndex()
        got = quoka_decode_attention(q, k, v, index, BUDGET, softcap=5.0, backend=backend)
        near_ties = backend == "triton" and dtype != torch.float32
        assert relative_error(got, plain(q, k, v, softcap=5.0)) < (
            0.1 if near_ties else 2 * torch.finfo(dtype).eps + 1e-5
        )
        if pages := (keys - 1) // 32:
            assert torch.equal(index._rows[1, :, :pages], reference.index_rows(k[1, :, :-1]))


@pytest.mark.parametrize("isa", range(4))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_instruction_set(isa, dtype, monkeypatch):
    if isa > native.best_isa(dtype):
        pytest.skip("this CPU lacks it")
    monkeypatch.setattr(native, "best_isa", lambda *_: isa)
    q, k, v = inputs(300, heads=10, dtype=dtype)
    k[..., 3] *= 8  # channels and pages differ in size, and one page is flat
    k[:, :, 64:96] *= 2
    k[:, :, 128:160] = 0
    got = quoka_decode_attention(q, k, v, QuokaIndex(), BUDGET)
    assert relative_error(got, plain(q, k, v)) < max(1e-5, torch.finfo(dtype).eps)


@pytest.mark.parametrize("backend", ALL)
def test_it_keeps_its_budget_and_finds_a_key_anywhere(backend):
    q, k, _ = inputs(200, batch=1, dim=32, device=device_of(backend))
    k[0, 1, 77] = 3 * q[0, 2, 0]
    v = torch.eye(200, device=q.device).expand(1, 2, -1, -1)
    weights = quoka_decode_attention(q, k, v, QuokaIndex(), BUDGET, backend=backend)[0, :, 0]
    assert (weights > 0).sum(1).tolist() == [BUDGET] * 4
    assert (weights[:, [0, 3, 167, 199]] > 0).all()
    assert weights[2, 77] > 0.99


@pytest.mark.parametrize("backend", KERNELS)
def test_a_row_does_not_depend_on_its_padding(backend):
    q, k, v = inputs(170, batch=3, device=device_of(backend))
    real = torch.rand(3, 170, device=q.device) < 0.8
    real[0, -20:], real[2] = False, False
    k, v = (x.masked_fill(~real[:, None, :, None], torch.nan) for x in (k, v))
    got = quoka_decode_attention(q, k, v, QuokaIndex(), BUDGET, key_mask=real, backend=backend)
    for i in range(2):
        assert relative_error(got[i], plain(q[[i]], k[[i]][:, :, real[i]], v[[i]][:, :, real[i]])[0]) < 1e-5
    assert not got[2].any()


def test_the_index_grows_by_a_page_at_a_time(spy):
    (q, k, v), index, calls = inputs(700, dim=32, dtype=torch.bfloat16), QuokaIndex(), spy(on_cpu, "index_keys")
    for keys in (600, 608, 609, 610, 700):
        own = q, k[:, :, :keys], v[:, :, :keys]
        assert relative_error(quoka_decode_attention(*own, index, BUDGET), plain(*own)) < 1e-2
        assert index.nbytes <= (own[1].nbytes + own[2].nbytes) / 8
    assert [call[2][0].tolist() for call in calls] == [[0, 18], [18, 18], [18, 19], [19, 19], [19, 21]]
    index.reset()
    assert relative_error(quoka_decode_attention(q, v, k, index, BUDGET), plain(q, v, k)) < 1e-2


def test_bad_arguments():
    q, k, v = inputs(70)
    for arguments, error, cause in (
        ((q, k, v, QuokaIndex(), 63), ValueError, "from 64"),
        ((q, k, v, None), TypeError, "QuokaIndex"),
        ((k, k, v, QuokaIndex()), ValueError, r"heads, 1, dim"),
        ((q.clone().requires_grad_(), k, v, QuokaIndex()), RuntimeError, "no gradient"),
    ):
        with pytest.raises(error, match=cause):
            quoka_decode_attention(*arguments)
    with pytest.raises(ValueError, match="from 64"):
        centrifuge.patch_prefill(build(), decode_budget=0.5)


@pytest.mark.gpu
def test_a_cuda_graph_holds_it():
    (q, k, v), index = inputs(4096, dim=64, device="cuda"), QuokaIndex()
    real = (torch.arange(4096, device="cuda") < 3000).repeat(2, 1)
    quoka_decode_attention(q, k, v, index, 256, key_mask=real)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = quoka_decode_attention(q, k, v, index, 256, key_mask=real)
    real[:, :3900] = True
    graph.replay()
    assert relative_error(out, plain(q, k, v, 256, key_mask=real)) < 1e-3


def oracle(stock):
    """The stock model, whose full layers mask each single token to the keys that the reference keeps."""

    def attention(module, q, k, v, mask, **options):
        if q.shape[2] == 1 and not getattr(module, "sliding_window", None) and k.shape[2] > BUDGET:
            sparse = functools.partial(plain, scale=options.get("scaling"), key_mask=mask[:, 0, 0] == 0)
            mask = as_mask(sparse, q, k, options.get("scaling"))
        return eager(module, q, k, v, mask, **options)

    return attending(stock, attention)


def pair(family="llama"):
    stock = (build(family, eos_token_id=None) if "_text" not in family else tiny(family)).eval()
    return centrifuge.patch_prefill(copy.deepcopy(stock), 1.0, decode_budget=BUDGET), stock


def pair_for_the_oracle(family="llama"):
    """Both read the prompt with eager attention. A key's last bit can change its two-bit code, and so the weights."""
    model, stock = pair(family)
    model.set_attn_implementation("eager")
    return model, stock


def scores(model, ids, new=5, **options):
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "max_new_tokens": new} | options
    return torch.stack(model.generate(ids, output_logits=True, return_dict_in_generate=True, **options).logits)


PADDED = {"attention_mask": (torch.arange(126) >= torch.tensor([[0], [9]])).long()}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", PADDED),
        ("llama", PADDED | {"cache_implementation": "static"}),
        ("llama", {"num_beams": 3}),
        ("llama", {"num_beams": 3, "cache_implementation": "static"}),
        ("gemma2", {"cache_implementation": "static"}),
        ("gpt_oss", {}),
        ("qwen3_5_text", {}),
        ("gemma4_text", {}),
    ],
)
def test_generate(family, options, spy):
    (model, stock), ids, calls = pair_for_the_oracle(family), tokens(2, 126), spy(on_cpu, "index_keys")
    got = scores(model, ids, **options)
    assert calls
    if family != "gemma4_text":  # whose unscaled attention is too sharp to miss the other keys
        assert relative_error(got, scores(stock, ids, **options)) > 1e-3
    with oracle(stock):
        assert relative_error(got, scores(stock, ids, **options)) < 1e-4
    if "num_beams" not in options:
        assert max(int(call[2].diff().max()) for call in calls[len(calls) // 2 :]) == 1


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_the_index_follows_its_cache(static):
    def run(model):
        cache = StaticCache(config=model.config, max_cache_len=200) if static else DynamicCache(config=model.config)
        found = []
        for turn, change in enumerate(changes):
            cache = change(cache) or cache
            for count in (*[100] * (cache.get_seq_length() == 0), *[7] * (turn == 3), 1, 1):
                found.append(model(tokens(2, count, seed=len(found)), **cache_argument(model, cache)).logits[:, -1])
        return torch.stack(found)

    def reset(cache):
        cache.reset()
        if length := cache.get_seq_length():  # transformers 5.10 fills a dynamic cache with zeros, and keeps its length
            cache.crop(-length)

    changes = [lambda _: None, lambda cache: cache.reorder_cache(torch.tensor([1, 0])), copy.deepcopy, lambda _: None]
    changes += [lambda cache: pickle.loads(pickle.dumps(cache)), reset]
    changes += [] if static else [lambda cache: cache.crop(-7)]
    model, stock = pair_for_the_oracle()
    with oracle(stock):
        want = run(stock)
    assert relative_error(run(model), want) < 1e-4


@torch.no_grad()
def test_a_static_caches_steps_compile_whole():
    (model, stock), graphs, found = pair("gemma2"), [], []
    whole = torch.__version__ >= "2.14"
    step = torch.compile(model, fullgraph=whole, backend=lambda graph, _: graphs.append(graph) or graph)
    for each in (model, step):
        cache = StaticCache(config=model.config, max_cache_len=200)
        model(tokens(2, 126), **cache_argument(model, cache))
        found.append([each(tokens(2, 1, seed=i), **cache_argument(model, cache)).logits for i in range(4)])
    torch.testing.assert_close(*found)
    assert not whole or "_quoka_decode" in graphs[-1].code
    assert model.config._attn_implementation == stock.config._attn_implementation


class Rounded(QuantizedLayer):
    def _quantize(self, tensor, axis):
        return tensor.half()

    def _dequantize(self, tensor):
        return tensor.float()


@pytest.mark.parametrize("kind", ["quantized", "offloaded"])
def test_a_cache_that_keeps_its_keys_elsewhere_is_refused_before_the_first_token(kind):
    model, cache = pair("llama")[0], Cache([Rounded() if kind == "quantized" else DynamicLayer() for _ in range(2)])
    cache.offloading = kind == "offloaded"
    with pytest.raises(NotImplementedError, match=r"quantized or offloaded cache.*Leave out decode_budget"):
        model.generate(tokens(1, 8), max_new_tokens=2, **cache_argument(model, cache))
    assert cache.get_seq_length() == 0


def test_keys_that_are_not_the_caches_are_refused():
    model = pair("deepseek_v3")[0]
    attention = model.model.layers[0].self_attn
    cache = DynamicCache(config=model.config)
    model(tokens(1, 80), **cache_argument(model, cache))
    update = cache.update
    cache.update = lambda *args, **kwargs: [x.clone() for x in update(*args, **kwargs)]
    with pytest.raises(NotImplementedError, match=f"{type(attention).__name__} attends to other keys"):
        model(tokens(1, 1), **cache_argument(model, cache))
