import copy

import pytest
import torch
from backends import ALL, device_of, relative_error, results
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from centrifuge._training.ops import reference
from centrifuge.nn import FilteredAttention, FilteredLinear
from centrifuge.ops import filtered_linear

pytestmark = pytest.mark.usefixtures("poisoned_empty")


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("rows", [(), (0,), (7,), (2, 0), (3, 43), (2, 3, 5)], ids=str)
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_matches_its_definition(backend, rows, share):
    with torch.device(device_of(backend)):
        inputs = [torch.randn(*rows, 66)[..., ::2], torch.randn(33, 17).T, torch.randn(17)]
        dy, keep = torch.randn(17).expand(*rows, 17), torch.rand(rows) < share
    got = results(filtered_linear, inputs, dy, keep, backend=backend)
    torch.testing.assert_close(got, results(reference.filtered_linear, inputs, dy, keep), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("trainable", "gemms"), [(True, 2), (False, 1)])
def test_backward_gemms_cover_the_kept_rows_alone(trainable, gemms):
    layer = FilteredLinear(16, 24).requires_grad_(trainable)
    keep = torch.rand(4, 50) < 0.3
    y = layer(torch.randn(4, 50, 16, requires_grad=True), keep).relu_()
    with FlopCounterMode(display=False) as flops:
        y.sum().backward()
    assert flops.get_total_flops() == gemms * 2 * int(keep.sum()) * 16 * 24


def test_autocast():
    inputs, dy, keep = (
        [torch.randn(2, 9, 16), torch.randn(8, 16), torch.randn(8)],
        torch.randn(2, 9, 8),
        torch.rand(2, 9) < 0.5,
    )
    with torch.autocast("cpu", torch.bfloat16):
        got, want = (results(op, inputs, dy, keep) for op in (filtered_linear, reference.filtered_linear))
    torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2)


def test_from_linear_shares_parameters_and_is_dense_without_a_mask():
    linear, x = nn.Linear(5, 3), torch.randn(4, 5)
    filtered = FilteredLinear.from_linear(linear)
    assert filtered.weight is linear.weight
    assert filtered.state_dict().keys() == linear.state_dict().keys()
    assert torch.equal(filtered(x), linear(x))
    assert FilteredLinear.from_linear(nn.Linear(5, 3, bias=False)).bias is None


def test_a_reused_mask_is_read_afresh_in_each_step():
    layer, x, keep = FilteredLinear(4, 4), torch.randn(6, 4, requires_grad=True), torch.zeros(6, dtype=torch.bool)
    for row in (1, 4):
        keep.numpy()[:] = torch.arange(6).numpy() == row
        (dx,) = torch.autograd.grad(layer(x, keep).sum(), x)
        assert torch.equal(dx.any(1), keep)


def test_refusals():
    x, weight, keep = torch.randn(2, 3, 4, requires_grad=True), torch.randn(5, 4), torch.ones(2, 3, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"keep must have shape \[2, 3\]"):
        filtered_linear(x, weight, None, keep.T)
    with pytest.raises(ValueError, match="bias must have shape"):
        filtered_linear(x, weight, torch.ones(1), keep)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(filtered_linear(x, weight, None, keep).sum(), x, create_graph=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.attention, self.out = FilteredLinear(32, 96), FilteredAttention(), FilteredLinear(32, 32)

    def forward(self, x, keep, oracle=False):
        rows = None if oracle else keep
        q, k, v = self.qkv(x, rows).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        y = (reference.filtered_attention if oracle else self.attention)(q, k, v, keep)
        return x + self.out(y.transpose(1, 2).flatten(2), rows)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hand_written_model(compiled):
    block, x, keep = Block(), torch.randn(2, 30, 32), torch.rand(2, 30) < 0.5
    twin, run = copy.deepcopy(block), torch.compile(block, backend="aot_eager") if compiled else block
    run(run(x, keep), keep)[keep].square().sum().backward()
    twin(twin(x, keep, True), keep, True)[keep].square().sum().backward()
    for a, b in zip(block.parameters(), twin.parameters(), strict=True):
        assert relative_error(a.grad, b.grad) < 1e-5
