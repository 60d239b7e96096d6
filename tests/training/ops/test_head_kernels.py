"""The head's cross-entropy against float64 autograd, on each back end."""

import pytest
import torch
import torch.nn.functional as F
from backends import ALL, KERNELS, ON_GPU, TRITON, device_of, relative_error

from centrifuge._runtime import native
from centrifuge._training.ops import head
from centrifuge._training.ops.head import CrossEntropy

pytestmark = pytest.mark.usefixtures("poisoned_empty")


def definition(z, targets, scale, cap):
    logits = scale * z if cap is None else cap * torch.tanh(scale * z)
    return F.cross_entropy(logits, targets, reduction="none"), torch.special.entr(logits.softmax(1)).sum(1)


def check_logits(backend, z, scale=1.0, cap=None, tolerance=1e-5):
    op, dloss = CrossEntropy(backend, scale, cap), torch.randn(len(z), device=z.device)
    targets = z.nan_to_num().argsort(1)[:, -2:][:, 0].contiguous() if z.shape[1] % 2 else z.argmax(1)
    exact = z.double().requires_grad_()
    loss, entropy = definition(exact, targets, scale, cap)
    got = op.of_logits(z, targets)
    torch.testing.assert_close((got.loss, got.entropy), (loss.float(), entropy.float()), rtol=2e-5, atol=2e-5)
    dz = op.into_gradient(z.clone(memory_format=torch.contiguous_format), targets, got.lse, dloss)
    assert relative_error(dz, torch.autograd.grad(loss, exact, dloss.double())[0]) < tolerance


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("columns", [1, 15, 16, 17, 2047, 2049, 5000])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (-0.3, None), (0.2, 5.0)])
def test_widths_and_transforms(backend, columns, scale, cap):
    check_logits(backend, 3 * torch.randn(columns, 5, device=device_of(backend)).T, scale, cap)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bits_round_once(backend, dtype):
    if (backend, dtype, ON_GPU) == ("triton", torch.bfloat16, False):
        pytest.skip("the interpreter has no bf16")
    check_logits(
        backend, torch.randn(9, 333, device=device_of(backend)).to(dtype), tolerance=torch.finfo(dtype).eps / 2
    )


@pytest.mark.parametrize("isa", range(3), ids=native.ISAS[:3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_instruction_set(isa, dtype, monkeypatch, threads):
    if isa > native.best_isa():
        pytest.skip("this CPU lacks it")
    threads(3)
    monkeypatch.setattr(native, "best_isa", lambda: isa)
    check_logits("cpu", torch.randn(7, 101).to(dtype), 0.5, 3.0, max(1e-5, torch.finfo(dtype).eps / 2))


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_masked_huge_and_broken_logits(backend):
    z = torch.randn(4, 41, device=device_of(backend))
    z[0, 5:], z[1] = -torch.inf, z[1] + 60
    check_logits(backend, z)
    z[2, 3], z[3, 3] = torch.nan, torch.inf
    for cap, finite in ((None, [True, True, False, False]), (2.0, [True, True, False, True])):
        loss = CrossEntropy(backend, cap=cap).of_logits(z, z.new_zeros(4, dtype=torch.int64)).loss
        assert loss.isfinite().tolist() == finite


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("rows", [0, 1, 6])
def test_a_head_in_several_tiles(backend, rows, monkeypatch, spy):
    for name, value in {"_CPU_TILE": 1, "_GPU_TILE": 1, "_LEAST_COLUMNS": 32}.items():
        monkeypatch.setattr(head, name, value)
    with torch.device(device_of(backend)):
        inputs = torch.randn(rows, 8), torch.randn(8, 97).T, torch.randn(97)
        targets, dloss = torch.tensor([96, 0, 31, 32, 63, 64])[:rows], torch.randn(rows)
    op, exact = CrossEntropy(backend, 0.2, 4.0), [x.double().requires_grad_() for x in inputs]
    launches = spy(op._kernels(), "gradient")
    loss, entropy = definition(F.linear(*exact), targets, 0.2, 4.0)
    found = op.of_head(*inputs, targets)
    got = found.loss, found.entropy, *op.head_gradients(*inputs, targets, found.lse, dloss, [True] * 3)
    want = loss, entropy, *torch.autograd.grad(loss, exact, dloss.double())
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, check_dtype=False)
    assert [call[0].shape[1] for call in launches] == ([32, 32, 32, 1] if rows else [])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [TRITON])
def test_logits_past_two_to_the_31_elements(backend):
    z = torch.zeros(2**14 + 1, 2**17, dtype=torch.bfloat16, device="cuda")
    z[-1].normal_()
    op, targets = CrossEntropy(backend), torch.full((len(z),), 7, device="cuda")
    last, found = z[-1:].float(), op.of_logits(z, targets)
    torch.testing.assert_close(found.loss[-1], F.cross_entropy(last, targets[-1:]))
    op.into_gradient(z, targets, found.lse, torch.ones_like(found.lse))
    assert relative_error(z[-1:], last.softmax(1) - F.one_hot(targets[-1:], 2**17)) < 1e-2
