"""Under checkpointing, the micro-batch that flushes a prefix takes that prefix's first forward from the cache."""

import copy

import pytest
import torch
from micro_batches import HAS_SHORTCUT, accumulate, cached_rows, completions, own_loss, shortcuts
from models import FAMILIES, build, checkpointed, gradient_error, pair, tokens, without_noise
from torch import nn

import centrifuge
from centrifuge._training.prefixes import shortcut
from centrifuge._training.prefixes import tokens as reading
from centrifuge._training.prefixes.plan import Plan
from centrifuge.cli._shared.machine import peak_memory

pytestmark = pytest.mark.skipif(not HAS_SHORTCUT, reason="the checkpoint lies around the layer's whole call")
EXACT = {"drop": 0}


@pytest.fixture
def taken():
    with shortcuts() as layers:
        yield layers


def turns(lengths=(40, 60, 80, 90)):
    ids = tokens(1, max(lengths))
    return [{"input_ids": ids[:, :n], "labels": ids[:, :n].masked_fill(torch.arange(n) < n - 8, -100)} for n in lengths]


def patched(stock, **options):
    return centrifuge.patch(checkpointed(copy.deepcopy(stock), **options))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_last_forward_computes_its_own_rows_and_a_few_more(reentrant, monkeypatch):
    stock = build()
    model, rows, forward = patched(stock, reentrant=reentrant), [], type(stock.model.layers[0].mlp).forward
    for _ in range(2):  # past the probes
        assert cached_rows(model, stock, turns()) == [0, 40, 60, 0]

    def counting(self, x):
        rows.append(x.shape[1])
        return forward(self, x)

    monkeypatch.setattr(type(stock.model.layers[0].mlp), "forward", counting)
    accumulate(model, centrifuge.whole_step(turns(), model))
    assert rows[-4:] == [10 + 16] * 2 + [90] * 2


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, taken):
    options = {"attn_implementation": "eager"} if family == "gemma2" else {}
    model, stock = map(without_noise, pair(family, EXACT, **options))
    cached_rows(checkpointed(model), stock, turns())
    has_experts = any("expert" in name for name, _ in model.named_modules())
    assert bool(taken) != has_experts


def test_several_copies_in_the_last_micro_batch(taken):
    a, b, c, d = completions()
    stock = build()
    cached_rows(patched(stock), stock, [a, b, {name: torch.cat((c[name], d[name])) for name in c}])
    assert len(taken) == 2


def test_two_groups_in_one_step(taken):
    stock = build()
    cached_rows(patched(stock), stock, completions(3) + completions(3, seed=2))
    assert len(taken) == 4


@pytest.mark.parametrize(("dropout", "layers"), [(0.0, 2), (0.1, 0)])
def test_lora(dropout, layers, taken):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False)
    stock = peft.get_peft_model(build(), lora)
    model = patched(stock)
    if dropout:
        accumulate(model, centrifuge.whole_step(turns(), model))
    else:
        cached_rows(model, stock, turns())
    assert len(taken) == layers


def test_lora_on_four_bit_weights(taken):
    peft = pytest.importorskip("peft")
    base = build()
    centrifuge.quantize(base)
    stock = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    cached_rows(patched(stock), stock, turns())
    assert len(taken) == 2


def test_a_frozen_first_layer(taken):
    stock = build()
    stock.model.embed_tokens.requires_grad_(False)
    stock.model.layers[0].requires_grad_(False)
    model = patched(stock)
    cached_rows(model, stock, turns())
    assert len(taken) == 2


def test_a_weight_that_two_layers_share(taken):
    stock = build()
    stock.model.layers[1].mlp.up_proj.weight = stock.model.layers[0].mlp.up_proj.weight
    cached_rows(patched(stock), stock, turns())
    assert len(taken) == 2


class Borrowing(nn.Module):
    """Uses a parameter that is not the layer's."""

    def __init__(self, model):
        super().__init__()
        self.inner, self.lender = model.model.layers[1].mlp, [model.model.norm]

    def forward(self, x):
        return self.inner(x) * self.lender[0].weight


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class WithOwnBackward(Borrowing):
    def forward(self, x):
        return Doubling.apply(self.inner(x))


