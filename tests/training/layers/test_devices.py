"""A model whose layers lie on two devices, as `device_map` leaves it: two GPUs, or else two pretended ones."""

import copy

import pytest
import torch
from micro_batches import cached_rows, completions
from models import build, checkpointed, gradient_error, grouped, replaying_all, step_error, without_noise
from pretend_devices import DEVICES, split, two_devices
from tiny import tiny

import centrifuge


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def devices(request, monkeypatch):
    if request.param == "real":
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        yield torch.device("cuda", 0), torch.device("cuda", 1)
    else:
        with two_devices(monkeypatch):
            yield DEVICES


def batch(device):
    inputs = grouped()
    inputs["labels"][:, :20] = -100
    return {name: x.to(device) for name, x in inputs.items()}


def test_the_pretended_devices_refuse_to_mix(monkeypatch):
    with two_devices(monkeypatch), pytest.raises(AssertionError, match="index_select"):
        torch.ones(3, device=DEVICES[0]).cumsum(0).index_select(0, torch.arange(2).to(DEVICES[1]))


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "lfm2"])
@pytest.mark.parametrize("case", ["patched first", "split first", "checkpointing", "a 4-D mask"])
@pytest.mark.rare(when=lambda family, case: family != "llama" and case != "split first")
def test_an_exact_step(devices, family, case):
    stock = without_noise(tiny(family) if family == "lfm2" else build(family, attn_implementation="eager"))
    model, inputs = copy.deepcopy(stock), batch(devices[0])
    if case == "a 4-D mask" and family != "lfm2":
        visible = inputs["attention_mask"][:, None, None] & torch.ones(48, 48, device=devices[0]).tril().bool()
        inputs["attention_mask"] = torch.where(visible, 0, -1e9)
    if case == "patched first":
        split(centrifuge.patch(model), *devices)
    else:
        centrifuge.patch(split(checkpointed(model) if case == "checkpointing" else model, *devices))
    for each in (model, split(stock, *devices)):
        each(**inputs, use_cache=False).loss.backward()
    assert centrifuge.last_step(model).rows["shared"] == 106
    assert gradient_error(model, stock) < 1e-3


@pytest.mark.parametrize(
    ("select", "backend"), [("sample", "auto"), ("random", "auto"), ("loss", "reference"), ("sample", "triton")]
)
@pytest.mark.rare(when=lambda backend: backend == "triton")
def test_a_filtered_step(devices, select, backend):
    stock = build("gemma2")
    model = centrifuge.patch(split(copy.deepcopy(stock), *devices), 0.5, select, backend=backend)
    assert step_error(model, split(stock, *devices), **batch(devices[0])) < 1e-4
    assert centrifuge.last_step(model).rows["dropped"] > 20


@pytest.mark.parametrize("replays", [False, True])
def test_a_prefix_that_is_cached_across_micro_batches(devices, replays):
    stock = build("gemma2", attn_implementation="eager")
    model = centrifuge.patch(split(copy.deepcopy(stock), *devices), replaying_all() if replays else 0)
    batches = [{name: x.to(devices[0]) for name, x in batch.items()} for batch in completions()]
    assert cached_rows(model, split(stock, *devices), batches) == [0, 40, 40, 0]
