"""Trainers share prefixes across their micro-batches, with no setting changed."""

import copy
from collections import Counter

import pytest
import torch
from micro_batches import HAS_SHORTCUT
from models import build, tokens, without_noise
from tiny import tiny
from trainers import assert_same_update, logged, trainer_of, turns, update_of
from transformers import Trainer

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of

pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def rows(monkeypatch):
    """The rows that the first layers' MLPs get, with and without gradient, outside the probes."""
    from transformers.models.llama.modeling_llama import LlamaMLP

    from centrifuge._training import provenance
    from centrifuge._training.probe import schedule

    found, stock, check = Counter(), LlamaMLP.forward, schedule.probe

    def forward(self, x):
        found[torch.is_grad_enabled()] += x.shape[:2].numel()
        return stock(self, x)

    def unseen(*args):
        before = found.copy()
        facts = check(*args)
        dict.update(found, {key: before[key] for key in found})
        return facts

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    monkeypatch.setattr(schedule, "probe", unseen)
    monkeypatch.setattr(provenance, "_LIBRARIES", {*provenance._LIBRARIES, __name__})  # this counting changes nothing
    return found


def both(kind, folder, rows=None, start=None, parts=None, patch=None, **options):
    """The stock trainer and the patched one, after checking their updates; and the ratios of their `rows`."""
    start, trainers, updates, counts = start or build(), [], [], []
    for patched in (False, True):
        torch.manual_seed(0)
        model = centrifuge.patch(copy.deepcopy(start), **patch or {}) if patched else copy.deepcopy(start)
        trainers.append(trainer_of(kind, folder, model, parts=copy.deepcopy(parts), **options))
        updates.append(update_of(trainers[-1]))
        counts.append(Counter(rows or {}))
        (rows or {}).clear()
    assert_same_update(*updates[::-1])
    assert logged(trainers[1], "loss") == pytest.approx(logged(trainers[0], "loss"), rel=1e-3, abs=1e-5)
    return *trainers, {grad: counts[1][grad] / count for grad, count in counts[0].items()}


@pytest.mark.parametrize("kind", ["Trainer", "SFT"])
def test_a_sample_for_each_turn(kind, tmp_path, rows):
    _, ours, work = both(kind, tmp_path, rows)
    assert logged(ours, "rows/cached") == [pytest.approx(3 / 10)] * 2
    # SFT checkpoints. The first of its two runs then takes only the last turn's 36 rows, and 16 more.
    assert work[True] == pytest.approx((144 + 36 + 16) / 720 if kind == "SFT" and HAS_SHORTCUT else 4 / 10)
    assert not {"training_step", "_prepare_inputs"} & vars(ours).keys()


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.rare(when=lambda kind, lora: kind == "KTO" and lora)
def test_preferences_under_one_system_prompt(kind, lora, tmp_path, rows):
    from peft import LoraConfig

    parts = {"peft_config": LoraConfig(r=4, init_lora_weights=False, target_modules="all-linear")} if lora else None
    _, ours, work = both(kind, tmp_path, rows, parts=parts)
    assert min(logged(ours, "rows/cached")) > 0.18
    assert work[True] < 0.3
    assert work[False] < 0.4  # the reference's rows, and the policy's first forward of the prompt


GENERATIONS = {
    "defaults": {},
    "two groups a step": {"gradient_accumulation_steps": 8},
    "two steps a generation": {"steps_per_generation": 8},
    "two generations a step": {"steps_per_generation": 4, "gradient_accumulation_steps": 8},
    "two passes a step": {"steps_per_generation": 4, "num_iterations": 2, "gradient_accumulation_steps": 8},
    "two passes": {"num_iterations": 2},
    "a loss by micro-batch": {"loss_type": "bnpo", "gradient_accumulation_steps": 8},
}


