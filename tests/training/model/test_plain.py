"""`patch(model, layers=Block)` on a model that knows nothing of transformers."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from models import gradient_error, token_losses, tokens
from plain_model import Block, Net
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.flop_counter import FlopCounterMode

import centrifuge
from centrifuge._training.ops import spans_cpu

TARGETS = F.pad(tokens()[:, 1:], (0, 1), value=-100)


def error_of(model, stock):
    torch.manual_seed(1)
    loss = model(tokens(), TARGETS)
    loss.backward()
    step = centrifuge.last_step(model)
    for block in stock.blocks:
        block.keep = step.keep
    torch.manual_seed(1)
    losses = token_losses(stock(tokens()), tokens())
    torch.testing.assert_close(loss, losses.sum() / 69)
    (losses * step.weight).sum().backward()
    return gradient_error(model, stock)


def test_attention_dropout_draws_the_stock_numbers():
    stock = Net(dropout=0.2)
    with pytest.warns(UserWarning, match="leaves attention on all tokens"):
        assert error_of(centrifuge.patch(copy.deepcopy(stock), 0.5, layers=Block), stock) < 1e-4


@pytest.mark.parametrize("phases", [(24, 8), (1, 1, 24, 8), (3, 1, 24, 8)])
@pytest.mark.parametrize("mask", [None, torch.ones(24, 24).tril().triu(-5).bool()], ids=["causal", "window"])
def test_the_models_own_loss_is_thinned(phases, mask, spy):
    stock, backward = Net(phases, mask), spy(spans_cpu, "backward")
    model = pickle.loads(pickle.dumps(centrifuge.patch(copy.deepcopy(stock), 0.5, layers=Block)))
    assert error_of(model, stock) < 1e-4
    step = centrifuge.last_step(model)
    assert 35 <= step.keep.sum() <= 37
    assert [len(call[0]) for call in backward] == [step.rows["computed"]] * 2


def test_a_version_1_pickle_of_a_model_that_has_trained():
    model, stock = torch.load(Path(__file__).parents[2] / "samples/patched-v1.pt", weights_only=False), Net()
    stock.load_state_dict(model.state_dict())
    stock.phases = model.phases
    assert error_of(model, stock) < 1e-4


def test_every_gemm_covers_the_rows_of_a_masked_loss():
    stock, keep, flops = Net(), torch.arange(72).view(3, 24) % 3 == 0, []
    for each in (stock, centrifuge.patch(copy.deepcopy(stock), 0.5, layers=Block)):
        loss = each(tokens())[keep].square().sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        flops.append(counter.get_flop_counts()["Global"][torch.ops.aten.mm])
    assert flops[0] == 3 * flops[1]


def test_checkpoint_wrappers(spy):
    stock, recomputed = Net(), spy(spans_cpu, "forward")
    model = centrifuge.patch(copy.deepcopy(stock), 0.5, layers=Block)
    model.blocks[0], model.blocks[1].mlp = checkpoint_wrapper(model.blocks[0]), checkpoint_wrapper(model.blocks[1].mlp)
    assert error_of(model, stock) < 1e-4
    assert [len(call[0]) for call in recomputed] == [centrifuge.last_step(model).rows["computed"]] * 2


def test_evaluation_is_stock_and_unpatch_restores():
    stock = Net().eval()
    model = centrifuge.patch(copy.deepcopy(stock), 0.5, layers=Block)
    assert torch.equal(model(tokens(), keep=TARGETS > 0), stock(tokens()))
    assert not any("forward" in vars(m) for m in centrifuge.unpatch(model).modules())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phases": None}, r"blocks\.0 \(Block\).*positions from its input's length"),
        ({"mask": torch.ones(24, 24).tril(2).bool()}, "looks ahead"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(NotImplementedError, match=message):
        centrifuge.patch(Net(**options), 0.5, layers=Block)(tokens())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"layers": nn.Conv1d}, ValueError),
        ({"layers": "Block"}, TypeError),
        ({"layers": Block, "fused_head": True}, NotImplementedError),
        ({"layers": Block, "drop": 0.5, "select": "excess_loss", "reference": nn.Identity()}, NotImplementedError),
    ],
)
def test_a_failed_patch_changes_nothing(options, error):
    model = Net()
    before = [sorted(vars(m)) for m in model.modules()]
    with pytest.raises(error):
        centrifuge.patch(model, **options)
    assert [sorted(vars(m)) for m in model.modules()] == before
