"""Prefixes shared across the micro-batches of a loop of one's own."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from micro_batches import accumulate, cached_rows, completions, own_loss
from models import (
    FAMILIES,
    build,
    checkpointed,
    gradient_error,
    grouped,
    is_before,
    oracle_forward,
    pair,
    replaying_all,
    token_losses,
    tokens,
    without_noise,
)
from tiny import tiny
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import centrifuge
from centrifuge._training.prefixes import tokens as reading
from centrifuge._training.prefixes.plan import Plan
from centrifuge.cli._shared.machine import peak_memory

EXACT, SHARED = {"drop": 0}, [0, 40, 40, 0]
EAGER = {"attn_implementation": "eager"}  # older releases of transformers leave the soft cap out of SDPA
AGAIN = "computes a shared prefix again in each micro-batch. The result is right, but takes longer. The cause: "


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    assert (
        cached_rows(*map(without_noise, pair(family, EXACT, **EAGER if family == "gemma2" else {})), completions())
        == SHARED
    )


def random_documents(draw):
    """Each new one leaves an earlier one anywhere, or ends inside it."""
    documents = [[draw.randrange(3, 97) for _ in range(draw.randint(36, 60))]]
    for _ in range(draw.randint(3, 9)):
        parent = draw.choice(documents)
        kept = parent[: draw.choice([0, len(parent), *range(30, len(parent) + 1)])]
        documents.append(kept + [draw.randrange(3, 97) for _ in range(draw.choice([0, 1, 5, 20]) if kept else 35)])
    draw.shuffle(documents)
    return list(map(torch.tensor, documents))


def collated(documents, layout, draw):
    labels = [x.masked_fill(torch.arange(len(x)) < draw.choice([1, len(x) // 2, len(x) - 1]), -100) for x in documents]
    columns = {"input_ids": documents, "labels": labels, "position_ids": [torch.arange(len(x)) for x in documents]}
    if layout == "packed":
        return {name: torch.cat(x)[None] for name, x in columns.items()}
    columns["attention_mask"] = list(map(torch.ones_like, documents))
    return {name: pad_sequence(x, True, -100 * (name == "labels"), layout) for name, x in columns.items()}


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.rare(when=lambda seed: seed >= 18)
def test_any_tree_in_any_order(seed):
    draw = random.Random(seed)
    documents, batches, layout = random_documents(draw), [], ("right", "left", "packed")[seed % 3]
    while documents:
        size = draw.choice([1, 1, 2, 3])
        batches, documents = [*batches, collated(documents[:size], layout, draw)], documents[size:]
    drop = replaying_all() if seed % 4 == 3 else 0
    model, stock = pair(draw.choice(["llama", "mistral", "gemma3_text"]), {"drop": drop})
    model = checkpointed(model, seed % 10 == 1) if seed % 5 < 2 else model
    wanted, _ = accumulate(stock, batches)
    order = centrifuge.whole_step(batches, model, reorder=bool(seed % 2))
    found, steps = accumulate(model, order)
    assert sorted(found) == pytest.approx(sorted(wanted), rel=1e-4)
    assert gradient_error(model, stock) < 1e-4
    assert sum(sum(step.rows.values()) for step in steps) == sum(batch["input_ids"].numel() for batch in batches)
    plan = Plan([reading.read(batch)[""] for batch in batches])
    if not seed % 2:
        assert [step._step.layout.cached is not None for step in steps] == [bool(plan.pays and x) for x in plan.nodes]


def gemm_work(model, batches):
    with FlopCounterMode(display=False) as counter:
        accumulate(model, batches)
    layers = (counts for name, counts in counter.get_flop_counts().items() if name == "Global")
    return sum(n for counts in layers for op, n in counts.items() if "mm" in str(op))


def test_a_prefix_costs_one_backward_and_two_forwards():
    model, stock = pair("llama", EXACT)
    batches = completions(8, 96, 112)
    cached_rows(model, stock, batches)
    ours, theirs = gemm_work(model, centrifuge.whole_step(batches, model)), gemm_work(stock, batches)
    assert 0.25 < ours / theirs < 0.3


def test_scattered_groups_hold_one_path_unless_they_are_reordered():
    batches = [x for both in zip(completions(3), completions(3, seed=2), strict=True) for x in both]
    model, stock = pair("llama", EXACT)
    assert sum(cached_rows(model, stock, batches)) == 40
    assert Plan([reading.read(batch)[""] for batch in batches]).capacity == 41
    _, steps = accumulate(model, centrifuge.whole_step(batches, model, reorder=True))
    assert [step.rows["cached"] for step in steps] == [0, 40, 0, 0, 40, 0]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_peak_memory(checkpointing):
    model, stock = (checkpointed(x) if checkpointing else x for x in pair("llama", EXACT, num_hidden_layers=12))
    batches, peaks = completions(4, 216, 252), []
    for _ in range(3):  # past the probes
        cached_rows(model, stock, batches)
    for each, given in ((stock, batches), (model, centrifuge.whole_step(batches, model))):
        with peak_memory(torch.device("cpu")) as peak:
            accumulate(each, given)
        peaks.append(peak.bytes)
    assert peaks[1] <= peaks[0] + 252 * 12 * (2 * 32) * 4 * 2


@pytest.mark.parametrize("case", ["plain", "checkpointing", "replay", "not in the last"])
def test_a_balancing_loss(case):
    def loss(model, batch):
        out = model(**batch, use_cache=False, output_router_logits=True)
        is_left_out = case == "not in the last" and batch["input_ids"][0, 40] == 6
        return out.logits.square().mean() if is_left_out else out.loss + out.aux_loss

    model, stock = pair("mixtral", {"drop": replaying_all() if case == "replay" else 0}, router_jitter_noise=0.0)
    assert cached_rows(checkpointed(model) if case == "checkpointing" else model, stock, completions(), loss) == SHARED
    with pytest.raises(RuntimeError, match="add a balancing loss to the main one"):  # noqa: PT012
        for batch in centrifuge.whole_step(completions(), model):
            model(**batch, use_cache=False, output_router_logits=True).aux_loss.backward()


def saving_gemms():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@pytest.mark.parametrize("options", [{}, {"reentrant": True}, {"context_fn": saving_gemms}])
def test_checkpointing(options):
    model, stock = (checkpointed(x, **options) for x in pair("gemma2", EXACT, **EAGER))
    assert cached_rows(model, stock, completions()) == SHARED


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_selective_checkpoint_sees_no_probe(kind):
    stock = without_noise(tiny(kind))
    model = centrifuge.patch(copy.deepcopy(stock))
    for i, layer in enumerate(model.model.layers):
        model.model.layers[i] = checkpoint_wrapper(layer, context_fn=saving_gemms)
    for each in (model, stock):
        own_loss(each, grouped()).backward()
    assert centrifuge.last_step(model).rows["shared"] > 100
    assert gradient_error(model, stock) < 1e-4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_offloaded_activations(checkpointing):
    if checkpointing and is_before("5.27"):
        pytest.skip("the checkpoint copies a layer's input before the layer's call, which ends the sharing")

    def loss(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.to("cpu", copy=True), lambda x: x):
            return own_loss(model, batch)

    model, stock = (checkpointed(x) if checkpointing else x for x in pair("llama", EXACT))
    assert cached_rows(model, stock, completions(), loss) == SHARED


def test_autocast_and_loss_scaling():
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return 1024 * own_loss(model, batch)

    assert cached_rows(*pair("llama", EXACT), completions(), loss, bound=4e-2) == SHARED


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(3)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("case", ["lora", "qlora", "last layer", "filtered"])
def test_adapters(case):
    base = centrifuge.quantize(build()) if case == "qlora" else build()
    stock = adapted(base)
    for name, p in stock.named_parameters():
        p.requires_grad &= case != "last layer" or "layers.1" in name
    model = centrifuge.patch(copy.deepcopy(stock), replaying_all() if case == "filtered" else 0)
    assert cached_rows(model, stock, completions()) == SHARED


def test_a_reference_pass_with_the_adapter_off_has_a_cache_of_its_own(spy):
    def loss(model, batch):
        with torch.no_grad(), model.disable_adapter():
            reference = model(batch["input_ids"], use_cache=False).logits
        return (model(batch["input_ids"], use_cache=False).logits - reference).square().mean()

    stock = adapted(build())
    model, calls = centrifuge.patch(copy.deepcopy(stock), compact=True), []
    cached_rows(model, stock, completions(), loss)
    down = model.get_base_model().model.layers[1].mlp.down_proj.base_layer
    down.forward = lambda x: calls.append(x.shape[1]) or F.linear(x, down.weight)
    cached_rows(model, stock, completions(), loss)
    calls.clear()
    assert cached_rows(model, stock, completions(), loss) == SHARED
    assert calls == [40, 8, 40, 8, 8, 8, 8, 8, 8, 48]


def test_an_adapter_that_is_switched_between_micro_batches():
    def loss(model, batch):
        model.set_adapter(("default", "other")[int(batch["input_ids"][0, 40]) > 4])
        return own_loss(model, batch)

    stock = adapted(build())
    stock.add_adapter("other", stock.peft_config["default"])
    with pytest.warns(UserWarning, match=f"{AGAIN}.*active_adapter changes"):
        assert cached_rows(centrifuge.patch(copy.deepcopy(stock)), stock, completions(), loss) == [0, 40, 0, 0]


def test_two_passes_and_two_backwards_in_a_micro_batch():
    def loss(model, batch):
        first, second = own_loss(model, batch), own_loss(model, batch)
        first.square().backward(retain_graph=True)
        return first * second

    assert cached_rows(*pair("llama", EXACT), completions(), loss) == SHARED


@pytest.mark.parametrize("drop", [0, "replay"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_is_the_same_both_times(drop, checkpointing):
    """Then the gradient is that of the losses, which finite differences show."""
    model = adapted(build(), lora_dropout=0.3).double()
    model = centrifuge.patch(
        checkpointed(model) if checkpointing else model, drop and replaying_all(), backend="reference"
    )

    def loss(model, batch):
        logits = model(batch["input_ids"], use_cache=False).logits
        return F.cross_entropy(logits[0, :-1], batch["input_ids"][0, 1:])

    def total():
        torch.manual_seed(1)
        losses, steps = accumulate(model, centrifuge.whole_step(completions(), model), loss)
        assert [step.rows["cached"] for step in steps] == SHARED
        return sum(losses)

    before, trained = total(), [p for p in model.parameters() if p.requires_grad]
    gradients, norm = [p.grad.clone() for p in trained], sum(p.grad.square().sum() for p in trained).item()
    sides = []
    for size in (1e-4, -2e-4):
        for p, gradient in zip(trained, gradients, strict=True):
            p.data += size * gradient
        sides.append(total())
    assert (sides[0] - sides[1]) / 2e-4 == pytest.approx(norm, rel=2e-3)
    assert before != pytest.approx(sum(accumulate(model.eval().requires_grad_(), completions(), loss)[0]), rel=1e-4)


def filtered_error(model, stock, batches, loss=own_loss):
    """Against the oracle, for which the prompt's rows are those that the last micro-batch kept."""
    _, steps = accumulate(model, centrifuge.whole_step(batches, model), loss)
    for batch, step in zip(batches, steps, strict=True):
        keep = torch.cat((steps[-1].keep[:, :40], step.keep[:, 40:]), 1)
        losses = token_losses(oracle_forward(stock, keep, input_ids=batch["input_ids"]).logits, batch["labels"])
        (losses * (batch.get("advantage", 1) if step.weight is None else step.weight)).sum().backward()
    assert [step.rows["cached"] for step in steps] == SHARED
    assert steps[-1].rows["dropped"] > 3
    return gradient_error(model, stock)


