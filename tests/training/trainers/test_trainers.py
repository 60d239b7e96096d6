"""transformers' Trainer and TRL's trainers, unchanged but for the one line."""

import copy

import pytest
import torch
from models import build, gradient_error, token_losses, tokens
from torch.utils.flop_counter import FlopCounterMode
from trainers import CHECKPOINTING, QUIET
from transformers import AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
from watching import ONE_STEP, SENTENCES, Dataset, Watch, rows

import centrifuge
from centrifuge._training.model import head
from centrifuge._training.ops import spans_cpu
from centrifuge._training.packing.packer import Packer

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainer_with_accumulation(tmp_path, spy, checkpointing):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    arguments = TrainingArguments(tmp_path, **{CHECKPOINTING: checkpointing}, **ONE_STEP, **options)
    stock, trainer = (Trainer(m, arguments, train_dataset=rows(8)) for m in (build(), centrifuge.patch(build(), 0.5)))
    watch, backward = Watch(trainer), spy(spans_cpu, "backward")
    assert trainer.train().training_loss == pytest.approx(stock.train().training_loss)
    assert [len(call[0]) for call in backward] == [step.rows["computed"] for _, step in watch.passes for _ in range(2)]
    assert watch.error() < 1e-4
    assert sum(step.weight.sum() for _, step in watch.passes) == pytest.approx(1, abs=0.05)
    assert watch.logs[0]["kept_share"] == trainer.state.log_history[0]["kept_share"] == 0.5


def test_trainer_in_mixed_precision_never_forms_the_logits(tmp_path, spy):
    arguments = TrainingArguments(tmp_path, **ONE_STEP | {"bf16": True})
    trainer = Trainer(centrifuge.patch(build(), 0.5), arguments, train_dataset=rows(8))
    watch = Watch(trainer)
    calls = spy(head, "run_head")
    trainer.train()
    assert not calls
    assert 1e-4 < watch.error() < 6e-2


