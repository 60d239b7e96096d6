"""Whatever a user's code does within a step, the update is the stock model's, or a message names the cause."""

import copy
import functools
import gc
import random
import re
import types
import warnings

import meddling
import pytest
import torch
from meddling import ACTS, BetweenMicroBatches, ClampingByHooks, acting_after_each_backward
from micro_batches import cached_rows, completions, own_loss
from models import build, gradient_error, pair, tokens
from torch.nn.utils import parameters_to_vector
from trainers import assert_same_update, base_of, logged, trainer_of, update_of
from transformers import Trainer, TrainerCallback

import centrifuge

pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
EXACT, SHARED = {"drop": 0}, [0, 40, 40, 0]
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}, "max_position_embeddings": 96}


def samples(*batches):
    return [{name: x[0].tolist() for name, x in batch.items()} for batch in batches]


def scattered():
    """Two steps, in each of which two prompts take turns. Sorting them pays."""
    pairs = zip(completions(4, 64, 72), completions(4, 64, 72, seed=2), strict=True)
    return samples(*(batch for both in pairs for batch in both))


def compared(kind, folder, start=None, parts=dict, prepare=None, patch=None, **options):
    """The patched trainer and its warnings, after checking its update. `parts` and `prepare` run for both."""
    start, updates = start or build(), []
    options = {"data": scattered()} | options if kind in ("Trainer", "SFT") else options
    for is_patched in (False, True):
        torch.manual_seed(0)
        given = parts()
        given["callbacks"] = [*given.get("callbacks", ()), *[centrifuge.PatchCallback(**patch or {})] * is_patched]
        trainer = trainer_of(kind, folder, copy.deepcopy(start), parts=given, **options)
        if prepare:
            prepare(trainer)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            updates.append(update_of(trainer))
    assert_same_update(*updates[::-1])
    return trainer, [str(each.message) for each in caught if str(each.message).startswith("Centrifuge")]


def assert_one_warning(messages, cause):
    assert len(messages) == 1, messages
    assert re.search(cause, messages[0])


# Under a trainer.


@pytest.mark.parametrize("act", ACTS)
def test_a_callback_between_micro_batches(act, tmp_path):
    _, messages = compared("Trainer", tmp_path, parts=lambda: {"callbacks": [BetweenMicroBatches(ACTS[act])]})
    assert_one_warning(messages, r"BetweenMicroBatches\.on_substep_end")


@pytest.mark.parametrize("act", ACTS)
def test_a_subclass_that_uses_the_gradient(act, tmp_path):
    kind = acting_after_each_backward(Trainer, ACTS[act])
    _, messages = compared("Trainer", tmp_path, parts=lambda: {"kind": kind})
    assert_one_warning(messages, r"Meddling\.training_step uses the gradient")


@pytest.mark.parametrize("act", ACTS)
def test_a_subclass_that_starts_to_use_it_later_is_stopped(act, tmp_path):
    kind = acting_after_each_backward(Trainer, ACTS[act], first_step=1)
    trainer = trainer_of("Trainer", tmp_path, centrifuge.patch(build()), parts={"kind": kind})
    with pytest.raises(RuntimeError, match=r"gradient is incomplete.*whole_step=False"):
        trainer.train()


@pytest.mark.parametrize("way", ["autograd.grad", "one backward for all", "noise on the weights"])
def test_a_subclass_with_a_step_of_its_own(way, tmp_path):
    class Own(Trainer):
        total = 0

        def training_step(self, model, inputs, items):
            loss, parameters = self.compute_loss(model, inputs, num_items_in_batch=items), [*model.parameters()]
            if way == "autograd.grad":
                self.total += parameters_to_vector(torch.autograd.grad(loss, parameters))
            elif way == "one backward for all":
                self.total += loss
            else:
                loss.backward()
                model.model.layers[0].mlp.up_proj.weight.data += 0.01
            if self.accelerator.sync_gradients and way != "noise on the weights":
                total, self.total = self.total, 0
                (total if total.dim() == 0 else parameters_to_vector(parameters) @ total).backward()
            return loss.detach()

    _, messages = compared("Trainer", tmp_path, parts=lambda: {"kind": Own})
    assert_one_warning(messages, r"Own\.training_step uses the gradient or the weights")