@pytest.mark.parametrize(("kind", "case"), [*(("GRPO", case) for case in GENERATIONS), ("RLOO", "defaults")])
@pytest.mark.filterwarnings("ignore:Centrifuge leaves the samples.*the bnpo loss")
@pytest.mark.rare(when=lambda case: case in ("two generations a step", "two passes a step", "a loss by micro-batch"))
def test_groups_of_completions(kind, case, tmp_path, rows):
    stock, ours, work = both(kind, tmp_path, rows, **GENERATIONS[case])
    assert ours.state.log_history[0]["reward"] == stock.state.log_history[0]["reward"]
    # With two passes in a step, whole completions come twice. They are cached too, which moves work out of the graph.
    limits = {"two steps a generation": (0.7, 0.75), "two passes a step": (0.15, 0.85)}
    with_gradient, without = limits.get(case, (0.36, 0.75))
    assert work[True] < with_gradient
    assert work[False] < without


def test_a_groups_prompt_is_read_once_by_generation_and_by_the_reference(tmp_path, rows):
    build().save_pretrained(tmp_path / "start")
    start = type(build()).from_pretrained(tmp_path / "start")
    _, ours, work = both("GRPO", tmp_path, rows, start, beta=0.1, max_steps=1)
    generation, reference, cached = (50 + 4 * 5, 4 * 55), (50 + 4 * 6, 4 * 56), (50, 0)
    assert work[False] == pytest.approx(sum(x[0] for x in (generation, reference, cached)) / (4 * 111), abs=0.02)
    assert patch_of(ours.ref_model, TRAINING) is None


@pytest.mark.parametrize("case", ["hybrid", "sliding window", "dropout"])
def test_generation_samples_what_the_stock_model_does(case):
    stock = {"hybrid": lambda: tiny("qwen3_5_text"), "dropout": lambda: build("gpt2")}.get(
        case, lambda: build("gemma2")
    )()
    stock = stock.train() if case == "dropout" else without_noise(stock)
    model, ids, sizes = centrifuge.patch(copy.deepcopy(stock)), tokens(2, 12)[[0, 1, 0, 0, 1]], []
    patch_of(model, TRAINING).reads_prompts_once = True
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: sizes.append(len(args[0])))
    options, found = {"do_sample": True, "max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0}, []
    for each in (model, stock):
        torch.manual_seed(0)
        found.append(each.generate(ids, attention_mask=torch.arange(12) >= 3 * (ids[:, :1] == ids[0, 0]), **options))
    assert torch.equal(*found)
    assert sizes == [2, *[5] * (5 if case == "dropout" else 4)]


def test_a_short_last_step_evaluation_and_resuming(tmp_path):
    from datasets import Dataset

    data = turns(3)[:11]
    options = {"max_steps": -1, "num_train_epochs": 2, "eval_strategy": "steps", "eval_steps": 1, "data": data}
    options |= {"parts": {"eval_dataset": Dataset.from_list(data[:2])}, "save_strategy": "steps", "save_steps": 2}
    stock, ours, _ = both("Trainer", tmp_path, **options)
    assert [x > 0 for x in logged(ours, "rows/cached")] == [True] * 6
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4)
    resumed = trainer_of("Trainer", tmp_path / "resumed", centrifuge.patch(build()), **options)
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), ours.model.state_dict(), rtol=0, atol=0)


def test_a_trainer_with_a_loss_of_its_own_keeps_its_order(tmp_path):
    class Weighing(Trainer):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            return self.calls * super().compute_loss(*args, **kwargs)

    _, ours, _ = both("Trainer", tmp_path, data=turns()[::-1], parts={"kind": Weighing})
    assert logged(ours, "rows/cached") == [0, pytest.approx(0.3)]  # the first step is watched


def test_experts_with_trls_balancing_loss(tmp_path):
    _, ours, _ = both("SFT", tmp_path, start=build("mixtral", router_jitter_noise=0.0, router_aux_loss_coef=0.5))
    assert ours.aux_loss_enabled
    assert logged(ours, "rows/cached") == [pytest.approx(3 / 10)] * 2


def test_it_can_be_turned_off(tmp_path):
    assert logged(both("Trainer", tmp_path, patch={"whole_step": False})[1], "rows/cached") == [0, 0]


def test_filtering(tmp_path):
    trainer = trainer_of("GRPO", tmp_path, centrifuge.patch(build(), 0.5))
    trainer.train()
    assert min(logged(trainer, "rows/cached")) > 0.4
    assert logged(trainer, "kept_share") == [pytest.approx(0.5, abs=0.08)] * 2
