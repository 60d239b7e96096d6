"""The patched gradient equals the oracle's, for each family, mask and precision."""

import copy

import pytest
import torch
import torch.nn.functional as F
from backends import ALL, device_of
from models import (
    FAMILIES,
    USUAL,
    build,
    checkpointed,
    gradient_error,
    is_before,
    oracle_forward,
    pair,
    step_error,
    token_losses,
    tokens,
)

import centrifuge


def batch(kind):
    ids = tokens()
    position = torch.arange(24).expand(3, -1)
    if kind == "plain":
        return {"input_ids": ids, "labels": ids}
    if kind == "packed":
        lengths = [[24], [5, 1, 18], [11, 13]]
        positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    real = torch.stack((position[0] >= 6, position[1] < 15, position[2] % 7 != 3))  # left, right, holes
    labels = ids if kind == "labelled padding" else ids.masked_fill(~real | (position < 9), -100)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": labels}


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family):
    model, stock = pair(family)
    for kind in ("plain", "padded", "labelled padding", "packed"):
        if (family, kind) == ("gpt_oss", "packed") and is_before("5.18"):
            continue  # the oracle's mask does not get the positions
        assert step_error(model, stock, **batch(kind)) < 1e-4, kind
        assert 20 < centrifuge.last_step(model).keep.sum() < 40


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.rare(when=lambda family: family not in USUAL)
def test_drop_zero_is_the_stock_step(family):
    model, stock = pair(family, {"drop": 0}, attn_implementation="eager")
    losses = []
    for each in (model, stock):
        torch.manual_seed(3)
        losses.append(each(tokens(), labels=tokens()).loss)
        losses[-1].backward()
    torch.testing.assert_close(*losses)
    assert gradient_error(model, stock) < 1e-4


@pytest.mark.parametrize("backend", ALL)
def test_back_ends(backend):
    model, stock = (each.to(device_of(backend)) for each in pair("gemma2", {"backend": backend}))
    assert step_error(model, stock, **{name: x.to(model.device) for name, x in batch("padded").items()}) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mixtral", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.rare(when=lambda family, reentrant: reentrant and family != "llama")
def test_gradient_checkpointing(family, reentrant):
    model, stock = pair(family)
    checkpointed(model, reentrant)
    assert step_error(model, stock, **batch("padded")) < 1e-4
    assert model.get_decoder().gradient_checkpointing


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 6e-2), (torch.float16, 8e-3)])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.rare(when=lambda family: family != "llama")
def test_low_precision(family, dtype, tolerance, autocast):
    model, stock = pair(family)
    ids = tokens()
    with torch.autocast("cpu", dtype, enabled=autocast):
        torch.manual_seed(5)
        out = (model if autocast else model.to(dtype))(ids, labels=ids)
    out.loss.backward()
    step = centrifuge.last_step(model)
    torch.manual_seed(5)
    (token_losses(oracle_forward(stock, step.keep, input_ids=ids).logits, ids) * step.weight).sum().backward()
    assert out.logits.dtype == dtype
    assert gradient_error(model, stock) < tolerance


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("chosen", [2, 4], ids=["some experts", "every expert gets every token"])
def test_expert_implementations(experts, chosen):
    model, stock = pair("mixtral", experts_implementation=experts, num_experts_per_tok=chosen)
    assert step_error(model, stock, **batch("plain")) < 1e-4
    centrifuge.patch(model, drop=0.97)  # some experts get no kept row
    assert step_error(model, stock, **batch("plain")) < 1e-4


def test_router_loss_weighs_kept_rows_by_their_odds():
    model, stock = pair(
        "mixtral", {"select": "random", "drop": 0.75}, router_jitter_noise=0.0, router_aux_loss_coef=9.0
    )
    ids = tokens()
    out = model(ids, labels=ids, output_router_logits=True)
    out.loss.backward()
    step = centrifuge.last_step(model)
    want = oracle_forward(stock, step.keep, input_ids=ids, labels=ids, output_router_logits=True)
    torch.testing.assert_close(out.loss, want.loss)
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    routers = tuple(x.detach() + 4 * step.keep.view(-1, 1) * (x - x.detach()) for x in want.router_logits)
    ((token_losses(want.logits, ids) * step.weight).sum() + 9 * load_balancing_loss_func(routers, 4, 2)).backward()
    assert gradient_error(model, stock) < 1e-4


