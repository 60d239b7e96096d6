"""`check_recomputation`, with bits flipped in the forward and in the recomputation."""

import copy
import functools
import itertools
import pickle
import random

import pytest
import torch
from backends import Ops
from faults import Flip
from micro_batches import accumulate, completions
from models import build, checkpointed, gradient_error, grouped, tokens
from plain_model import Block, Net
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from trainers import assert_same_update, trainer_of, update_of

import centrifuge
from centrifuge._training.model import recomputation

FAULT = r"On rank 0, on cpu, model\.layers\.{} \(\w+\) gave another output.*hardware"
compiled = functools.partial(torch.compile, backend="aot_eager")


def each_layer(model, change):
    for i, layer in enumerate(model.model.layers):
        model.model.layers[i] = layer if (changed := change(layer)) is None else changed
    return model


KINDS = {
    "transformers": checkpointed,
    "reentrant": lambda x: checkpointed(x, True),
    "wrapper": lambda x: each_layer(x, checkpoint_wrapper),
    "compiled layers": lambda x: each_layer(checkpointed(x), lambda layer: layer.compile(backend="aot_eager")),
    "compiled wrappers": lambda x: each_layer(x, lambda layer: compiled(checkpoint_wrapper(layer))),
    "compiled model": lambda x: compiled(checkpointed(x)),
}


def checked(model):
    return centrifuge.patch(model, check_recomputation=True), torch.optim.SGD(model.parameters(), 0.0)


