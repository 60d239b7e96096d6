"""Tiny models from configs, and the oracle: ordinary autograd with dropped keys and values detached."""

import contextlib
import copy
import functools
import inspect
import re
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from packaging.version import Version
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModelForCausalLM, LlamaModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._quoka.options import BLOCK
from centrifuge._training.layers.attention import Route
from centrifuge.nn import BOF4Linear
from centrifuge.ops import quoka_attention

VOCAB = 97
CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"  # as in 5.17
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GQA = {"intermediate_size": 96, "num_key_value_heads": 2}
MIXED = {"head_dim": 16, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": GQA,
    "mistral": {**GQA, "sliding_window": 9},
    "qwen2": {**GQA, "tie_word_embeddings": True},
    "qwen3": {**GQA, "head_dim": 32},
    "gemma2": {**GQA, **MIXED, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {**GQA, **MIXED},
    "phi3": {**GQA, "resid_pdrop": 0.1},
    "olmo2": GQA,
    "gpt2": {"attn_pdrop": 0.0},
    "gpt_neox": {"intermediate_size": 96, "hidden_dropout": 0.1},
    "mixtral": {**GQA, **EXPERTS, "router_jitter_noise": 0.05},
    "granite": {**GQA, "logits_scaling": 4.0, "attention_multiplier": 0.3},
    "gpt_oss": {**GQA, **MIXED, **EXPERTS},
    "qwen2_moe": {
        **GQA, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 48,
    },
    "deepseek_v3": {
        "intermediate_size": 96, "num_key_value_heads": 4, "moe_intermediate_size": 32, "n_routed_experts": 4,
        "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "kv_lora_rank": 16,
        "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16,
    },
}  # fmt: skip
USUAL = "llama", "gemma2", "gpt2", "mixtral"  # `make test` sweeps all families once for each method, and else these


def is_before(version):
    return Version(transformers.__version__) < Version(version)


def build(family="llama", **overrides):
    torch.manual_seed(0)
    loading = {key: overrides.pop(key) for key in list(overrides) if key.endswith("_implementation")}
    config = AutoConfig.for_model(family, **{**SHAPE, **FAMILIES.get(family, {}), **overrides})
    return AutoModelForCausalLM.from_config(config, **loading).train()


def skip_unless_causal(stock):
    """In transformers 5.10, the tokens of a few stock models see later ones. Filtering must refuse such a model."""
    ids = tokens(1, 48)
    rows = stock.get_input_embeddings()(ids).detach().requires_grad_()
    (gradient,) = torch.autograd.grad(stock(inputs_embeds=rows, use_cache=False).logits[:, :24].square().sum(), rows)
    if gradient[:, 24:].any():
        with warnings.catch_warnings(action="ignore"), pytest.raises(NotImplementedError, match="see later ones"):
            centrifuge.patch(copy.deepcopy(stock), 0.5)(input_ids=ids, labels=ids)
        pytest.skip("the stock model is not causal")


def facts_of(model):
    """What the probe found for the model's latest pass."""
    return patch_of(model, TRAINING).runner.prober.latest


def uses_our_attention(model):
    return facts_of(model).route is not Route.NONE


def replaying_all():
    """A `drop` that goes through the replay, and gives the stock gradient."""
    return centrifuge.DropSchedule(0, 0, steps=1)


def pair(family="llama", patch=None, **overrides):
    """A patched model, by default with half of its rows dropped, and an untouched twin."""
    stock = build(family, **overrides)
    return centrifuge.patch(copy.deepcopy(stock), **{"drop": 0.5} | (patch or {})), stock


def checkpointed(model, reentrant=False, **options):
    """transformers 5.17 has only the older name."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant, **options})
    return model


def tokens(batch=3, seq=24, seed=1):
    return torch.randint(3, VOCAB, (batch, seq), generator=torch.Generator().manual_seed(seed))


def grouped():
    """Four rows with a prompt of 34 tokens, of which the last two share 4 more. Two end in padding."""
    ids, real = tokens(4, 48), torch.tensor([[48], [44], [48], [41]]) > torch.arange(48)
    ids[:, :34], ids[3, :38] = ids[0, :34].clone(), torch.cat((ids[0, :34], ids[2, 34:38]))
    ids[:, 34], ids[2:, 38] = torch.tensor([3, 4, 5, 5]), torch.tensor([3, 4])
    return {"input_ids": ids, "attention_mask": real, "labels": ids.masked_fill(~real, -100)}


def words(ids):
    """As the tokenizer of the fixture `saved_llama` writes them."""
    return " ".join(f"w{i}" for i in torch.as_tensor(ids).tolist())


def token_losses(logits, labels):
    targets = F.pad(labels[:, 1:], (0, 1), value=-100).to(logits.device)
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none").view_as(labels)


def eager(module, *args, **options):
    """The model's own eager attention, so the oracles share no code with the product."""
    home = sys.modules[type(module).__module__]
    return getattr(home, "eager_attention_forward", sdpa_attention_forward)(module, *args, **options)


@contextlib.contextmanager
def attending(model, attention):
    AttentionInterface.register("oracle", attention)
    AttentionMaskInterface.register("oracle", eager_mask)
    config = model.config.get_text_config(decoder=True) if model.config.sub_configs else model.config
    before = config._attn_implementation
    if model.get_decoder()._can_set_attn_implementation() if hasattr(model.get_decoder(), "post_init") else True:
        config._attn_implementation_internal = "oracle"
    try:
        yield
    finally:
        config._attn_implementation_internal = before


class NoiseOfPackedRows(torch.overrides.TorchFunctionMode):
    """From the first layer on, the stock model draws as the patched one did: for the packed rows alone."""

    def __init__(self, model, stock):
        super().__init__()
        self.packing, self.has_begun = centrifuge.last_step(model)._step.layout.packing, False
        first = next(m for m in stock.modules() if isinstance(m, GradientCheckpointingLayer))
        self.hook = first.register_forward_pre_hook(lambda *_: setattr(self, "has_begun", True))

    def __exit__(self, *error):
        self.hook.remove()
        return super().__exit__(*error)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if (
            self.has_begun
            and self.packing.saves
            and func in (F.dropout, torch.Tensor.uniform_)
            and args[0].shape[:-1] == self.packing.shape
        ):
            ones = args[0].new_ones(1, self.packing.count, args[0].shape[2])
            noise = self.packing.expand(func(ones, *args[1:], **(kwargs or {})))
            return args[0] * noise if func is F.dropout else args[0].copy_(noise)
        return func(*args, **(kwargs or {}))


def oracle_forward(model, keep, **inputs):
    def attention(module, q, k, v, attention_mask, **options):
        mask = attention_mask
        k, v = (torch.where(keep.to(x.device)[:, None, :, None], x, x.detach()) for x in (k, v))
        out, _ = eager(module, q, k, v, mask, **options)
        if mask is not None:  # as in SDPA, a row that sees no key gives zeros
            out = out * (mask == 0).any(-1).transpose(1, 2)[..., None]
        return out, None

    with attending(model, attention):
        return model(**inputs, use_cache=False)


@contextlib.contextmanager
def detaching(model, keep):
    """The oracle's part for layers that mix tokens otherwise: their input, and the output of each module by token."""

    def cut(x):
        axes = (0, 1) if x.dim() and len(x) > 1 else (0,)  # several streams may come first, but not one head
        axis = next((i for i in axes if x.shape[i : i + 2] == keep.shape and x.dim() > i + 2), None)
        return x if axis is None else torch.where(keep.view(*keep.shape, *[1] * (x.dim() - axis - 2)), x, x.detach())

    def cut_if_by_token(module, args, kwargs, y):
        x, some = (*args, *kwargs.values())[0], keep & (torch.arange(keep.shape[1], device=keep.device) % 2 == 0)
        if not torch.is_tensor(y) or isinstance(module, torch.nn.Linear | Conv1D | BOF4Linear):
            return cut(y) if torch.is_tensor(y) else y
        if torch.is_tensor(x) and x.requires_grad and y.requires_grad and x.shape[:2] == y.shape[:2] == keep.shape:
            (reach,) = torch.autograd.grad(y[some].square().sum(), x, retain_graph=True)
            return y if reach[~some].any() else cut(y)
        return y

    with contextlib.ExitStack() as hooks:
        decoder = model.get_decoder()
        for layer in (decoder if len(list(decoder.children())) else model).modules():
            if isinstance(layer, GradientCheckpointingLayer):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: (cut(args[0]), *args[1:])))
                for module in list(layer.modules())[1:]:
                    if any(p.dim() > 1 for p in module.parameters()):
                        hooks.enter_context(module.register_forward_hook(cut_if_by_token, with_kwargs=True))
        yield


