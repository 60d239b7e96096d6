"""ZeRO under `Trainer`, on two ranks of DeepSpeed's CPU accelerator. The ranks run this file."""

import sys

import pytest
import torch
from models import build, without_noise
from stacks import TORCHRUN, assert_stock_update, needs, run, skipped
from tiny import tiny
from trainers import trainer_of, turns

import centrifuge

needs("deepspeed")


def train(stage, size, is_patched):
    import deepspeed
    from transformers import AutoModelForCausalLM, TrainingArguments

    deepspeed.init_distributed("gloo")
    config = {"zero_optimization": {"stage": stage}, "zero_allow_untested_optimizer": True}
    config |= dict.fromkeys(
        ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
    )
    if stage == 3:
        config["zero_optimization"] |= {"stage3_gather_16bit_weights_on_model_save": True}
        config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0}
    options = {"deepspeed": config, "ddp_backend": "gloo", "per_device_train_batch_size": size, "max_steps": 3}
    held = TrainingArguments("unused", use_cpu=True, gradient_accumulation_steps=4, **options)  # ZeRO-3 loads by it
    model, name = AutoModelForCausalLM.from_pretrained("model"), "ours" if is_patched else "stock"
    parts = {"callbacks": [centrifuge.PatchCallback(verify=True)] if is_patched else []}
    trainer = trainer_of("Trainer", name, model, turns(8) + turns(16, 1, 20), parts, **options)
    trainer.train()
    trainer.save_model()
    del held


@pytest.mark.parametrize(("stage", "size", "kind"), [(1, 1, "llama"), (2, 1, "llama"), (3, 4, "llama"), (3, 4, "lfm2")])
def test_the_update_is_stocks(stage, size, kind, tmp_path):
    (build() if kind == "llama" else without_noise(tiny(kind))).save_pretrained(tmp_path / "model")
    printed = run(tmp_path, *TORCHRUN, __file__, stage, size, DS_ACCELERATOR="cpu")
    assert_stock_update(tmp_path, "ours", "stock")
    shares = skipped(printed)
    if kind == "llama":
        assert shares["shared within a micro-batch" if stage == 3 else "shared across micro-batches"] > 0.2
    else:
        assert "ZeRO-3 or FSDP1 gathers weights inside layers that need the whole batch" in printed


if __name__ == "__main__":
    for is_patched in (False, True):
        train(*map(int, sys.argv[1:]), is_patched)
    torch.distributed.destroy_process_group()