@pytest.mark.parametrize("form", ["position_ids", "cu_seq_lens", "boolean mask", "additive mask"])
def test_packed_documents_train_as_separate_sequences(form):
    model, stock = pair(patch={"drop": 0})
    ids, position = tokens(2, 12), torch.arange(24)
    visible = ((position[:, None] >= position) & (position[:, None] // 12 == position // 12))[None, None]
    edges = torch.tensor([0, 12, 24], dtype=torch.int32)
    packing = {
        "position_ids": {"position_ids": position[None] % 12},
        "cu_seq_lens": {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges},
        "boolean mask": {"attention_mask": visible},
        "additive mask": {"attention_mask": torch.where(visible, 0, -torch.inf)},
    }[form]
    model(ids.view(1, 24), labels=ids.view(1, 24).masked_fill(position == 12, -100), **packing).loss.backward()
    stock(ids, labels=ids).loss.backward()
    assert gradient_error(model, stock) < 1e-4


def test_masks_are_read_in_bands(monkeypatch):
    monkeypatch.setattr("centrifuge._training.packing.masks.ENTRIES_AT_ONCE", 3 * 24 * 5)
    assert step_error(*pair("gemma2"), **batch("packed")) < 1e-4


@pytest.mark.parametrize(("batch_size", "seq"), [(1, 3), (2, 3), (4, 4), (1, 64), (16, 4)])
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "mixtral"])
def test_sizes_that_equal_other_dimensions(family, batch_size, seq):
    model, stock = pair(family, {"select": lambda loss: loss})
    ids = 3 + torch.randperm(batch_size * seq).view(batch_size, seq)
    assert step_error(model, stock, ids, input_ids=ids) < 1e-4


def test_gradient_of_input_embeddings():
    model, stock = (each.requires_grad_(False) for each in pair())
    ours, theirs = (torch.randn(3, 24, 64, generator=torch.manual_seed(1)).requires_grad_() for _ in range(2))
    model(inputs_embeds=ours, labels=tokens()).loss.backward()
    step = centrifuge.last_step(model)
    (
        token_losses(oracle_forward(stock, step.keep, inputs_embeds=theirs).logits, tokens()) * step.weight
    ).sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad)
    assert not ours.grad[~step.keep].any()


@pytest.mark.parametrize("trained", ["lm_head", "layers.1", "layers.0.mlp"])
def test_frozen_parts(trained):
    model, stock = pair("mistral")
    for each in (model, stock):
        for name, p in each.named_parameters():
            p.requires_grad_(trained in name)
    assert step_error(model, stock, **batch("padded")) < 1e-4
    assert centrifuge.last_step(model).keep.sum() < 40


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_with_dropout_and_on_the_head(patch_first):
    from peft import LoraConfig, get_peft_model

    def adapt(model):
        torch.manual_seed(2)
        targets = ["q_proj", "v_proj", "down_proj", "lm_head"]
        return get_peft_model(model, LoraConfig(r=4, lora_dropout=0.2, target_modules=targets, init_lora_weights=False))

    model = adapt(centrifuge.patch(build(), 0.5)) if patch_first else centrifuge.patch(adapt(build()), 0.5)
    assert step_error(model, adapt(build()), **batch("padded")) < 1e-4
    assert centrifuge.last_step(model).keep.sum() < 40


def test_outputs_that_the_layer_overwrites():
    stock = build()
    for layer in stock.model.layers:
        layer.mlp.act_fn = torch.nn.SiLU(inplace=True)
    model = centrifuge.patch(copy.deepcopy(stock), 0.5)
    for _ in range(2):  # computed again at first, then copied
        assert step_error(model, stock, **batch("plain")) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("whole", [True, False], ids=["model", "norms"])
@pytest.mark.rare(when=lambda family: family != "llama")
def test_compiled_model(family, whole):
    torch.compiler.reset()
    model, stock = pair(family, {"fused_head": True})
    for module in () if whole else (m for name, m in model.named_modules() if name.endswith("norm")):
        module.compile(backend="aot_eager")
    compiled, ids = torch.compile(model, backend="aot_eager") if whole else model, tokens()
    for _ in range(2):
        model.zero_grad()
        compiled(ids, labels=ids).loss.backward()
    assert centrifuge.last_step(compiled).keep.sum() < 40
    step = centrifuge.last_step(compiled)
    logits = oracle_forward(stock, step.keep, input_ids=ids).logits
    (F.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none") * step.weight[:, :-1]).sum().backward()
    assert gradient_error(model, stock) < 1e-4


@pytest.mark.parametrize("drop", [0, 0.5])
@pytest.mark.filterwarnings("ignore:Centrifuge skips tokens in the linear")
def test_an_attention_of_the_models_own_always_finds_its_name_in_the_config(drop, monkeypatch):
    """Some choose between their eager and their SDPA code by it, in a checkpoint's second run too."""
    model, names = checkpointed(build("gpt_neo", attention_types=[[["global"], 2]])), []
    kind = type(model.transformer.h[0].attn.attention)

    def forward(self, *args, stock=kind.forward, **kwargs):
        names.append(model.config._attn_implementation)
        return stock(self, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", forward)
    loss = centrifuge.patch(model, drop)(**batch("padded"), use_cache=False).loss
    in_forward = len(names)
    loss.backward()
    assert len(names) > in_forward
    assert set(names) == {model.config._attn_implementation}