def mixer_oracle(model, stock, labels, **inputs):
    """As `step_error`, for any model."""
    model.zero_grad()
    stock.zero_grad()
    torch.manual_seed(5)
    model(**inputs, labels=labels).loss.backward()
    step = centrifuge.last_step(model)
    torch.manual_seed(5)
    with detaching(stock, step.keep):
        is_ours = uses_our_attention(model)
        logits = (oracle_forward(stock, step.keep, **inputs) if is_ours else stock(**inputs, use_cache=False)).logits
    (token_losses(logits, labels) * step.weight).sum().backward()
    return gradient_error(model, stock)


def as_mask(sparse, q, k, scale):
    """The additive mask that makes dense attention `sparse(q, k, v)`: the log of each key's weight.

    With one-hot values, the output is the attention weights. A block's mean has no key of its own, so this is for
    sequences without one.
    """
    assert k.shape[2] <= BLOCK
    q, k = q.double(), k.double()
    weights = sparse(q, k, torch.eye(k.shape[2], dtype=k.dtype).expand(*k.shape[:2], -1, -1))
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * (scale or q.shape[3] ** -0.5)
    mask = weights.log() - scores
    unweighted = mask.masked_fill(weights == 0, torch.inf).amin(-1, keepdim=True)
    return (mask - unweighted).clamp(min=-1e30).float()


