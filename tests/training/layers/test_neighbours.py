"""What other libraries do to a patched model: adapters, hooks, offloading, threads, and a trainer's own loss."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from models import build, gradient_error, gradients, oracle_forward, pair, step_error, tokens
from tiny import tiny
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments
from watching import ONE_STEP, SENTENCES, Dataset, Watch, rows

import centrifuge
from centrifuge._quoka import on_cpu

peft, trl = pytest.importorskip("peft"), pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def own_loss(output, labels, num_items_in_batch=None):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1)


@pytest.mark.parametrize("way", ["smoothing", "function"])
def test_a_trainers_own_loss_is_thinned(tmp_path, way):
    arguments = TrainingArguments(tmp_path, **ONE_STEP, label_smoothing_factor=0.1 * (way == "smoothing"))
    options = {"train_dataset": rows(8), "compute_loss_func": own_loss if way == "function" else None}
    stock, trainer = (
        Trainer(m, arguments, **options) for m in (build(), centrifuge.patch(build(), 0.5, select="random"))
    )
    watch = Watch(trainer)
    assert trainer.train().training_loss == pytest.approx(stock.train().training_loss)
    assert watch.logs[0]["kept_share"] == pytest.approx(0.5, abs=0.03)
    ((inputs, step),) = watch.passes
    ids, keep = inputs["input_ids"], step.keep[:, :-1]
    logits = oracle_forward(watch.oracle, step.keep, input_ids=ids).logits[:, :-1]
    F.cross_entropy(logits[keep], ids[:, 1:][keep], label_smoothing=0.1).backward()
    assert gradient_error(watch.trained, watch.oracle) < 0.05  # the odds of being kept are those of all 24 rows
    assert trainer.compute_loss_func is options["compute_loss_func"]


def adapted(model, config):
    model = peft.get_peft_model(model, config).train()
    with torch.no_grad():
        for p in (p for p in model.parameters() if p.requires_grad):
            p.add_(torch.randn_like(p), alpha=0.05)
    return model


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.mark.parametrize(
    "targets", [{"target_modules": "all-linear"}, {"target_modules": [], "target_parameters": EXPERTS}]
)
def test_adapters_that_rewrite_a_parameter(targets):
    stock, twin = (adapted(tiny("qwen3_moe"), peft.LoraConfig(r=4, **targets)) for _ in range(2))
    model = centrifuge.patch(twin, 0.5)
    for _ in range(3):
        assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-3


METHODS = {
    "LoHa": {}, "LoKr": {}, "IA3": {"feedforward_modules": ["up_proj"]}, "OFT": {"r": 4, "oft_block_size": 0},
    "Vera": {"r": 8}, "FourierFT": {"n_frequency": 20}, "HRA": {}, "VBLoRA": {"vector_length": 16, "num_vectors": 8},
    "AdaLora": {"total_step": 9}, "C3A": {"block_size": 8}, "Shira": {"r": 2}, "RandLora": {"r": 8},
    "Road": {"group_size": 8}, "Miss": {"r": 8}, "Lora": {"use_dora": True},
}  # fmt: skip


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.rare(when=lambda method: method not in ("LoHa", "LoKr"))
def test_pefts_methods(method):
    make = getattr(peft, f"{method}Config")
    stock, twin = (adapted(build(), make(target_modules=["q_proj", "up_proj"], **METHODS[method])) for _ in range(2))
    twin.load_state_dict(stock.state_dict())
    for _ in range(2):
        assert step_error(centrifuge.patch(twin, 0.5), stock, tokens(), input_ids=tokens()) < 1e-3


@pytest.mark.parametrize("hooks_first", [False, True])
def test_both_patches_outlast_accelerates_hooks(hooks_first, spy):
    stock, model, calls = build(), build(), spy(on_cpu, "attention")
    steps = [lambda: [add_hook_to_module(m, ModelHook()) for m in model.modules()]]
    steps += [lambda: centrifuge.patch_prefill(centrifuge.patch(model, 0.5), 8, chunk=8, queries=4, dense_tail=0)]
    for step in steps[:: 1 if hooks_first else -1]:
        step()
    remove_hook_from_module(model, recurse=True)
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    assert centrifuge.last_step(model).rows["dropped"] > 20
    with torch.no_grad():
        model.eval()(tokens(1, 64))
    assert calls


def test_offloading_sees_the_tape_and_not_the_replay():
    model, packed = centrifuge.patch(build(), 0.5), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x.nbytes) or x.detach(), lambda x: x):
        loss = model(tokens(), labels=tokens()).loss
        tape = len(packed)
        loss.backward()
    assert len(packed) == tape > 0


def test_four_threads_train_one_model():
    model, _ = pair(patch={"select": "loss"})

    def step(seed):
        ids = tokens(seq=16 + seed % 4, seed=seed)
        found = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
        return found, centrifuge.last_step(model).weight

    alone = list(map(step, range(24)))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(step, range(24))), alone)


@pytest.fixture
def tokenizer(saved_model):
    return AutoTokenizer.from_pretrained(saved_model, pad_token="<end>")


def one_step(make, stock, drop):
    """The gradients that the optimizer gets, from the stock model and from a patched one."""
    watches = []
    for model in (copy.deepcopy(stock), centrifuge.patch(copy.deepcopy(stock), drop)):
        trainer = make(model)
        watches.append(Watch(trainer))
        trainer.model._forward_hooks.popitem()
        trainer.train()
    return *watches, centrifuge.last_step(model).rows


@pytest.mark.parametrize("drop", [0, 0.5])
def test_trls_reward_trainer(tmp_path, tokenizer, drop):
    prompt = "Tell me, in a few plain words, about this: "
    data = Dataset.from_dict(
        {"chosen": [prompt + x for x in SENTENCES], "rejected": [prompt + x[::-1] for x in SENTENCES]}
    )
    stock = AutoModelForSequenceClassification.from_config(build(vocab_size=260, num_labels=1).config)
    options = {"args": trl.RewardConfig(tmp_path, **ONE_STEP), "train_dataset": data, "processing_class": tokenizer}
    theirs, ours, counts = one_step(lambda model: trl.RewardTrainer(model, **options), stock, drop)
    assert ours.logs[0]["loss"] == pytest.approx(theirs.logs[0]["loss"], rel=1e-4)
    assert min(counts["padding"], counts["shared"]) > 0
    assert (gradient_error(ours.trained, theirs.trained) < 1e-3) == (counts["dropped"] == 0) == (drop == 0)


@pytest.mark.parametrize("drop", [0, 0.5])
def test_trls_distillation_trainer(tmp_path, tokenizer, drop):
    data = Dataset.from_dict({"prompt": SENTENCES * 2})
    teacher = build("qwen3", vocab_size=260)
    arguments = trl.DistillationConfig(tmp_path, **ONE_STEP, max_completion_length=6)
    options = {"teacher_model": teacher, "args": arguments, "train_dataset": data, "processing_class": tokenizer}
    theirs, ours, counts = one_step(
        lambda model: trl.DistillationTrainer(model, **options), build(vocab_size=260), drop
    )
    assert ours.logs[0]["loss"] == pytest.approx(theirs.logs[0]["loss"], rel=1e-4)
    assert (gradient_error(ours.trained, theirs.trained) < 1e-3) == (counts["dropped"] == 0) == (drop == 0)
    assert gradients(ours.trained).keys() == gradients(theirs.trained).keys()


@pytest.mark.parametrize("from_init", [False, True])
def test_the_callback(tmp_path, from_init):
    model = {"model_init": lambda: build()} if from_init else {"model": build()}
    options = {"args": TrainingArguments(tmp_path, **ONE_STEP), "train_dataset": rows(8)}
    trainer = Trainer(**model, **options, callbacks=[centrifuge.PatchCallback(0.75, fused_head=True)])
    trainer.train()
    assert trainer.state.log_history[0]["kept_share"] == 0.25


def test_the_bare_callback_is_exact(tmp_path):
    options = {"args": TrainingArguments(tmp_path, **ONE_STEP | {"max_grad_norm": 1}), "train_dataset": rows(8)}
    trainers = [Trainer(build(), **options, callbacks=callbacks) for callbacks in ([centrifuge.PatchCallback()], [])]
    for trainer in trainers:
        trainer.train()
    assert trainers[0].state.log_history[0]["rows/dropped"] == 0
    assert trainers[0].state.log_history[0]["grad_norm"] == pytest.approx(trainers[1].state.log_history[0]["grad_norm"])


@pytest.mark.parametrize(
    ("options", "error"), [({"drop": 1}, ValueError), ({"dorp": 0}, TypeError), ({"select": "loss"}, ValueError)]
)
def test_the_callback_checks_its_arguments_at_once(options, error):
    with pytest.raises(error, match=next(iter(options))):
        centrifuge.PatchCallback(**options)
