"""`verify`, the summary of a run, and the record that it leaves."""

import copy
import json
import re
import shutil
from pathlib import Path

import meddling
import pytest
import torch
from micro_batches import completions
from models import build
from trainers import base_of, logged, trainer_of, turns, update_of
from transformers import TrainerCallback

import centrifuge
from centrifuge._training.prefixes import cache, gradients
from centrifuge._training.trainers import record, safety

pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SAMPLE = Path(__file__).parents[2] / "samples/run-v1.json"
LINE = (
    r"Step (\d+) was computed with Centrifuge and without\. The gradients (?:differ|are the same,) (.*?)\.\n"
    r"centrifuge: They differ by (\S+) of the gradient's norm\. Rounding alone moves it by \S+, and .*\n"
    r"centrifuge: Step \1: \S+ s with Centrifuge, \S+ s without\."
)


def with_callback(kind, folder, patch, model=None, parts=None, **options):
    parts = (parts or {}) | {"callbacks": [centrifuge.PatchCallback(**patch)]}
    return trainer_of(kind, folder, model or build(), parts=parts, **options)


@pytest.mark.parametrize(("kind", "drop"), [("Trainer", 0), ("SFT", 0), ("DPO", 0), ("GRPO", 0), ("SFT", 0.5)])
def test_verifying_leaves_the_run_as_it_would_have_been(kind, drop, tmp_path, capsys):
    from peft import LoraConfig

    lora = LoraConfig(r=4, init_lora_weights=False, target_modules="all-linear", lora_dropout=0.2)
    found = []
    for verify in (False, True):
        parts = {} if kind == "Trainer" else {"peft_config": copy.deepcopy(lora)}
        trainer = with_callback(kind, tmp_path, {"drop": drop, "verify": verify}, parts=parts)
        update = update_of(trainer)
        logs = [{name: x for name, x in log.items() if "time" not in name} for log in trainer.state.log_history[:2]]
        found.append((update, torch.get_rng_state(), logs))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    ((step, meaning, difference),) = re.findall(LINE, capsys.readouterr().err)
    assert (step, meaning) == ("1", "because drop makes the gradient approximate" if drop else "within rounding")
    assert 0.05 < float(difference) < 2 if drop else 0 < float(difference) < 1e-4


def test_a_wrong_gradient_stops_the_run_before_any_weight_changes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cache._Read, "backward", staticmethod(lambda ctx, gradient: (None, None)))
    trainer = with_callback("Trainer", tmp_path, {"verify": True})
    with pytest.raises(RuntimeError, match="is not the one without it"):
        trainer.train()
    assert re.search(LINE, capsys.readouterr().err)[2] == "beyond rounding"
    torch.testing.assert_close(trainer.model.state_dict(), build().state_dict(), rtol=0, atol=0)


def answers(seed=1):
    """Four to one prompt of 64 tokens."""
    return [{name: x[0].tolist() for name, x in batch.items()} for batch in completions(4, 64, 72, seed)]


def lose_a_quarter(monkeypatch):
    def backward(ctx, gradient):
        return (gradient + 0.75 * ctx.pending_grad.index_select(0, ctx.slots)).to(gradient.dtype), None, None

    monkeypatch.setattr(cache.AddPendingGrad, "backward", staticmethod(backward))


def in_16_bits(way, folder, seed=1):
    model = build().bfloat16() if way == "weights" else build()
    return with_callback(
        "Trainer", folder, {"verify": True}, model, data=answers(seed), bf16=way == "autocast", max_steps=1
    )


@pytest.mark.parametrize("way", ["weights", "autocast"])
def test_in_bf16_a_lost_quarter_of_a_prefixs_gradient_is_caught(way, tmp_path, monkeypatch):
    lose_a_quarter(monkeypatch)
    with pytest.raises(RuntimeError, match=r"For model\.\S+, it differs by"):
        in_16_bits(way, tmp_path).train()


@pytest.mark.parametrize("way", ["weights", "autocast"])
def test_in_bf16_twenty_right_runs_pass(way, tmp_path, capsys):
    for seed in range(20):
        in_16_bits(way, tmp_path, seed).train()
    assert [line[1] for line in re.findall(LINE, capsys.readouterr().err)] == ["within rounding"] * 20


@pytest.mark.parametrize("case", ["a callback clips", "a subclass clips", "a loss by turn", "a loss by micro-batch"])
def test_it_catches_what_a_guard_has_missed(case, tmp_path, monkeypatch):
    monkeypatch.setattr(safety, "read_code", lambda _: safety.TrainerCode(None, None))
    monkeypatch.setattr(safety, "_callback_obstacle", lambda _: None)
    monkeypatch.setattr(gradients.GradientWatch, "start", lambda _: None)
    kinds = {
        "a subclass clips": meddling.acting_after_each_backward(base_of("Trainer"), meddling.clip),
        "a loss by turn": meddling.weighing_by_turn(base_of("Trainer")),
        "a loss by micro-batch": type("Own", (base_of("GRPO"),), {"_compute_loss": meddling.mean_over_the_micro_batch}),
    }
    parts = {"kind": kinds[case]} if case in kinds else {}
    if case == "a loss by micro-batch":
        trainer = with_callback("GRPO", tmp_path, {"verify": True}, parts=parts, per_device_train_batch_size=2)
    else:
        trainer = with_callback("Trainer", tmp_path, {"verify": True}, parts=parts, data=answers()[::-1])
    if case == "a callback clips":
        trainer.add_callback(meddling.BetweenMicroBatches(meddling.clip))
    with pytest.raises(RuntimeError, match="is not the one without it"):
        trainer.train()