def sparse_oracle(stock, ids, **options):
    """The logits with attention masked to the keys that QuoKA's reference keeps, by default under "pooled"."""
    options = {"rule": "pooled"} | options

    def attention(module, q, k, v, attention_mask, **rest):
        if attention_mask[0, 0, -1, 0] == 0 and q.shape[2] == k.shape[2]:  # not a sliding window
            sparse = functools.partial(quoka_attention, **options, scale=rest.get("scaling"), backend="reference")
            attention_mask = as_mask(sparse, q, k, rest.get("scaling"))
        return eager(module, q, k, v, attention_mask, **rest)

    with attending(stock, attention):
        return stock(ids, use_cache=False).logits


def without_noise(model):
    """Packed rows draw other numbers than the batch's, so only a model with none can match the stock one."""
    for owner in (each for module in model.modules() for each in (module, getattr(module, "config", module))):
        for name, value in vars(owner).items():
            if type(value) is float and (name == "p" or re.search("drop|jitter", name)):
                vars(owner)[name] = 0.0
    return model


def gradients(model):
    named = ((name.replace("_checkpoint_wrapped_module.", ""), p) for name, p in model.named_parameters())
    return {name: p.grad for name, p in named if p.grad is not None}


def gradient_error(model, oracle):
    """The worst relative error of any parameter. One whose true gradient is near 0 is judged against the largest.

    Where a query sees one key, eager attention gives exact zeros. A fused kernel subtracts two sums that are
    rounded apart, and leaves about 1e-7 of the largest gradient; a bound of 1e-4 here allows ten times that.
    """
    got, want = gradients(model), gradients(oracle)
    assert got.keys() == want.keys()
    largest = max(g.double().norm().item() for g in want.values())
    assert largest > 0
    scales = {name: max(g.double().norm().item(), largest * (1e-3 if g.any() else 1e-2)) for name, g in want.items()}
    errors = [(got[name].double() - g.double()).norm().item() / scales[name] for name, g in want.items()]
    return torch.tensor(errors).max().item()


def step_error(model, stock, labels, **inputs):
    """Trains `model` for a step with labels, and `stock` as the oracle for the rows that it kept."""
    model.zero_grad()
    stock.zero_grad()
    torch.manual_seed(5)
    out = model(**inputs, labels=labels)
    out.loss.backward()
    step = centrifuge.last_step(model)
    torch.manual_seed(5)
    inputs = {name: x for name, x in inputs.items() if name not in ("keep", "reference_loss")}
    with NoiseOfPackedRows(model, stock):
        logits = oracle_forward(stock, step.keep, **inputs).logits
    (token_losses(logits, labels) * step.weight).sum().backward()
    return gradient_error(model, stock)
