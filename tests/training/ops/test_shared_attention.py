"""`ops.shared_attention` against its definition."""

import pytest
import torch
from backends import ALL, device_of, relative_error, results

from centrifuge._training.ops import reference
from centrifuge.ops import shared_attention


def tree(device):
    """A prompt of 50 rows behind different padding, and a branch off a branch. There are 140 rows."""
    spans = [[(0, 80)], [(-1, 7), (0, 50), (80, 103)], [(0, 50), (80, 90), (103, 120), (-1, 3)], [(120, 140), (-1, 60)]]
    rows = [[torch.full((b,), -1) if a < 0 else torch.arange(a, b) for a, b in row] for row in spans]
    return torch.stack([torch.cat(row) for row in rows]).to(device)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("case", ["plain", "everything", "no copies"])
@pytest.mark.rare(when=lambda backend, case: backend == "triton" and case != "everything")
def test_the_output_and_gradients(backend, case, poisoned_empty):
    index = tree(device_of(backend))
    if case == "no copies":
        index = torch.where(index >= 0, (index >= 0).flatten().cumsum(0).view_as(index) - 1, -1)
    inputs = [torch.randn(int(index.max()) + 1, heads, 24, device=index.device) for heads in (2, 2, 1, 1)]
    dout, options = inputs.pop(0), {}
    if case == "everything":
        inputs.append(torch.randn(2, device=index.device))
        options = {"window": 40, "softcap": 2.0, "scale": 0.4, "documents": (index > 130).long()}

    def attend(op, **more):
        return lambda q, k, v, sinks=None: op(q, k, v, index, sinks=sinks, **options, **more)

    got = results(attend(shared_attention, backend=backend), inputs, dout)
    want = results(attend(reference.shared_attention), [x.double() for x in inputs], dout)
    assert max(map(relative_error, got, want)) < 1e-5


@pytest.mark.parametrize("index", [[[0, 2, 1]], [[0, 1, 1]], [[0, 1, 2, 3]], [[0, -2, 1, 2]]])
def test_a_wrong_index_is_refused(index):
    q = torch.randn(3, 1, 8)
    with pytest.raises(ValueError, match="index must name each of the 3 rows"):
        shared_attention(q, q, q, torch.tensor(index))