class SkippingABranch(Borrowing):
    """Its bias is for tokens that the few rows of the first run happen to lack."""

    def __init__(self, model):
        super().__init__(model)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.inner(x) + (self.bias * 0 if x.shape[1] > 26 else 0)


@pytest.mark.parametrize("kind", [Borrowing, WithOwnBackward, SkippingABranch])
def test_a_layer_that_needs_its_own_checkpoint_keeps_it(kind, taken):
    stock = build(num_hidden_layers=3)
    stock.model.layers[1].mlp = kind(stock)
    model = patched(stock)
    cached_rows(model, stock, turns())
    assert taken == [model.model.layers[0]]


def test_a_parameter_that_only_the_second_run_uses_raises():
    model = patched(build())
    extra = nn.Parameter(torch.zeros(1))
    with pytest.raises(RuntimeError, match="other parameters in its checkpoint's second run"):  # noqa: PT012
        for turn, batch in enumerate(centrifuge.whole_step(turns(), model)):
            loss = own_loss(model, batch)
            if turn == 3:
                model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output + extra)
            loss.backward()


def test_the_backward_runs_a_layer_under_its_forwards_autocast(taken, monkeypatch):
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return own_loss(model, batch)

    def noting(self, x):
        output = forward(self, x)
        dtypes.append(output.dtype)
        return output

    stock = build()
    dtypes, forward = [], type(stock.model.layers[0].mlp).forward
    monkeypatch.setattr(type(stock.model.layers[0].mlp), "forward", noting)
    cached_rows(patched(stock), stock, turns(), loss, bound=0.05)
    assert len(taken) == 2
    assert dtypes[-2:] == [torch.bfloat16] * 2


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_second_derivative_is_refused():
    model = patched(build())
    with pytest.raises(NotImplementedError, match="micro-batches share has no second derivative"):  # noqa: PT012
        for turn, batch in enumerate(centrifuge.whole_step(turns(), model)):
            own_loss(model, batch).backward(create_graph=turn == 3)


def test_two_backwards_of_one_graph(taken):
    stock = build()
    model = patched(stock)
    for each, batches in ((stock, turns()), (model, centrifuge.whole_step(turns(), model))):
        for batch in batches:
            loss = own_loss(each, batch)
            loss.backward(retain_graph=True)
            (2 * loss).backward()
    assert gradient_error(model, stock) < 1e-4
    assert len(taken) == 2


def test_a_change_in_the_middle_of_a_step_still_raises(taken):
    model = patched(build())
    with pytest.raises(RuntimeError, match="now gives other results"):  # noqa: PT012
        for turn, batch in enumerate(centrifuge.whole_step(completions(), model)):
            own_loss(model, batch).backward()
            if turn == 2:
                model.model.layers[0].input_layernorm.weight.data.mul_(2)
    assert len(taken) == 2


@pytest.mark.parametrize(
    ("batches", "wanted"),
    [
        (turns(), {3}),
        (completions(), {3}),
        (completions(prompt=40, length=90), set()),  # the prefix is under half of the rows
        (completions(2, 80, 90) + completions(2, 40, 90, seed=2), set()),  # the second would hold room for the first
    ],
)
def test_where_it_pays_and_fits(batches, wanted):
    assert shortcut.turns_with_shortcut(Plan([reading.read(batch)[""] for batch in batches])) == wanted


def test_it_takes_no_more_memory(monkeypatch, taken):
    stock, peaks = build(num_hidden_layers=12), []
    model, batches = patched(stock), completions(4, 216, 252)
    for _ in range(3):  # past the probes
        cached_rows(model, stock, batches)
    for _ in range(2):
        with peak_memory(torch.device("cpu")) as peak:
            accumulate(model, centrifuge.whole_step(batches, model))
        peaks.append(peak.bytes)
        monkeypatch.setattr(shortcut, "turns_with_shortcut", lambda _: frozenset())
    assert len(taken) == 4 * 12
    assert peaks[0] <= 1.05 * peaks[1], peaks
