"""vLLM's real engine, in this process, on a GPU or without one. Importing this skips a module if vLLM is absent.

Without a GPU, vLLM's CUDA wheel runs on its CPU platform, with its Triton kernels in the interpreter. The wheel's
compiled code cannot load there, so FlashAttention's two CUDA calls are replaced by plain PyTorch.
"""

import contextlib
import functools
import gc
import importlib.util
import os

import pytest
import torch
from models import build
from transformers import DynamicCache

from centrifuge._bof4 import on_cpu
from centrifuge._hf.cache import cache_argument

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)

ON_GPU = torch.cuda.is_available()
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_DISABLE_COMPILE_CACHE": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
if not ON_GPU:
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

import vllm  # noqa: E402
from vllm.distributed import cleanup_dist_env_and_memory  # noqa: E402
from vllm.platforms.cpu import CpuPlatform  # noqa: E402
from vllm.v1.attention.backends import flash_attn  # noqa: E402

NEW = 3
OPTIONS = {"budget": 16, "chunk": 16, "queries": 4, "dense_tail": 4}


def write_cache(key, value, k_cache, v_cache, slots, *_):
    used = slots >= 0
    blocks, places = slots[used] // k_cache.shape[1], slots[used] % k_cache.shape[1]
    k_cache[blocks, places], v_cache[blocks, places] = key[: len(slots)][used], value[: len(slots)][used]


def flash_attention(*, q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, softcap, window_size, **more):
    assert more["causal"] is True
    assert more["max_seqlen_q"] >= cu_seqlens_q.diff().max()
    assert more["max_seqlen_k"] >= seqused_k.max()
    for start, stop, length, blocks in zip(cu_seqlens_q, cu_seqlens_q[1:], seqused_k, block_table, strict=False):
        keys, values = (x[blocks].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // x.shape[2], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[start:stop], keys) * softmax_scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        ago = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
        hidden = (ago < 0) | (ago > (length if window_size[0] < 0 else window_size[0]))
        out[start:stop] = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values)


if not ON_GPU:
    CpuPlatform.get_attn_backend_cls = classmethod(lambda _, chosen, *args, **kwargs: chosen.get_path())
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    torch.ops._C.gelu_new = None  # looked up, but not called with custom ops off
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    flash_attn.get_flash_attn_version = lambda **_: 2
    flash_attn.reshape_and_cache_flash, flash_attn._FA4_DENSE_ATTENTION_KERNEL = write_cache, flash_attention


class Worker:
    """Named to vLLM, so that the process of each rank imports this module."""

    def count_grouped_products(self):
        self.calls, stock = [], on_cpu.grouped
        on_cpu.grouped = lambda *args: self.calls.append(None) or stock(*args)

    def grouped_products(self):
        return len(self.calls)

    def stored_rows(self):
        named = self.get_model().named_parameters()
        return sorted(p.shape[:2] for name, p in named if "0.mlp" in name and name.endswith("tensors.0"))


@contextlib.contextmanager
def engine(folder, backend="QUOKA", quoka=OPTIONS, **options):
    usual = {
        "skip_tokenizer_init": True,
        "dtype": "float32",
        "enforce_eager": True,
        "attention_backend": backend,
        "additional_config": {"quoka": quoka},
        "kv_cache_memory_bytes": 2**22,
        "gpu_memory_utilization": 0.1,
        "block_size": 16,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 512,
        "enable_prefix_caching": False,
    }
    if not ON_GPU:
        usual |= {"kernel_config": {"enable_jit_warmup": False}, "compilation_config": {"custom_ops": ["none"]}}
    llm = None
    try:
        yield (llm := vllm.LLM(str(folder), **usual | options))
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
        gc.collect()


def tiny(family="llama", **overrides):
    """With the smallest head that vLLM's kernels take. A sparse last layer would change nothing, so there are 3."""
    sizes = {"hidden_size": 128, "num_hidden_layers": 3} | (
        {} if family in ("gpt2", "gpt_neox", "falcon") else {"head_dim": 32}
    )
    sizes |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]} if "gemma" in family else {}
    model = build(family, attn_implementation="eager", **sizes | overrides).eval()
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.data.normal_(0, 0.1)
    return model


def generated(llm, prompts, **options):
    """For each prompt, the log-probability of each token that it chose."""
    greedy = vllm.SamplingParams(temperature=0, max_tokens=NEW, ignore_eos=True, logprobs=0, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": x.tolist()} for x in prompts], greedy, use_tqdm=False, **options)
    return [
        [(token, scores[token].logprob) for token, scores in zip(x.token_ids, x.logprobs, strict=True)]
        for x in (output.outputs[0] for output in outputs)
    ]


@torch.no_grad()
def expected(model, prompt, pieces=512, within=2e-4):
    """The same from transformers, which reads the prompt in `pieces`."""
    step, found = functools.partial(model, **cache_argument(model, DynamicCache(config=model.config))), []
    for piece in prompt[None].split(pieces, 1):
        logits = step(piece).logits
    for _ in range(NEW):
        score, token = logits[0, -1].log_softmax(0).max(0)
        found.append((int(token), pytest.approx(float(score), abs=within)))
        logits = step(token[None, None]).logits
    return found