@pytest.mark.parametrize("select", ["sample", "random", "loss"])
@pytest.mark.parametrize("labelled_prompt", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.rare(when=lambda select, checkpointing: checkpointing and select != "sample")
def test_filtering(select, labelled_prompt, checkpointing):
    model, stock = pair("gemma2", {"select": select})
    batches = completions(length=72)
    for batch in batches if labelled_prompt else ():
        batch["labels"][:, 25:] = batch["input_ids"][:, 25:]
    assert filtered_error(checkpointed(model) if checkpointing else model, stock, batches) < 1e-4


def test_filtering_pays_though_the_last_micro_batch_has_no_advantage():
    def loss(model, batch):
        return batch["advantage"] * token_losses(model(batch["input_ids"]).logits, batch["labels"]).sum()

    batches = [batch | {"advantage": x} for batch, x in zip(completions(), (1, -1, 0.5, 0), strict=True)]
    assert filtered_error(*pair("llama"), batches, loss) < 1e-4


def test_a_row_that_backward_filter_names_in_any_micro_batch_is_kept():
    model, _ = pair("llama")
    for turn, batch in enumerate(centrifuge.whole_step(completions(), model)):
        keep = (torch.arange(48) >= 39) | (torch.arange(48) == turn)
        centrifuge.backward_filter(own_loss(model, batch), keep[None]).backward()
    assert centrifuge.last_step(model).keep[0].nonzero()[:, 0].tolist() == [0, 1, 2, 3, *range(39, 48)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (6, 8)).transpose(1, 2).chunk(3, 1)
        return x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.embed, self.blocks, self.between = nn.Embedding(97, 16), nn.ModuleList([Block(), Block()]), between

    def forward(self, ids, targets):
        return F.cross_entropy(self.blocks[1](self.between(self.blocks[0](self.embed(ids))))[0], targets[0] % 16)


def plain_rows(stock):
    model, batches = (
        centrifuge.patch(copy.deepcopy(stock), layers=Block),
        [(x["input_ids"][:, :-1], x["input_ids"][:, 1:]) for x in completions()],
    )
    return cached_rows(model, stock, batches, lambda model, batch: model(*batch))


def test_a_plain_model():
    assert plain_rows(Net()) == [0, 39, 39, 0]  # the last row has other targets


def test_code_between_the_layers():
    with pytest.warns(UserWarning, match=f"{AGAIN}the model's code reads or changes"):
        assert not any(plain_rows(Net(torch.tanh)))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("hook", "the layers' outputs are read"),
        ("jitter", ".* draws random numbers"),
        ("noisy embeddings", "dropout or noise changes the embeddings"),
        ("other tokens", "the model is not called on each micro-batch's input_ids"),
    ],
)
def test_what_falls_back_to_the_micro_batch(case, reason):
    kinds = {"noisy embeddings": lambda: build("gpt2", resid_pdrop=0.0)}
    stock = kinds.get(case, functools.partial(build, "mixtral", router_jitter_noise=0.05 * (case == "jitter")))()
    if case == "hook":
        stock.model.layers[0].register_forward_hook(lambda *_: None)

    def loss(model, batch):
        torch.manual_seed(0)
        batch = batch | {"input_ids": batch["input_ids"].flip(1)} if case == "other tokens" else batch
        return own_loss(model, batch)

    with pytest.warns(UserWarning, match=AGAIN + reason):
        assert not any(cached_rows(centrifuge.patch(copy.deepcopy(stock)), stock, completions(), loss))