@pytest.mark.parametrize("order", ["at once", "later"])
def test_a_model_of_ones_own(order):
    model = Net()
    flip = Flip(model.blocks[1].out)
    for i, block in enumerate(model.blocks):
        model.blocks[i] = checkpoint_wrapper(block)
    if order == "later":
        centrifuge.patch(model, layers=Block)
    centrifuge.patch(model, layers=Block, check_recomputation=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    model(tokens(), tokens()).backward()
    optimizer.step()
    loss, flip.countdown = model(tokens(), tokens()), 1
    loss.backward()
    with pytest.raises(RuntimeError, match=r"blocks\.1.*gave another output"):
        optimizer.step()


def step(model, optimizer, between=lambda: None):
    optimizer.zero_grad()
    loss = model(**grouped(), use_cache=False).loss
    between()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("kind", KINDS)
def test_a_flip_in_either_run_stops_the_step_before_any_weight_changes(kind):
    model, stock = build(), build()
    flip = Flip(model.model.layers[1].mlp.down_proj)
    model, optimizer = checked(KINDS[kind](model))
    step(model, optimizer)
    stock(**grouped(), use_cache=False).loss.backward()
    torch.testing.assert_close(*([p.grad for p in x.parameters()] for x in (model, stock)), rtol=1e-3, atol=1e-5)
    assert centrifuge.last_step(model).rows["shared"] > 50
    optimizer.param_groups[0]["lr"], before = 0.1, copy.deepcopy(model.state_dict())
    for flip.countdown in (1, 2):
        with pytest.raises(RuntimeError, match=FAULT.format(1)):
            step(model, optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    step(model, optimizer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_exactly_the_flips_that_change_an_output_are_caught(dtype, spy):
    model, optimizer = checked(checkpointed(build().to(dtype)))
    parts = [(i, m) for i, x in enumerate(model.model.layers) for m in x.modules() if not list(m.children())]
    flips, pick, caught = [(i, Flip(m)) for i, m in parts], random.Random(0), []
    for _ in range(9):  # past the probes, which call the layers too
        step(model, optimizer)
    outputs = spy(recomputation, "checksums")
    for _ in range(40):
        (number, flip), outputs[:] = pick.choice(flips), []
        flip.countdown, flip.place = pick.choice((1, 2)), pick.randrange(2**20)
        flip.bit = pick.choice((0, 1, pick.randrange(8 * dtype.itemsize - 3), 8 * dtype.itemsize - 1))
        try:
            step(model, optimizer)
            caught.append("")
        except RuntimeError as error:
            caught.append(str(error))
        first, second = (getattr(x, "rows", x) for (x,) in (outputs[number], outputs[-1 - number]))
        assert flip.countdown is None
        assert caught[-1] == "" if torch.equal(first, second) else f"layers.{number} " in caught[-1]
    assert 12 < sum(map(bool, caught)) < 40


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("width", [1, 7, 64])
def test_changes_that_cancel_in_a_plain_sum_show(dtype, width):
    x = torch.ones(4, width + 1, dtype=dtype).cumsum(1)
    for changed in (x.flip(1), x * torch.tensor([-1, -1] + [1] * (width - 1)).to(dtype)):
        assert (recomputation.checksums(changed) != recomputation.checksums(x)).all()


def test_a_flip_in_a_cached_prefix_is_caught():
    model, optimizer = checked(checkpointed(build()))
    flip, calls = Flip(model.model.layers[0].self_attn.v_proj), 0
    flip.bit = 12

    def run():
        flip.calls = 0
        steps = accumulate(model, centrifuge.whole_step(completions(), model))[1]
        optimizer.step()
        assert [x.rows["cached"] for x in steps] == [0, 40, 40, 0]

    while calls != 2 + 2 * 4:  # until the probes are over: the prefix twice, and each micro-batch twice
        run()
        calls = flip.calls
    for flip.countdown in (1, 2):
        with pytest.raises(RuntimeError, match=FAULT.format(0)):
            run()


@pytest.mark.parametrize("case", ["dropout", "experts", "compiled layers", "all three"])
@pytest.mark.parametrize("steps", [12, pytest.param(500, marks=pytest.mark.exhaustive)])
@pytest.mark.filterwarnings("ignore:Centrifuge computes a shared prefix again")
def test_no_false_alarm(case, steps, spy):
    jitter = {"experts": 0.0, "all three": 0.05}  # a router with jitter has no cached prefixes
    model = build("mixtral", router_jitter_noise=jitter[case]) if case in jitter else build()
    for layer in model.model.layers if case in ("dropout", "all three") else ():
        layer.self_attn.o_proj = torch.nn.Sequential(layer.self_attn.o_proj, torch.nn.Dropout(0.1))
    model = KINDS["compiled layers" if case in ("compiled layers", "all three") else "transformers"](model)
    centrifuge.patch(model, check_recomputation=True)
    optimizer, sums = torch.optim.AdamW(model.parameters(), 1e-3), spy(recomputation, "checksums")
    for done in range(steps):
        batches = completions(3, 32 + done % 5, 44, seed=done) if done % 2 else [grouped()]
        rows = accumulate(model, centrifuge.whole_step(batches, model))[1][1 if done % 2 else 0].rows
        optimizer.step()
        optimizer.zero_grad()
        assert len(sums) >= 2 * 2 * len(batches)
        assert rows["cached" if done % 2 else "shared"] or case == "all three"  # whose dropout is compiled
        sums.clear()


def test_the_only_wait_is_before_the_optimizer():
    model, optimizer = checked(checkpointed(build()))
    plain = centrifuge.patch(checkpointed(build()))
    waits = []
    for each in (model, plain) * 2:
        with Ops() as ops:
            each(**grouped(), use_cache=False).loss.backward()
        waits.append(
            sum(len(calls) for op, calls in ops.calls.items() if "local_scalar" in str(op) or "nonzero" in str(op))
        )
    assert waits[2] == waits[3]
    assert gradient_error(model, plain) == 0
    optimizer.step()


def test_a_kernel_that_is_not_deterministic_is_refused_at_the_start():
    model = checkpointed(build())
    norm = model.model.layers[0].input_layernorm
    stock, noise = norm.forward, itertools.cycle((0, 1e-6))
    norm.forward = lambda x: stock(x) * (1 + next(noise))
    with pytest.raises(NotImplementedError, match=r"layers\.0 .*first step.*not deterministic"):
        step(*checked(model))


def test_refusals():
    with pytest.raises(NotImplementedError, match="Leave out drop"):
        centrifuge.patch(build(), 0.5, check_recomputation=True)
    with pytest.raises(NotImplementedError, match="Leave out drop and keep"):
        checked(checkpointed(build()))[0](tokens(), keep=tokens() > 50)
    with pytest.raises(NotImplementedError, match="no layer has one"):
        step(*checked(build()))
    with pytest.raises(NotImplementedError, match="selective"):
        step(*checked(checkpointed(build(), context_fn=functools.partial(create_selective_checkpoint_contexts, []))))
    model = checkpointed(build())
    model.model.layers[1].gradient_checkpointing = False
    with pytest.warns(UserWarning, match=r"no checkpoint, such as model\.layers\.1"):
        step(*checked(model))


def test_it_survives_a_pickle_and_ends_with_the_patch(spy):
    model, sums = checkpointed(pickle.loads(pickle.dumps(checked(build())[0]))), spy(recomputation, "checksums")
    step(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    step(centrifuge.patch(model), optimizer)
    assert len(sums) == 4


def test_under_a_trainer(tmp_path, spy):
    sums, callback = spy(recomputation, "checksums"), centrifuge.PatchCallback(check_recomputation=True, verify=True)
    ours, stock = (
        trainer_of("SFT", tmp_path, checkpointed(build()), parts={"callbacks": callbacks})
        for callbacks in ([callback], [])
    )
    assert_same_update(update_of(ours), update_of(stock))
    assert len(sums) >= 2 * 2 * 4