def test_under_a_subclass_it_checks_the_sharing_that_follows_the_watched_step(tmp_path, monkeypatch):
    lose_a_quarter(monkeypatch)
    parts = {"kind": meddling.weighing_by_turn(base_of("Trainer"))}
    with pytest.raises(RuntimeError, match="is not the one without it"):
        with_callback("Trainer", tmp_path, {"verify": True}, parts=parts).train()


class SteppingInTheBackward(TrainerCallback):
    def __init__(self, way):
        self.way = way

    def on_train_begin(self, args, state, control, model, **_):
        optimizers = {p: torch.optim.AdamW([p], 0.01) for p in model.parameters()}

        def by_an_optimizer(p):
            optimizers[p].step()
            optimizers[p].zero_grad()

        def by_hand(p):
            p.data -= 0.1 * p.grad + 0.01
            p.grad = None

        for p in model.parameters():
            p.register_post_accumulate_grad_hook(by_hand if self.way == "by hand" else by_an_optimizer)


def stepping_twice(base):
    class Stepping(base):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            self.optimizer.step()
            return loss

    return Stepping


@pytest.mark.filterwarnings("ignore:Centrifuge computes")
@pytest.mark.parametrize("case", ["by an optimizer", "by hand", "in training_step", "a counting callback and loss"])
def test_it_steps_no_optimizer_and_advances_no_counter(case, tmp_path, capsys):
    found = []
    for verify in (False, True):
        base, counting = base_of("Trainer"), meddling.BetweenMicroBatches(meddling.clip)
        kinds = {
            "in training_step": stepping_twice(base),
            "a counting callback and loss": meddling.weighing_by_turn(base),
        }
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "adamw_torch"}
        trainer = with_callback(
            "Trainer", tmp_path, {"verify": verify}, parts={"kind": kinds.get(case, base)}, **options
        )
        trainer.add_callback(counting if case in kinds else SteppingInTheBackward(case))
        found.append((update_of(trainer), counting.calls))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert re.search(LINE, capsys.readouterr().err)[2] == "within rounding"


def test_a_step_with_no_gradient_leaves_it_to_the_next(tmp_path, capsys):
    trainer, rewards = with_callback("GRPO", tmp_path, {"verify": True}), iter([[1.0] * 4, [0.0, 1.0, 2.0, 3.0]])
    trainer.reward_funcs[0] = lambda **_: next(rewards)
    trainer.train()
    assert [line[0] for line in re.findall(LINE, capsys.readouterr().err)] == ["2"]


def test_mixed_precision_is_within_rounding(tmp_path, capsys):
    with_callback("Trainer", tmp_path, {"verify": True}, bf16=True, max_steps=1).train()
    _, meaning, difference = re.search(LINE, capsys.readouterr().err).groups()
    assert (float(difference) > 1e-4, meaning) == (True, "within rounding")


def test_the_summary(tmp_path, capsys):
    with_callback("Trainer", tmp_path, {}).train()
    assert capsys.readouterr().err.splitlines()[-2:] == [
        "centrifuge: Of 720 tokens, padding included, 70.0% were computed in full. The gradient was exact.",
        "centrifuge: Skipped: 30.0% shared across micro-batches.",
    ]
    with pytest.warns(UserWarning, match="dropout or noise changes the embeddings"):
        with_callback("Trainer", tmp_path, {}, build("gpt2")).train()
    assert re.search("Skipped: none.\n.*Why no more was saved: .*changes the embeddings.*\n", capsys.readouterr().err)
    with_callback("Trainer", tmp_path, {}, data=turns(8, 1)).train()
    assert "Too few samples of a step start with the same 32 tokens" in capsys.readouterr().err


def test_the_record_of_an_approximate_run_outlasts_an_exact_continuation(tmp_path):
    def run(folder, drop, steps, **options):
        trainer = trainer_of(
            "Trainer",
            tmp_path / folder,
            centrifuge.patch(build(), drop),
            save_strategy="steps",
            save_steps=1,
            max_steps=steps,
        )
        trainer.train(**options)
        assert len(logged(trainer, "loss")) == steps
        return [record.read(tmp_path / folder / name) for name in ("", f"checkpoint-{steps}")]

    assert [x["exact"] for x in run("exact", 0, 1)] == [True, True]
    assert run("filtered", 0.5, 1) == [json.loads(SAMPLE.read_text()) | {"centrifuge": centrifuge.__version__}] * 2
    shutil.copy(SAMPLE, tmp_path / "filtered/checkpoint-1" / record.NAME)
    later = run("later", 0, 2, resume_from_checkpoint=str(tmp_path / "filtered/checkpoint-1"))
    assert [(x["exact"], x["settings"]["drop"]) for x in later] == [(False, 0)] * 2


@pytest.mark.parametrize(
    ("old", "new", "message"), [('"version": 1', '"version": 2', "upgrade"), ("}", "", "not a whole")]
)
def test_a_record_that_cannot_be_read(old, new, message, tmp_path):
    (tmp_path / record.NAME).write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        record.read(tmp_path)


def test_a_frameworks_own_sequence_parallelism_is_refused(tmp_path):
    trainer = with_callback("Trainer", tmp_path, {})
    trainer.args.sequence_parallel_size = 2
    with pytest.raises(NotImplementedError, match="Set sequence_parallel_size to 1"):
        trainer.train()