@pytest.mark.filterwarnings("ignore:Centrifuge computes.*dynamic RoPE")
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_a_rotary_table_that_changes_with_the_length(kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    if kind == "longrope":
        rope |= {"original_max_position_embeddings": 64, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model, stock = pair("llama", EXACT, rope_parameters=rope, max_position_embeddings=256 if kind == "longrope" else 64)
    long = completions(3, length=80)
    batches = [{name: x[:, :50] for name, x in batch.items()} for batch in long] + long
    assert cached_rows(model, stock, batches) == [0, 40, 0, 0, 40 * (kind == "longrope"), 0]


@pytest.mark.parametrize("change", ["skipped", "other tokens", "other positions"])
def test_a_last_micro_batch_that_does_not_come_as_planned_is_made_up_for(change):
    def run(model, batches):
        for turn, batch in enumerate(batches):
            if turn == 3 and change != "skipped":
                others = (
                    {"input_ids": tokens(1, 48)} if "tokens" in change else {"position_ids": torch.arange(5, 53)[None]}
                )
                batch = batch | (others | {"input_ids": tokens(1, 48, 9)} if "tokens" in change else others)
            if turn < 3 or change != "skipped":
                own_loss(model, batch).backward()

    model, stock = pair("llama", EXACT)
    run(stock, completions())
    with pytest.warns(UserWarning, match=AGAIN):
        run(model, centrifuge.whole_step(completions(), model))
    assert gradient_error(model, stock) < 1e-4


USES = {
    "optimizer": lambda model: torch.optim.SGD(model.parameters(), 1).step(),
    "clipping": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1),
    "by hand": lambda model: model.lm_head.weight.data.sub_(model.lm_head.weight.grad),
    "another backward": lambda model: own_loss(model, completions()[0]).backward(),
}


@pytest.mark.parametrize("use", USES)
def test_the_gradient_of_a_loop_that_ends_early_cannot_be_used(use):
    model, stock = pair("llama", EXACT)
    for batch in centrifuge.whole_step(completions(), model):
        own_loss(model, batch).backward()
        break
    with pytest.raises(RuntimeError, match=r"gradient is incomplete.*zero_grad"):
        USES[use](model)
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert cached_rows(model, stock, completions()) == SHARED


def test_a_loop_may_end_once_nothing_is_pending():
    model, stock = pair("llama", EXACT)
    for turn, batch in enumerate(centrifuge.whole_step(completions(3) + completions(3, seed=2), model)):
        for each in (model, stock):
            own_loss(each, batch).backward()
        if turn == 2:
            break
    assert gradient_error(model, stock) < 1e-4


def test_the_optimizer_may_run_in_the_last_turn():
    model, stock = pair("llama", EXACT)
    for turn, batch in enumerate(centrifuge.whole_step(completions(), model)):
        for each in (model, stock):
            own_loss(each, batch).backward()
            if turn == 3:
                torch.optim.SGD(each.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (USES["optimizer"], "optimizer was called before the last"),
        (lambda model: model.model.layers[0].mlp.up_proj.weight.data.mul_(2), "weights changed"),
        (lambda model: model.model.layers[0].input_layernorm.weight.data.mul_(2), "now gives other results"),
    ],
)
def test_a_change_in_the_middle_of_a_step_raises(act, message):
    model, _ = pair("llama", EXACT)
    with pytest.raises(RuntimeError, match=message):  # noqa: PT012
        for turn, batch in enumerate(centrifuge.whole_step(completions(), model)):
            own_loss(model, batch).backward()
            if not turn:
                act(model)


def test_a_backward_out_of_turn_raises():
    model, _ = pair("llama", EXACT)
    losses = [own_loss(model, batch) for batch in centrifuge.whole_step(completions(), model)]
    with pytest.raises(RuntimeError, match=r"plain backward\(\) in its own turn"):
        sum(losses).backward()
    with pytest.raises(RuntimeError, match=r"not torch\.autograd\.grad"):  # noqa: PT012
        for batch in centrifuge.whole_step(completions(), model):
            torch.autograd.grad(own_loss(model, batch), list(model.parameters()))


def test_bad_arguments():
    model, stock = pair("llama", EXACT)
    for error, message, arguments in (
        (TypeError, "and then the model", (model, completions())),
        (ValueError, "not patched", (completions(), stock)),
        (TypeError, "token ids", ([{"text": "a"}], model)),
        (ValueError, "whole_step=False", (completions(), centrifuge.patch(build(), whole_step=False))),
    ):
        with pytest.raises(error, match=message):
            centrifuge.whole_step(*arguments)
    assert list(centrifuge.whole_step([], model)) == []
