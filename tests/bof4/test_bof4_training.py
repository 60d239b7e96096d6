"""QLoRA, alone and with the filtered backward."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backends import Ops
from bof4_models import assert_same, dense_twin, load, logits, quantized_names
from bof4_pairs import qlora_pair
from models import build, checkpointed, gradient_error, step_error, tokens
from qlora import adapted, peft

import centrifuge
from centrifuge._bof4 import products
from centrifuge._hf.wrapper import Hook

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {}), ("qwen2", {"use_dora": True})])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.rare(when=lambda family, checkpointing: checkpointing and family != "llama")
def test_gradients_are_those_on_the_dequantized_weights(family, options, checkpointing):
    model, twin = qlora_pair(family, **options)
    if checkpointing:
        checkpointed(model)
    for each in (model, twin):
        torch.manual_seed(2)
        each(input_ids=tokens(), labels=tokens()).loss.backward()
    assert gradient_error(model, twin) < 1e-4
    assert step_error(centrifuge.patch(model, 0.5), twin, tokens(), input_ids=tokens()) < 1e-4


@pytest.mark.parametrize("is_hooked", [False, True])
def test_the_filtered_backward_runs_on_kept_rows_and_repeats_no_product(is_hooked):
    model = centrifuge.patch(qlora_pair()[0], 0.5)
    for layer in model.get_decoder().layers if is_hooked else ():
        layer.mlp.register_forward_hook(Hook(lambda *_: None))  # as a library's, which leaves the layer whole
    loss = model(input_ids=tokens(), labels=tokens()).loss
    with Ops() as ops:
        loss.backward()
    assert not ops.calls[products._LINEAR]
    gradients = ops.calls[products._INPUT_GRADIENT]
    kept = centrifuge.last_step(model).rows["computed"]
    assert [dy.shape[:-1].numel() for dy, *_ in gradients] == [kept] * 11  # the first q, k and v need none
    assert kept < 40


def test_quantizing_a_patched_model_whose_norms_and_biases_train():
    stock = build("qwen2")
    model = centrifuge.quantize(centrifuge.patch(copy.deepcopy(stock), 0.5))
    twin = dense_twin(model, stock)
    for name in quantized_names(model):
        twin.get_submodule(name).weight.requires_grad_(False)
    assert step_error(model, twin, tokens(), input_ids=tokens()) < 1e-4


def test_a_head_that_the_user_quantized():
    model, twin = qlora_pair()
    head = centrifuge.nn.BOF4Linear.from_linear(model.lm_head)
    model.get_base_model().lm_head = head
    twin.lm_head.weight.detach().copy_(head.dequantize())
    assert step_error(centrifuge.patch(model, 0.5), twin, tokens(), input_ids=tokens()) < 1e-4


def test_trl_adds_the_adapters_and_trains(saved_model, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    options = {"max_steps": 2, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    trainer = trl.SFTTrainer(
        load(saved_model, quantization_config=centrifuge.BOF4Config()),
        trl.SFTConfig(str(tmp_path), **options),
        train_dataset=datasets.Dataset.from_dict({"text": ["Some text to train on."] * 8}),
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    )
    trainer.train()
    assert [bool(p.any()) for name, p in trainer.model.named_parameters() if "lora_B" in name] == [True] * 8


def test_preparing_for_kbit_training_changes_no_code():
    model = centrifuge.quantize(build().bfloat16())
    before = copy.deepcopy(model.model.layers[0].mlp)
    model = adapted(peft.prepare_model_for_kbit_training(model))
    assert model.get_decoder().gradient_checkpointing
    assert not hasattr(model, "is_loaded_in_4bit")
    assert_same(model.get_base_model().model.layers[0].mlp.up_proj.base_layer, before.up_proj)
    model(input_ids=tokens(), labels=tokens()).loss.backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters() if p.requires_grad)
    with pytest.raises(NotImplementedError, match="base model first"):
        centrifuge.quantize(adapted(build()))


def test_preparing_turns_checkpointing_on_whichever_is_imported_first():
    script = "from peft import prepare_model_for_kbit_training as prepare; import centrifuge, models\n"
    script += "small = lambda: centrifuge.quantize(models.build())\n"
    script += "found = prepare(small()), prepare(small(), False), prepare(models.build())\n"
    script += "print(*(x.model.gradient_checkpointing for x in found))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1], text=True)
    assert printed.split() == ["True", "False", "False"]


def test_the_trainer_trains_and_the_adapter_reloads(tmp_path):
    from transformers import Trainer, TrainingArguments

    base = centrifuge.quantize(build())
    base.save_pretrained(tmp_path / "base")
    model, data = adapted(load(tmp_path / "base")), [{"input_ids": x, "labels": x} for x in tokens(4)]
    arguments = TrainingArguments(tmp_path, max_steps=12, learning_rate=1e-2, use_cpu=True, report_to=[], save_steps=12)
    before = model(input_ids=tokens(4), labels=tokens(4)).loss
    Trainer(centrifuge.patch(model, 0.5), arguments, train_dataset=data).train()
    assert model.eval()(input_ids=tokens(4), labels=tokens(4)).loss < 0.9 * before
    adapter = tmp_path / "checkpoint-12"
    for again in (peft.PeftModel.from_pretrained(base, adapter), load(adapter)):
        torch.testing.assert_close(logits(again), logits(model))
    with pytest.raises(ValueError, match="adapters"):
        Trainer(load(tmp_path / "base"), arguments)
