"""A model in parts shares its prefixes through its own cache, and gets the stock gradient."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from cutting import AGAIN, PROMPT, SHARED, answers, hybrid, joined, step_of, warnings_of, watch_calls
from flops import Work
from micro_batches import accumulate, cached_rows, own_loss
from models import checkpointed, gradient_error, gradients, is_before, tokens
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import centrifuge
from centrifuge._training.cuts import costs
from centrifuge._training.layers import states
from centrifuge.cli._shared.machine import peak_memory

FAMILIES = "qwen3_5_text", "gemma4_text", "nemotron_h", "qwen4_text", "deepseek_v32"
# The stock gradient of a decay's parameters is a difference of large sums, and changes by 2e-4 with any rounding.
BOUND = 1e-3
needs_recent = pytest.mark.skipif(is_before("5.27"), reason="older caches fail their trial, and share nothing")


@pytest.fixture
def calls(monkeypatch):
    return watch_calls(monkeypatch)


@pytest.fixture
def cheap_calls(monkeypatch):
    monkeypatch.setattr(costs, "_CPU_CALL", 1)


def whole_error(model, stock):
    found, wanted = (torch.cat([x.flatten() for x in gradients(each).values()]) for each in (model, stock))
    return (found - wanted).norm() / wanted.norm()


@needs_recent
@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.rare(when=lambda kind: kind in ("qwen4_text", "nemotron_h"))
def test_eight_answers_with_checkpointing(kind, calls):
    stock, batches = checkpointed(hybrid(kind)), answers(8, 192, 224)
    model, work = centrifuge.patch(copy.deepcopy(stock)), []
    accumulate(model, centrifuge.whole_step(batches, model))  # which probes
    calls.clear()
    for each, turns in ((model, centrifuge.whole_step(batches, model)), (stock, batches)):
        each.zero_grad()
        with Work() as counter:
            accumulate(each, turns)
        work.append(counter.total)
    assert [width for _, width, _ in calls] == [192, *[32] * 7, 192, 32]
    assert whole_error(model, stock) < 1e-4
    assert gradient_error(model, stock) < BOUND
    assert work[0] < 0.35 * work[1]


@needs_recent
@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa"])
@pytest.mark.rare(when=lambda kind: kind == "glm_moe_dsa")
def test_an_index_that_leaves_keys_out(kind):
    """With fewer heads, many scores would tie at zero, and the stock model's choice would depend on the length."""
    assert step_of(checkpointed(hybrid(kind, index_topk=16, index_n_heads=32))) == SHARED


