"""Mixtures of experts, and adapters on them."""

import pytest
import torch
from models import FAMILIES, build

peft = pytest.importorskip("peft")


def mixture(family, **options):
    sizes = (
        FAMILIES["qwen2_moe"] if family == "qwen3_moe" else {"router_jitter_noise": 0.0} if family == "mixtral" else {}
    )
    model = build(family, **sizes | options)
    for name, bias in model.named_parameters():
        if name.endswith("_bias"):
            bias.data.normal_(0, 0.1)
    return model


def adapted(model, seed=1):
    targets = {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=3, **targets, init_lora_weights=False)).train()