def test_a_subclass_that_clears_the_gradient_later(tmp_path):
    kind = acting_after_each_backward(Trainer, torch.nn.Module.zero_grad, first_step=1)
    compared("Trainer", tmp_path, parts=lambda: {"kind": kind}, data=samples(*completions(8)))


@pytest.mark.parametrize("where", ["before", "after", "on the node"])
def test_a_hook_on_each_parameter(where, tmp_path):
    _, messages = compared("Trainer", tmp_path, parts=lambda: {"callbacks": [ClampingByHooks(where)]})
    assert_one_warning(messages, "a hook on a parameter")


def test_an_epoch_that_is_stopped_inside_a_step(tmp_path):
    class Stopping(TrainerCallback):
        calls = 0

        def on_substep_end(self, args, state, control, **_):
            self.calls += 1
            control.should_epoch_stop = self.calls == 2

    compared("Trainer", tmp_path, parts=lambda: {"callbacks": [Stopping()]}, max_steps=4)


def test_a_subclass_that_changes_nothing_in_the_step_keeps_every_saving(tmp_path):
    class Logging(Trainer):
        def log(self, *args, **kwargs):
            super().log(*args, **kwargs)

    ours, messages = compared("Trainer", tmp_path, parts=lambda: {"kind": Logging}, gradient_accumulation_steps=8)
    assert (logged(ours, "rows/cached"), messages) == ([pytest.approx(4 / 9)] * 2, [])


PAIRS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}


@pytest.mark.parametrize("way", ["subclass", "instance", "monkeypatch"])
def test_a_loss_of_ones_own_in_grpo(way, tmp_path, monkeypatch):
    base, loss = base_of("GRPO"), meddling.mean_over_the_micro_batch
    kind = type("Own", (base,), {"_compute_loss": loss}) if way == "subclass" else base
    if way == "monkeypatch":
        monkeypatch.setattr(base, "_compute_loss", functools.wraps(base._compute_loss)(lambda *args: loss(*args)))

    def prepare(trainer):
        if way == "instance":
            trainer._compute_loss = types.MethodType(loss, trainer)

    _, messages = compared("GRPO", tmp_path, parts=lambda: {"kind": kind}, prepare=prepare, max_steps=3, **PAIRS)
    assert_one_warning(messages, r"\._compute_loss may depend on the order")


def test_a_rotary_table_that_depends_on_a_micro_batchs_longest_sequence(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 56}
    start = build(rope_parameters=rope | {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8})

    def rollout(prompts, _):
        asked = [[int(word[1:]) for word in text.split()] for text in prompts]
        answers = [torch.randint(3, 97, (2 + i,)).tolist() for i in range(len(prompts))]
        return {"prompt_ids": asked, "completion_ids": answers, "logprobs": None}

    compared("GRPO", tmp_path, start, lambda: {"rollout_func": rollout}, max_completion_length=12, **PAIRS)


def of_lengths(*lengths):
    """The first and the third have one prompt, as do the others."""
    ids = tokens(len(lengths), max(lengths))
    ids[2:, :64] = ids[:2, :64]
    return [{"input_ids": x[None, :n], "labels": x[None, :n]} for x, n in zip(ids, lengths, strict=True)]


def test_dynamic_rope(tmp_path, capsys):
    data = samples(*of_lengths(200, 74, 120, 88)) * 2
    _, messages = compared("Trainer", tmp_path, build(**DYNAMIC), data=data, patch={"verify": True})
    assert_one_warning(messages, "dynamic RoPE")
    assert "within rounding" in capsys.readouterr().err


def weigh_by_turn(trainer, way):
    model, turns = trainer.model, iter(range(1, 99))
    stock = model.loss_function
    if way == "loss_function":
        model.loss_function = lambda *args, **kwargs: next(turns) * stock(*args, **kwargs)
    elif way == "hook":
        model.register_forward_hook(lambda _, __, out: type(out)(loss=next(turns) * out.loss))
    elif way == "backward":
        trainer.accelerator.backward = lambda loss: (next(turns) * loss).backward()
    else:
        forward = model.model.norm.forward
        model.model.norm.forward = lambda x: forward(x) * (1 + model.model.norm.__dict__["turn"] / 4)
        model.model.norm.turn = 0
        model.register_forward_pre_hook(lambda *_: setattr(model.model.norm, "turn", next(turns)))


