"""A step with a cached prefix seldom makes the host wait for the device."""

import pytest
import torch
from micro_batches import completions
from models import build, checkpointed
from waits import counting, on_device

import centrifuge
from centrifuge._runtime import transfers


def with_padding(batches):
    real = torch.arange(48)[None] < 46
    return [x | {"attention_mask": real, "labels": x["labels"].masked_fill(~real, -100)} for x in batches]


def in_pairs(batches):
    return [
        {name: torch.cat((a[name], b[name])) for name in a} for a, b in zip(batches[::2], batches[1::2], strict=True)
    ]


BATCHES = {
    "one sequence each": completions(),
    "a mask of ones": [x | {"attention_mask": torch.ones(1, 48, dtype=torch.int64)} for x in completions()],
    "padded pairs": in_pairs(with_padding(completions(8))),
}


def waits_in_a_step(monkeypatch, batches, layers):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1)
    model = centrifuge.patch(peft.get_peft_model(checkpointed(build(num_hidden_layers=layers)), lora))
    with counting(monkeypatch) as places:
        for x in (*model.parameters(), *model.buffers()):
            on_device(x)
        batches = [{name: on_device(x.clone()) for name, x in batch.items()} for batch in batches]
        for _ in range(3):  # the probe runs in the first two
            places.clear()
            cached = 0
            for batch in centrifuge.whole_step(batches, model):
                model(**batch, use_cache=False).loss.backward()
                cached += centrifuge.last_step(model).rows["cached"]
    assert cached == 80
    return places


@pytest.mark.parametrize(("name", "want"), [("one sequence each", 11), ("a mask of ones", 15), ("padded pairs", 15)])
def test_four_micro_batches_with_loras_dropout(name, want, monkeypatch):
    shallow, deep = (waits_in_a_step(monkeypatch, BATCHES[name], layers) for layers in (1, 3))
    assert shallow == deep
    assert deep.total() == want, deep


def test_a_download_keeps_each_dtype_and_shape(monkeypatch):
    given = [
        torch.tensor(True),
        torch.randn(3, 2).T,
        torch.zeros(0, 4),
        torch.arange(3).bfloat16(),
        torch.arange(5)[::2],
    ]
    with counting(monkeypatch) as places:
        arrived = transfers.download([on_device(x) for x in given])
        assert {x.device for x in arrived} == {transfers.HOST}
    torch.testing.assert_close(arrived, given, rtol=0, atol=0)
    assert places.total() == 1
