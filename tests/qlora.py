"""4-bit bases as users make them, and adapters on them."""

import pytest
import torch
from models import tokens
from transformers import AutoModelForCausalLM

import centrifuge

peft = pytest.importorskip("peft")


def adapted(model, size=0.1, **options):
    torch.manual_seed(1)
    options = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for name, p in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            p.detach().normal_(0, size)
    return model.train()


@torch.no_grad()
def logits(model):
    return model.eval()(tokens() % model.config.get_text_config().vocab_size).logits


def trained_on(case, dense, folder):
    """With other options than the default ones."""
    load, options = AutoModelForCausalLM.from_pretrained, {"block_size": 32, "skip": ["layers.0.mlp.gate_proj"]}
    calibration = tokens() if "calibrated" in case else None
    if "at load" in case:
        return load(dense, quantization_config=centrifuge.BOF4Config(**options, calibration=calibration))
    model = load(dense, dtype=torch.bfloat16 if case == "bfloat16" else "auto")
    model = centrifuge.quantize(model, centrifuge.BOF4Config(**options), calibration=calibration)
    if case == "checkpoint":
        model.save_pretrained(folder / "base")
    return load(folder / "base") if case == "checkpoint" else model