@pytest.mark.parametrize("way", ["loss_function", "hook", "backward", "forward"])
def test_code_around_the_model_that_counts_its_passes(way, tmp_path):
    compared("Trainer", tmp_path, prepare=functools.partial(weigh_by_turn, way=way))


def test_a_schedule_of_zeros_is_exact(tmp_path, capsys):
    compared("Trainer", tmp_path, patch={"drop": centrifuge.DropSchedule(0, 0)})
    assert "The gradient was exact." in capsys.readouterr().err
    assert '"exact": true' in (tmp_path / "centrifuge.json").read_text()


# In a loop of one's own.


def loops(run, **options):
    """Calls `run(model, steps)` for both models, where `steps(batches)` is what to loop over."""
    model, stock = pair("llama", EXACT, **options)
    run(stock, iter)
    run(model, lambda batches, **more: centrifuge.whole_step(batches, model, **more))
    assert gradient_error(model, stock) < 1e-4
    return model, stock


@pytest.mark.parametrize("act", ACTS)
@pytest.mark.parametrize("when", ["after the backward", "before the backward"])
def test_using_the_gradient_in_mid_step_raises(act, when):
    model, _ = pair("llama", EXACT)
    with pytest.raises(RuntimeError, match="gradient is incomplete"):  # noqa: PT012
        for turn, batch in enumerate(centrifuge.whole_step(completions(), model)):
            loss = own_loss(model, batch)
            if turn == 1 and when == "before the backward":
                ACTS[act](model)
            loss.backward()
            if turn == 1 and when == "after the backward":
                ACTS[act](model)


@pytest.mark.parametrize("act", ["through an old reference", "clears one", "sets one", "adds a hook"])
def test_a_change_that_goes_past_the_covers_raises(act):
    model, _ = pair("llama", EXACT)
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.grad = old = torch.zeros_like(weight)
    acts = {
        "through an old reference": old.zero_,
        "clears one": lambda: setattr(weight, "grad", None),
        "sets one": lambda: setattr(weight, "grad", torch.ones_like(weight)),
        "adds a hook": lambda: weight.register_hook(torch.sign),
    }
    with pytest.raises(RuntimeError, match=r"gradients were changed|a hook on a parameter"):  # noqa: PT012
        for turn, batch in enumerate(centrifuge.whole_step(completions(), model)):
            own_loss(model, batch).backward()
            if turn == 1:
                acts[act]()


def test_a_hook_on_each_parameter_in_a_loop():
    def run(model, steps):
        for p in model.parameters():
            p.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        for batch in steps(completions()):
            own_loss(model, batch).backward()

    with pytest.warns(UserWarning, match="a hook on a parameter"):
        loops(run)


def test_another_loss_may_add_to_the_gradient():
    def run(model, steps):
        for batch in steps(completions()):
            own_loss(model, batch).backward()
            sum(p.square().sum() for p in model.parameters()).backward()

    assert centrifuge.last_step(loops(run)[0])._step.layout.cached is not None


@pytest.mark.parametrize("at", [0, 1, 2])
def test_zero_grad_in_mid_step_starts_anew(at):
    def run(model, steps):
        for turn, batch in enumerate(steps(completions())):
            own_loss(model, batch).backward()
            if turn == at:
                model.zero_grad()

    loops(run)


