"""With TRL's own defaults, nothing is computed twice, and the update and the logs are stock's."""

import copy

import pytest
import torch
from models import FAMILIES, SHAPE, build, tokens, words
from trainers import SINGLY, assert_same_update, logged, tokenizer, update_of
from transformers import AutoModelForSequenceClassification, LlamaConfig, TrainerCallback

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge.cli._bench.trainer_cases import LayerGemms

trl = pytest.importorskip("trl")
Dataset = pytest.importorskip("datasets").Dataset


class ThirdStep(TrainerCallback):
    """Counts the work of all layers in that step, with its generation. The first two probe the model."""

    def __init__(self, model):
        self.counter = LayerGemms(model)

    def on_step_begin(self, args, state, *_, **__):
        if state.global_step == 2:
            self.counter.__enter__()

    def on_pre_optimizer_step(self, args, state, *_, **__):
        if state.global_step == 2:
            self.counter.__exit__(None, None, None)


def model(**options):
    """No other matrix has the shape of one in a layer."""
    return build(max_position_embeddings=256, **options)


def questions(system=192, count=16):
    start = words(tokens(1, system)[0])
    return [{"prompt": f"{start} w{3 + i} {words(x[: 3 + i % 7])}"} for i, x in enumerate(tokens(count, 10, 2))]


def by_sum(completion_ids, **_):
    return [float(sum(x) % 7) for x in completion_ids]


def both(kind, folder, data, parts, **options):
    """Returns the two trainers, and our work over stock's."""
    options = (
        SINGLY
        | {"max_steps": 3, "per_device_train_batch_size": 4, "generation_kwargs": {"suppress_tokens": [0, 2]}}
        | options
    )
    trainers, updates, work = [], [], []
    for patches in (True, False):
        own = centrifuge.patch(model()) if patches else model()
        arguments = getattr(trl, f"{kind}Config")(folder, **options)
        given = {"args": arguments, "train_dataset": Dataset.from_list(data), "processing_class": tokenizer()}
        trainers.append(getattr(trl, f"{kind}Trainer")(own, **given, **copy.deepcopy(parts)))
        trainers[-1].add_callback(clock := ThirdStep(own))
        updates.append(update_of(trainers[-1]))
        work.append(clock.counter.operations)
    assert_same_update(*updates)
    print(f"{kind}: {work[0] / work[1]:.3f} of stock's work")
    return *trainers, work[0] / work[1]


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_a_system_prompt_behind_left_padding(kind, tmp_path):
    options = {"num_generations": 4, "max_completion_length": 16, "beta": 0.0}
    ours, stock, work = both(kind, tmp_path, questions(), {"reward_funcs": by_sum}, **options)
    assert logged(ours, "reward") == logged(stock, "reward")
    assert work <= 0.19


@pytest.mark.parametrize(("size", "count"), [(8, 1), (2, 4)])
def test_a_teacher(size, count, tmp_path):
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": count, "max_completion_length": 16}
    ours, stock, work = both(
        "Distillation", tmp_path, questions(), {"teacher_model": model(initializer_range=0.08)}, **options
    )
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-3)
    assert work <= 0.35
    assert not any(patch_of(teacher, TRAINING) for teacher in ours.teacher_models.values())


def test_a_reward_model(tmp_path):
    config = LlamaConfig(**SHAPE | FAMILIES["llama"] | {"max_position_embeddings": 256}, num_labels=1)
    parts = {
        "reward_funcs": AutoModelForSequenceClassification.from_config(config),
        "reward_processing_classes": tokenizer(),
    }
    ours, stock, work = both(
        "GRPO", tmp_path, questions(), parts, num_generations=4, max_completion_length=16, beta=0.0
    )
    assert logged(ours, "reward") == pytest.approx(logged(stock, "reward"), rel=1e-4)
    assert work <= 0.19


def half_alike(completion_ids, **_):
    """Every other group has one reward for all."""
    return [float(i % 4) * (i // 4 % 2) for i, _ in enumerate(completion_ids)]


@pytest.mark.parametrize(("kind", "system"), [("GRPO", 8), ("RLOO", 8), ("GRPO", 96)])
def test_groups_with_no_advantage_have_no_backward(kind, system, tmp_path):
    data = [{"prompt": words(x)} for x in tokens(16, 16)] if system == 8 else questions(system)
    options = {"num_generations": 4, "max_completion_length": 48, "beta": 0.0}
    ours, stock, work = both(kind, tmp_path, data, {"reward_funcs": half_alike}, **options)
    assert work <= (0.70 if kind == "GRPO" else 0.75)  # RLOO scores its completions once more
    assert min(logged(ours, "rows/no_gradient")) > (0.45 if system == 8 else 0.15)
    assert logged(ours, "rows/dropped") == [0] * 3
    assert patch_of(ours.model, TRAINING).history.has_filtered is False
    for name in ("loss", "reward", "entropy", "frac_reward_zero_std", "num_tokens", "grad_norm"):
        assert logged(ours, name) == pytest.approx(logged(stock, name), rel=1e-3, abs=1e-6)


def test_with_a_kl_term_they_have_one(tmp_path):
    model().save_pretrained(tmp_path / "start")
    start = type(model()).from_pretrained(tmp_path / "start")
    arguments = trl.GRPOConfig(tmp_path, **SINGLY, num_generations=4, max_completion_length=6, beta=0.1)
    trainer = trl.GRPOTrainer(
        centrifuge.patch(start), half_alike, arguments, Dataset.from_list(questions(8)), processing_class=tokenizer()
    )
    trainer.train()
    assert logged(trainer, "rows/no_gradient") == [0, 0]


def test_dpos_precomputed_reference(tmp_path):
    data = [x | {"chosen": " w5 w6 w7", "rejected": " w8 w9"} for x in questions(count=64)]
    found, work = [], []
    for is_ours in (False, True):
        policy, reference = (
            centrifuge.patch(model()) if is_ours else model(),
            model(initializer_range=0.08),
        )
        arguments = trl.DPOConfig(
            tmp_path, **SINGLY | {"per_device_train_batch_size": 4}, precompute_ref_log_probs=True
        )
        with LayerGemms(policy) as counter:
            trainer = trl.DPOTrainer(
                policy, reference, arguments, train_dataset=Dataset.from_list(data), processing_class=tokenizer()
            )
        found.append(torch.tensor(trainer.train_dataset["ref_chosen_logps"][:]))
        work.append(counter.operations)
        assert patch_of(reference, TRAINING) is None
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert work[1] < 0.4 * work[0]