def _tree(draw, count):
    """Sequences that part from earlier ones at any place, or end there."""
    found = [tokens(1, draw.randint(90, 130), draw.randrange(1000))[0]]
    while len(found) < count:
        other = draw.choice(found)
        stem = other[: draw.choice([len(other), len(other) - 1, draw.randint(len(other) // 2, len(other))])]
        found.append(torch.cat((stem, tokens(1, draw.choice([0, 1, 2, 9, 30]), draw.randrange(1000))[0])))
    return [x for x in found if len(x) > 2]


def _padded(sequences, left, masks_labels):
    length = left + max(map(len, sequences))
    ids, mask = (
        torch.stack([F.pad(part(x), (left, length - left - len(x))) for x in sequences])
        for part in (torch.clone, torch.ones_like)
    )
    labels = ids.masked_fill(mask.cumsum(1) * mask < 2, -100) if masks_labels else ids
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.rare(when=lambda seed: seed > 3)
@pytest.mark.usefixtures("cheap_calls")
def test_any_tree_with_any_padding(seed, calls):
    draw = random.Random(seed)
    sequences, size, left = _tree(draw, 12), draw.randint(1, 4), 5 * (seed % 2) * (not is_before("5.27"))
    batches = [_padded(sequences[i : i + size], left, seed % 3) for i in range(0, len(sequences), size)]
    stock = hybrid(("lfm2", "gemma4_text", "nemotron_h")[seed % 3])
    rows = step_of(checkpointed(stock) if seed > 1 else stock, batches, bound=BOUND)
    assert sum(rows) > 0
    assert min(width for _, width, _ in calls) >= 2


def _behind_other_padding():
    batches = []
    for i, batch in enumerate(answers()):
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batches.append({name: F.pad(x, (3 * i, 0), value=-100 * (name == "labels")) for name, x in batch.items()})
    return batches


@needs_recent
@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text", "lfm2"])
def test_left_padding_parts_no_prompts(kind):
    assert step_of(checkpointed(hybrid(kind)), _behind_other_padding(), bound=BOUND) == SHARED


@needs_recent
def test_left_padding_that_a_convolution_reads_stays():
    """Its bias gives the padding values, even where that bias starts at zero."""
    stock = hybrid("qwen3_5_text")
    conv = stock.model.layers[0].linear_attn.conv1d
    conv.bias = torch.nn.Parameter(torch.zeros(len(conv.weight)))
    assert not any(step_of(stock, _behind_other_padding(), bound=BOUND))


def test_a_micro_batch_is_cut_where_that_pays(calls):
    stock, batch = hybrid(), joined([*answers(), *answers(seed=2)])
    model = centrifuge.patch(copy.deepcopy(stock))
    for each in (model, stock):
        own_loss(each, batch).backward()
    assert calls == [(2, PROMPT, False), (8, 20, False)]
    assert gradient_error(model, stock) < 1e-4
    assert centrifuge.last_step(model).rows["shared"] == 6 * PROMPT


def test_short_rows_keep_the_padding_that_they_skip(calls):
    stock, ids = hybrid(), [x["input_ids"][0] for x in answers(6, 33, 100)]
    batches = [_padded([x[: 36 + 32 * i] for i, x in enumerate(ids[half::2])], 0, True) for half in (0, 1)]
    model = centrifuge.patch(copy.deepcopy(stock))
    assert cached_rows(model, stock, batches) == [0, 0]
    assert not calls
    assert centrifuge.last_step(model).rows["padding"] == 96
    assert "too short to pay" in warnings_of(model)[-1]


def test_a_gpu_needs_more_rows_to_pay_for_a_call_the_smaller_its_layers_are(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("GPU", (), {"multi_processor_count": 132}))
    small, large, huge = (costs.call_cost(torch.device("cuda"), weights) for weights in (2e7, 2e8, 2e10))
    assert small == pytest.approx(10 * large)
    assert large > huge > costs.call_cost(torch.device("cpu"), 2e7)


def test_gradient_on_skipped_padding_raises():
    model, batch = (
        centrifuge.patch(hybrid()),
        _padded([x["input_ids"][0, : 140 - i] for i, x in enumerate(answers())], 0, True),
    )
    batch = joined([batch, batch])
    with pytest.raises(RuntimeError, match="tokens of padding"):
        model(**batch, use_cache=False).logits.sum().backward()


def _documents(batches):
    """As `DataCollatorWithFlattening` gives them."""
    lengths = [x["input_ids"].shape[1] for x in batches]
    bounds = torch.tensor([0, *lengths]).cumsum(0).int()
    batch = {name: torch.cat([x[name] for x in batches], 1) for name in batches[0]}
    batch |= {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }
    return batch | {"position_ids": torch.cat([*map(torch.arange, lengths)])[None]}


@needs_recent
@pytest.mark.parametrize("kind", ["gemma4_text", "deepseek_v32"])
def test_packed_documents(kind, calls):
    found = answers(6)
    found[1] = {name: x[:, :-7] for name, x in found[1].items()}
    assert step_of(hybrid(kind), [_documents(found[i : i + 2]) for i in (0, 2, 4)]) == [0, PROMPT, 0]
    assert calls[:2] == [(1, PROMPT, False), (2, 20, False)]


def test_packed_documents_that_see_each_other_are_not_cut():
    """Without its kernels, a recurrence runs on through a document's end."""
    found = answers(6)
    batches = [
        {name: x for name, x in _documents(found[i : i + 2]).items() if name[:3] not in ("cu_", "max")}
        for i in (0, 2, 4)
    ]
    with pytest.warns(UserWarning, match=f"{AGAIN}.* lets a packed document see the one before"):
        assert step_of(hybrid("qwen3_5_text"), batches, bound=BOUND) == [0, 0, 0]


@needs_recent
@pytest.mark.parametrize("alone", [False, True])
def test_a_balancing_loss(alone):
    stock = checkpointed(hybrid("qwen3_5_moe_text", router_aux_loss_coef=1.0))
    batches = [_padded([x["input_ids"][0], x["input_ids"][0, :-5]], 0, True) for x in answers()]

    def loss(model, batch):
        output = model(**batch, use_cache=False, output_router_logits=True)
        return output.aux_loss if alone and batch is batches[-1] else output.loss

    assert step_of(stock, batches, loss=loss, bound=BOUND) == SHARED


@pytest.mark.parametrize("way", ["reentrant", "around the layers", "inside the layers", "offloaded"])
def test_other_checkpoints(way):
    stock = hybrid("qwen3_5_text")
    if way == "reentrant":
        checkpointed(stock, reentrant=True)
    elif way != "offloaded":
        ending = "DecoderLayer" if way == "around the layers" else ("DeltaNet", "MLP", "Attention")
        apply_activation_checkpointing(stock, check_fn=lambda module: type(module).__name__.endswith(ending))

    def loss(model, batch):
        with torch.autograd.graph.save_on_cpu() if way == "offloaded" else torch.enable_grad():
            return own_loss(model, batch)

    assert step_of(stock, loss=loss, bound=BOUND) == SHARED


def test_without_its_copy_an_overwritten_state_would_be_silent(monkeypatch):
    """So the tests with checkpoints do check that copy."""
    stock = checkpointed(hybrid("qwen3_5_text"))
    model = centrifuge.patch(copy.deepcopy(stock))
    assert cached_rows(model, stock, answers(), bound=BOUND) == SHARED
    monkeypatch.setattr(
        states.Snapshot, "for_second_run", lambda self: (states.copied(self.cache, lambda _, x: x.clone()), [])
    )
    model.zero_grad()
    accumulate(model, centrifuge.whole_step(answers(), model))
    assert gradient_error(model, stock) > 0.01


@pytest.mark.parametrize("quantized", [False, True])
def test_lora(quantized):
    from qlora import adapted

    stock = hybrid("qwen3_5_text")
    assert step_of(checkpointed(adapted(centrifuge.quantize(stock) if quantized else stock)), bound=BOUND) == SHARED


def test_frozen_lower_layers_get_no_backward():
    stock, work = hybrid().requires_grad_(False), []
    stock.model.layers[-1].requires_grad_(True)
    model = centrifuge.patch(copy.deepcopy(stock))
    assert cached_rows(model, stock, answers()) == SHARED
    for batch in centrifuge.whole_step(answers(), model):
        with Work() as forward:
            loss = own_loss(model, batch)
        with Work() as backward:
            loss.backward()
        work.append(backward.total / forward.total)
    assert work[1] < 0.8


@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_is_the_same_both_times(checkpointing):
    """The gradient must be the derivative of the losses that were returned."""
    from qlora import adapted

    model = centrifuge.patch(adapted(hybrid().double(), lora_dropout=0.3).double())
    model = checkpointed(model) if checkpointing else model
    trained = [p for p in model.parameters() if p.requires_grad]

    def loss(model, batch):
        return F.cross_entropy(model(batch["input_ids"], use_cache=False).logits[0], batch["input_ids"][0])

    def total(shift):
        model.zero_grad()
        for p, step in zip(trained, steps, strict=True):
            p.data += shift * step
        torch.manual_seed(0)
        losses, turns = accumulate(model, centrifuge.whole_step(answers(), model), loss)
        assert [turn.rows["cached"] for turn in turns] == SHARED
        return sum(losses)

    steps = [torch.randn_like(p) for p in trained]
    total(0)
    slope = sum((p.grad * step).sum() for p, step in zip(trained, steps, strict=True))
    assert (total(1e-3) - total(-2e-3)) / 2e-3 == pytest.approx(slope.item(), rel=5e-3)


def test_autocast():
    stock = checkpointed(hybrid("qwen3_5_text"))
    model = centrifuge.patch(copy.deepcopy(stock))
    loss = torch.autocast("cpu", torch.bfloat16)(own_loss)
    accumulate(stock, answers(), loss)
    assert [x.rows["cached"] for x in accumulate(model, centrifuge.whole_step(answers(), model), loss)[1]] == SHARED
    assert whole_error(model, stock) < 0.03


def test_a_reference_pass(calls):
    stock = hybrid().eval()
    model = centrifuge.patch(copy.deepcopy(stock), compact=True)
    for batch in centrifuge.whole_step(answers(), model):
        with torch.inference_mode():
            torch.testing.assert_close(*(each(batch["input_ids"], use_cache=False).logits for each in (model, stock)))
    assert [width for _, width, _ in calls] == [PROMPT, 20, 20, 20, 20]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_peak_memory(checkpointing):
    """The weights are large here, so a second copy of their gradients would show."""
    stock, batches = hybrid("qwen3_5_text", intermediate_size=2048, num_hidden_layers=4), answers(4, 192, 224)
    stock = checkpointed(stock) if checkpointing else stock
    model, peaks = centrifuge.patch(copy.deepcopy(stock)), []
    cached_rows(model, stock, batches, bound=BOUND)
    for each, turns in ((model, centrifuge.whole_step(batches, model)), (stock, batches)):
        with peak_memory(torch.device("cpu")) as peak:
            accumulate(each, turns)
        peaks.append(peak.bytes)
    with torch.no_grad():
        output = stock.eval().model(batches[0]["input_ids"][:, :192], use_cache=True)
    held = [output[0], *states.tensors(output[1]).values()]
    assert peaks[0] <= peaks[1] + 2 * sum(x.nbytes for x in held)


def test_autograd_grad_of_one_micro_batch(calls):
    stock, batch = hybrid(), joined(answers(8))
    model = centrifuge.patch(copy.deepcopy(stock))
    found, wanted = (torch.autograd.grad(own_loss(each, batch), [*each.parameters()]) for each in (model, stock))
    assert len(calls) == 2
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-6)
    assert all(p.grad is None for p in model.parameters())


def test_a_hook_on_a_parameter_sees_its_whole_gradient(calls):
    stock, batch = hybrid(), joined(answers(8))
    model = centrifuge.patch(copy.deepcopy(stock))
    for each in (model, stock):
        for p in each.parameters():
            p.register_hook(lambda gradient: gradient / gradient.norm())
        own_loss(each, batch).backward()
    assert len(calls) == 2
    assert gradient_error(model, stock) < 1e-4


def test_two_backwards_of_one_loss():
    def loss(model, batch):
        (value := own_loss(model, batch)).backward(retain_graph=True)
        return value

    assert step_of(checkpointed(hybrid("qwen3_5_text")), loss=loss, bound=BOUND) == SHARED


@pytest.mark.usefixtures("cheap_calls")
@pytest.mark.parametrize("change", ["skipped", "other tokens", "other positions"])
def test_a_last_micro_batch_that_does_not_come_as_planned_is_made_up_for(change):
    stock, batches = hybrid(), answers(6)
    for batch in batches[3:]:
        batch["input_ids"][:, 60] = 5  # so a stem has two branches
    model = centrifuge.patch(copy.deepcopy(stock))
    changes = {
        "other tokens": {"input_ids": tokens(1, 140)},
        "other positions": {"position_ids": torch.arange(1, 141)[None]},
    }
    with pytest.warns(UserWarning, match=AGAIN):  # noqa: PT031
        for each, turns in ((stock, batches), (model, centrifuge.whole_step(batches, model))):
            for batch in turns:
                if batch is not batches[-1] or change != "skipped":
                    own_loss(each, batch | changes[change] if batch is batches[-1] else batch).backward()
    assert gradient_error(model, stock) < 1e-4


def test_the_guards_of_the_gradient_hold():
    model = centrifuge.patch(hybrid())
    turns = centrifuge.whole_step(answers(), model)
    loss = own_loss(model, next(turns))
    with pytest.raises(RuntimeError, match="plain backward"):
        torch.autograd.grad(loss, [*model.parameters()], retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="gradient is incomplete"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("hook", "a hook on a Embedding"),
        ("own checkpoint", "the layers' checkpoint function"),
        ("hidden states", "output_hidden_states"),
        ("long rope", "the rotary table depends"),
        ("another input", "weights does not have one number"),
    ],
)
def test_what_falls_back_to_the_micro_batch(case, reason):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 128}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    stock = hybrid(rope_parameters=rope) if case == "long rope" else hybrid()
    if case == "hook":
        stock.model.embed_tokens.register_forward_hook(lambda _, __, x: x / x.shape[1])
    if case == "own checkpoint":
        stock._set_gradient_checkpointing(True, lambda code, *args: code(*args))
    more = {"hidden states": {"output_hidden_states": True}, "another input": {"weights": torch.ones(3)}}.get(case, {})
    with pytest.warns(UserWarning, match=AGAIN + reason):
        assert not any(step_of(stock, loss=lambda model, batch: own_loss(model, batch | more)))


def test_a_drop_falls_back_to_the_micro_batch():
    model = centrifuge.patch(hybrid(), 0.5)
    alone = copy.deepcopy(model)
    with pytest.warns(UserWarning, match=f"{AGAIN}a filtered backward"):  # noqa: PT031
        for each, turns in ((model, functools.partial(centrifuge.whole_step, answers(), model)), (alone, answers)):
            torch.manual_seed(0)
            accumulate(each, turns())
    assert gradient_error(model, alone) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text"])
def test_on_a_gpu(kind, monkeypatch):
    monkeypatch.setattr(costs, "call_cost", lambda *_: 1)
    stock = checkpointed(hybrid(kind)).cuda()
    assert step_of(stock, [{name: x.cuda() for name, x in batch.items()} for batch in answers()], bound=2e-2) == SHARED