class _OutOfMemory(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError


def backward_that_fails(model, batch, where):
    """In the loss, or once the layers have run theirs."""
    embedding = model.model.embed_tokens
    if where == "embedding":
        embedding.weight.requires_grad_()
        weight = embedding.weight
        embedding._parameters["weight"] = _OutOfMemory.apply(weight)
    loss = own_loss(model, batch)
    if where == "embedding":
        embedding._parameters["weight"] = weight
    with pytest.raises(torch.OutOfMemoryError):
        (_OutOfMemory.apply(loss) if where == "loss" else loss).backward()


@pytest.mark.parametrize("where", ["loss", "embedding"])
@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize("again", [False, True])
@pytest.mark.filterwarnings("ignore:Centrifuge computes.*did not come as planned")
def test_going_on_after_running_out_of_memory(where, at, again):
    def run(model, steps):
        for turn, batch in enumerate(steps([*completions(), *completions(2, seed=2)])):
            if turn == at:
                backward_that_fails(model, batch, where)
                model.zero_grad()
            if turn != at or again:
                own_loss(model, batch).backward()

    loops(run)


def test_going_on_without_clearing_a_failed_backward_raises():
    model, _ = pair("llama", EXACT)
    with pytest.raises(RuntimeError, match=r"A backward failed.*zero_grad"):  # noqa: PT012
        for batch in centrifuge.whole_step(completions(), model):
            backward_that_fails(model, batch, "embedding")


@pytest.mark.parametrize("then", ["a whole step", "plain passes", "the same name"])
def test_a_loop_that_is_left_and_still_referred_to(then):
    model, stock = pair("llama", EXACT)
    loop = centrifuge.whole_step(completions(), model)
    for batch in loop:
        own_loss(model, batch).backward()
        break
    with pytest.raises(RuntimeError, match="gradient is incomplete"):
        model.model.layers[0].mlp.up_proj.weight.grad.norm()
    model.zero_grad()
    if then == "the same name":
        loop = centrifuge.whole_step(completions(), model)
    steps = {"a whole step": centrifuge.whole_step(completions(), model), "plain passes": completions()}
    for each, batches in ((model, steps.get(then, loop)), (stock, completions())):
        for batch in batches:
            own_loss(each, batch).backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    del loop
    gc.collect()
    assert gradient_error(model, stock) < 1e-4


def test_a_skipped_last_micro_batch_costs_that_step_alone():
    def run(model, steps):
        for turn, batch in enumerate(steps(completions())):
            if turn < 3:
                own_loss(model, batch).backward()

    with pytest.warns(UserWarning, match="did not come as planned"):
        model, stock = loops(run)
    assert cached_rows(model, stock, completions()) == SHARED


def test_reordering_is_left_out_under_dynamic_rope():
    def run(model, steps):
        batches = of_lengths(200, 74, 120, 88)
        for batch in batches if steps is iter else steps(batches, reorder=True):
            own_loss(model, batch).backward()

    with pytest.warns(UserWarning, match="dynamic RoPE"):
        loops(run, **DYNAMIC)


# Any of it at once.

REFUSAL = r"gradient is incomplete|gradients were changed|weights changed"


def random_samples(draw):
    """Each leaves an earlier one anywhere, or has nothing in common with the others."""
    found = [[draw.randrange(3, 97) for _ in range(50)]]
    while len(found) < 24:
        kept = draw.choice(found[-4:])[: draw.choice([0, 33, 40, 48, 60])]
        found.append(kept + [draw.randrange(3, 97) for _ in range(draw.choice([2, 9, 20]) if kept else 50)])
    return [{"input_ids": x, "labels": [-100] * draw.choice([1, 30]) + x} for x in found]


@pytest.mark.parametrize("seed", range(200))
@pytest.mark.rare(when=lambda seed: seed >= 24)
def test_any_trainer_with_any_meddling_and_any_layer(seed, tmp_path):
    draw = random.Random(seed)
    kind, act = draw.choice(["Trainer", "Trainer", "SFT", "DPO", "GRPO", "RLOO"]), draw.choice([*ACTS.values()])
    where, base = draw.choice(["before", "after", "on the node"]), base_of(kind)
    ways = {
        "nothing": dict,
        "a callback": lambda: {"callbacks": [BetweenMicroBatches(act)]},
        "hooks": lambda: {"callbacks": [ClampingByHooks(where)]},
        "a subclass": lambda: {"kind": acting_after_each_backward(base, act)},
        "a subclass, later": lambda: {"kind": acting_after_each_backward(base, act, first_step=1)},
        "a loss by turn": lambda: {"kind": meddling.weighing_by_turn(base)},
    }
    way, layer = draw.choice([*ways]), draw.choice([*meddling.ODD_LAYERS, *[None] * 8])
    start = build(**DYNAMIC | {"max_position_embeddings": 54} if draw.random() < 0.2 else {})
    start = meddling.with_odd_layer(start, meddling.ODD_LAYERS[layer]) if layer else start
    options = {"per_device_train_batch_size": draw.choice([1, 2]), "max_steps": 3, "learning_rate": 0.02}
    if kind in ("Trainer", "SFT"):
        options["data"] = [x | {"labels": x["labels"][: len(x["input_ids"])]} for x in random_samples(draw)]
    try:
        compared(kind, tmp_path, start, ways[way], **options)
    except RuntimeError as error:
        if way != "a subclass, later" or not re.search(REFUSAL, str(error)):
            raise