@pytest.mark.parametrize("select", ["sample", "random"])
@pytest.mark.rare(when=lambda select: select == "sample")
def test_trainer_repeats_evaluates_saves_and_resumes(tmp_path, select):
    def run(folder, **options):
        model = centrifuge.patch(build(), centrifuge.DropSchedule(0.75, 0.0), select)
        settings = {"max_steps": 4, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "learning_rate": 1e-2}
        arguments = TrainingArguments(tmp_path / folder, **QUIET, **settings)
        trainer = Trainer(model, arguments, train_dataset=rows(32), eval_dataset=rows(4))
        trainer.train(**options)
        return trainer

    first, again = run("first"), run("again")
    resumed = run("resumed", resume_from_checkpoint=tmp_path / "first/checkpoint-2")
    for other in (again, resumed):
        torch.testing.assert_close(other.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
        assert [log["kept_share"] for log in other.state.log_history if "loss" in log] == [0.25, 0.5, 0.75, 1]
    saved = type(first.model).from_pretrained(tmp_path / "first/checkpoint-4")
    assert first.evaluate()["eval_loss"] == pytest.approx(saved(tokens(4), labels=tokens(4)).loss.item())


def test_trainer_passes_on_a_reference_loss_column(tmp_path):
    data = rows(8, reference_loss=(torch.arange(24) % 2 * 100.0).expand(8, -1))
    model = centrifuge.patch(build(), 11 / 23, "excess_loss")
    trainer = Trainer(model, TrainingArguments(tmp_path, **ONE_STEP), train_dataset=data, eval_dataset=data)
    trainer.train()
    assert torch.equal(centrifuge.last_step(model).weight != 0, (torch.arange(24) % 2 == 0).expand(8, -1))
    assert trainer.evaluate()["eval_loss"] > 0


def test_trainer_warns_of_a_keep_column_that_it_removed(tmp_path):
    keep = (torch.arange(24) % 3 == 0).expand(8, -1)
    model, data = centrifuge.patch(build(), 0.5), rows(8, keep=keep)
    with pytest.warns(UserWarning, match="remove_unused_columns=False"):
        Trainer(model, TrainingArguments(tmp_path, **ONE_STEP), train_dataset=data).train()
    Trainer(model, TrainingArguments(tmp_path, remove_unused_columns=False, **ONE_STEP), train_dataset=data).train()
    assert torch.equal(centrifuge.last_step(model).keep, keep)


@pytest.fixture
def trl_parts(saved_model):
    tokenizer = AutoTokenizer.from_pretrained(saved_model, pad_token="<end>")
    return {"model": centrifuge.patch(build(vocab_size=260, pad_token_id=None), 0.5), "processing_class": tokenizer}


def share_kept(watch):
    (kwargs, step), *_ = watch.passes
    real = kwargs["attention_mask"].bool() if "attention_mask" in kwargs else torch.ones_like(step.keep)
    assert not step.keep[~real].any()
    return (step.keep.sum() / real.sum()).item()


@pytest.mark.parametrize("case", ["defaults", "packing", "completions", "lora"])
def test_sft(tmp_path, trl_parts, spy, case):
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    data = {"prompt": SENTENCES, "completion": SENTENCES[::-1]} if case == "completions" else {"text": SENTENCES}
    arguments = SFTConfig(tmp_path, packing=case == "packing", max_length=64, **ONE_STEP)
    adapter = LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM") if case == "lora" else None
    trainer = SFTTrainer(args=arguments, train_dataset=Dataset.from_dict(data), peft_config=adapter, **trl_parts)
    watch, backward, recomputed = Watch(trainer), spy(spans_cpu, "backward"), spy(spans_cpu, "forward")
    loss = trainer.train().training_loss
    ((kwargs, step),) = watch.passes
    assert ("attention_mask" in kwargs) == (case != "packing")
    assert [len(call[0]) for call in (*backward, *recomputed[-2:])] == [step.rows["computed"]] * 4
    assert watch.logs[0]["kept_share"] == pytest.approx(share_kept(watch)) == pytest.approx(0.5, abs=0.03)
    labelled = kwargs["labels"][:, 1:] != -100
    assert loss == pytest.approx((watch.oracle_losses(kwargs, step).sum() / labelled.sum()).item())
    assert (step.weight != 0).sum() == pytest.approx(labelled.sum() / 2, abs=15 if case == "completions" else 1)
    assert step.weight.sum() == pytest.approx(1, abs=0.15 if case == "completions" else 0.05)
    assert watch.error() < 1e-4


def test_trls_own_loss_with_a_balancing_term():
    from trl.trainer.utils import add_fused_lm_head

    ours, theirs = (centrifuge.patch(build("mixtral"), 0.5, select="loss") for _ in range(2))
    add_fused_lm_head(ours)
    losses = []
    for model, options in ((ours, {"fused_lm_head": True}), (theirs, {})):
        torch.manual_seed(1)
        losses.append(model(tokens(), labels=tokens(), output_router_logits=True, **options).loss)
        losses[-1].backward()
    torch.testing.assert_close(*losses)
    assert centrifuge.last_step(ours).keep.sum() < 40
    assert gradient_error(ours, theirs) < 1e-4


def test_dpo(tmp_path, trl_parts, spy):
    from trl import DPOConfig, DPOTrainer

    centrifuge.patch(trl_parts["model"], 0.5, select="random")
    data = Dataset.from_dict({"prompt": SENTENCES, "chosen": SENTENCES[::-1], "rejected": SENTENCES})
    reference = build(vocab_size=260, pad_token_id=None, initializer_range=0.05)
    trainer = DPOTrainer(args=DPOConfig(tmp_path, **ONE_STEP), train_dataset=data, ref_model=reference, **trl_parts)
    watch, backward = Watch(trainer), spy(spans_cpu, "backward")
    trainer.train()
    ((kwargs, step),) = watch.passes
    assert [len(call[0]) for call in backward] == [step.rows["computed"]] * 2
    assert share_kept(watch) == pytest.approx(0.5, abs=0.02)

    losses = watch.oracle_losses(kwargs, step)
    losses = losses.detach() + 2 * step.keep * (losses - losses.detach())
    logits = reference(kwargs["input_ids"], attention_mask=kwargs["attention_mask"]).logits
    chosen, rejected = (token_losses(logits, kwargs["labels"]).detach() - losses).sum(1).chunk(2)
    (-torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()).backward()
    assert gradient_error(watch.trained, watch.oracle) < 1e-4


@pytest.mark.parametrize(("quantile", "select"), [(0.2, "sample"), (0.8, "random"), (0.8, "sample")])
@pytest.mark.rare(when=lambda quantile: quantile == 0.8)
def test_grpo_drops_the_rows_that_its_entropy_mask_zeroed_first(tmp_path, trl_parts, spy, quantile, select):
    from trl import GRPOConfig, GRPOTrainer

    def run(drop):
        options = {"num_generations": 2, "max_completion_length": 20, "top_entropy_quantile": quantile}
        trainer = GRPOTrainer(
            args=GRPOConfig(tmp_path, **ONE_STEP, **options),
            reward_funcs=lambda completions, **_: [float(sum(map(ord, text))) for text in completions],
            train_dataset=Dataset.from_dict({"prompt": SENTENCES}),
            **trl_parts | {"model": centrifuge.patch(copy.deepcopy(trl_parts["model"]), drop, select)},
        )
        watch = Watch(trainer)
        trainer.train()
        return watch

    whole = run(0).passes[0][1].weight
    backward, watch = spy(spans_cpu, "backward"), run(0.5)
    ((kwargs, step),) = watch.passes
    labelled = (kwargs["labels"][:, 1:] != -100).sum()
    assert [len(call[0]) for call in backward] == [step.rows["computed"]] * 2
    assert 0.48 < share_kept(watch) < 0.6  # a shared row that is kept counts for each copy
    assert (whole != 0).sum() == pytest.approx(quantile * labelled, abs=2)
    if quantile < 0.5 or select == "random":  # or rows that are much attended to take some of the budget
        assert (step.weight != 0).sum() > 0.9 * min(quantile, 0.5) * labelled
    assert not step.weight[whole == 0].any()
    if quantile < 0.5:
        torch.testing.assert_close(step.weight, whole)
    assert watch.error() < 1e-4


PROMPTS = [f"{text} {text} Now answer this, in a few words:" for text in SENTENCES]


def trl_trainer(kind, folder, model, tokenizer):
    import trl

    options = QUIET | {"max_steps": 2, "save_strategy": "no", "optim": "sgd", "learning_rate": 0.01}
    options |= {"output_dir": folder, "per_device_train_batch_size": 4}
    data = {"prompt": PROMPTS[:1] * 4, "completion": SENTENCES}
    extra = {"ref_model": copy.deepcopy(model)} if kind in ("DPO", "KTO") else {}
    if kind == "DPO":
        data = {"prompt": PROMPTS, "chosen": SENTENCES, "rejected": SENTENCES[::-1]}
    elif kind == "KTO":
        data["label"] = [True, False] * 2
    elif kind != "SFT":
        data = {"prompt": PROMPTS}
        options |= {"num_generations": 4, "max_completion_length": 6, "gradient_accumulation_steps": 2, "beta": 0.0}
        extra = {"reward_funcs": lambda completions, **_: [float(sum(map(ord, text))) for text in completions]}
    arguments = getattr(trl, f"{kind}Config")(**options)
    parts = {"model": model, "args": arguments, "train_dataset": Dataset.from_dict(data), "processing_class": tokenizer}
    return getattr(trl, f"{kind}Trainer")(**parts, **extra)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "RLOO", "GRPO"])
