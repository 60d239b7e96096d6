"""Two passes over the same samples round them alike, so an on-policy ratio stays at 1 in bf16."""

import pytest
import torch
from models import build, grouped, tokens
from trainers import logged, trainer_of

import centrifuge
from centrifuge._training.layers import attention
from centrifuge._training.ops.tree import tree_attention
from centrifuge._training.ops.visibility import Spans

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("scale", [0.25, 30.0])
def test_the_cpu_kernel_gives_a_query_the_same_bits_wherever_its_keys_lie(scale):
    """A prompt of 100 rows and an answer of 70, with another answer of `gap` rows between them."""
    rows, found = [torch.randn(170, heads, 16) for heads in (4, 2, 2)], []
    for gap in (0, 1, 29, 131):
        q, k, v = (torch.cat((x[:100], torch.randn(gap, *x.shape[1:]), x[100:])).transpose(0, 1)[None] for x in rows)
        place, ends = torch.arange(170 + gap), torch.full((170 + gap,), 170 + gap)
        ends[100 : 100 + gap] = 100 + gap
        spans = Spans(torch.stack((0 * place, place + 1)).int(), ends.int())
        found.append(tree_attention(q, k, v, spans, scale, backend="cpu")[0, -70:])
    assert all(torch.equal(x, found[0]) for x in found)
    wanted = tree_attention(q, k, v, spans, scale, backend="reference")[0, -70:]
    torch.testing.assert_close(found[0], wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("size", [1e4, 1e7, 1e12])
def test_the_cpu_kernel_takes_huge_scores(size):
    q, k, v = (torch.randn(1, 2, 60, 16) for _ in range(3))
    place = torch.arange(60)
    spans = Spans(torch.stack((0 * place, place + 1)).int(), torch.full((60,), 60).int())
    found, wanted = (tree_attention(q, k, v, spans, size, backend=name) for name in ("cpu", "reference"))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


def test_the_same_sequences_are_packed_alike_in_any_order():
    model, batch, packed = centrifuge.patch(build()), grouped(), []
    batch["input_ids"][1] = tokens(1, 48, 9)
    for order in ([0, 1, 2, 3], [3, 1, 0, 2], [1, 2, 3, 0]):
        ids = batch["input_ids"][order]
        model(**{name: x[order] for name, x in batch.items()})
        packed.append(centrifuge.last_step(model)._step.layout.packing.take(ids).tolist())
    assert packed[0] == packed[1] == packed[2]


GSPO = {"importance_sampling_level": "sequence", "epsilon": 1e-6, "epsilon_high": 1e-6, "loss_type": "grpo"}


@pytest.mark.parametrize(("kind", "options"), [("GRPO", GSPO), ("RLOO", {"epsilon": 1e-6})])
def test_no_sequence_is_clipped_in_the_first_step_even_if_a_kernel_rounds_by_the_packing(
    kind, options, tmp_path, monkeypatch
):
    """As a GPU's do. The second step is off-policy, and must keep the old log-probabilities."""
    pytest.importorskip("datasets")

    def rounding_by_length(q, *args):
        return tree_attention(q, *args) * (1 + q.shape[2] % 7 / 256)

    monkeypatch.setattr(attention, "tree_attention", rounding_by_length)
    model = centrifuge.patch(build().bfloat16())
    trainer = trainer_of(kind, tmp_path, model, per_device_train_batch_size=2, steps_per_generation=8, **options)
    trainer.train()
    first, second = logged(trainer, "clip_ratio/region_mean")
    assert (first, second > 0) == (0, True)