def test_exact_savings_under_trl_end_at_the_stock_weights(kind, tmp_path, trl_parts, spy):
    import trl.trainer.utils

    start, changes = centrifuge.unpatch(trl_parts["model"]), []
    for patched in (False, True):
        trainer = trl_trainer(kind, tmp_path, copy.deepcopy(start), trl_parts["processing_class"])
        if patched:
            centrifuge.patch(trainer.model, drop=0)
            passes, heads = spy(Packer, "end"), spy(trl.trainer.utils._ChunkedLogProbFunction, "apply")
        trainer.train()
        before, after = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in (start, trainer.model))
        changes.append(after - before)
    assert (changes[1] - changes[0]).norm() < 1e-3 * changes[0].norm()
    logs = trainer.state.log_history[1]
    assert sum(share for name, share in logs.items() if name.startswith("rows/")) == pytest.approx(1)
    assert logs["rows/shared"] > (0.6 if kind in ("RLOO", "GRPO") else 0.2)  # a micro-batch is one group
    assert all(len(call[0]) < 250 for call in heads)
    if kind in ("DPO", "KTO"):
        assert passes[-1][0].packing.copies > 0
        assert len(passes) >= 4  # the reference model's too
        assert "forward" not in vars(trainer.ref_model.model)


@pytest.mark.parametrize("layout", ["packing", "padding_free"])
def test_a_system_prompt_is_computed_once_in_trls_flat_batches(layout, tmp_path, trl_parts):
    """It is four fifths of each sample, and has labels, so the head must share it too."""
    from trl import SFTConfig, SFTTrainer

    ids, start, flops, changes, losses = tokens(8, 60), centrifuge.unpatch(trl_parts["model"]), [], [], []
    ids[:, :48] = ids[0, :48].clone()
    options = ONE_STEP | {"optim": "sgd", "learning_rate": 0.1, layout: True, CHECKPOINTING: False, "max_steps": 2}
    options |= {"max_length": 480} if layout == "packing" else {"max_length": None}
    for patched in (False, True):
        model = centrifuge.patch(copy.deepcopy(start)) if patched else copy.deepcopy(start)
        data, counter = Dataset.from_dict({"input_ids": ids}), FlopCounterMode(display=False)
        trainer = SFTTrainer(
            model, SFTConfig(tmp_path, **options), train_dataset=data, processing_class=trl_parts["processing_class"]
        )
        trainer.add_callback(InTheSecondStep(counter))
        trainer.train()
        flops.append(sum(n for op, n in counter.get_flop_counts()["Global"].items() if "mm" in str(op)))
        changes.append(
            torch.cat([(a - b).flatten() for a, b in zip(model.parameters(), start.parameters(), strict=True)])
        )
        losses.append(trainer.state.log_history[0]["loss"])
    assert (changes[1] - changes[0]).norm() < 1e-3 * changes[0].norm()
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert flops[1] <= 0.36 * flops[0]


class InTheSecondStep(TrainerCallback):
    def __init__(self, context):
        self.context = context

    def on_step_begin(self, args, state, *_, **__):
        if state.global_step == 1:
            self.context.__enter__()

    def on_pre_optimizer_step(self, args, state, *_, **__):
        if state.global_step == 1:
            self.context.__exit__(None, None, None)
