"""An adapter as training leaves it."""

import pytest
from transformers import AutoModelForCausalLM

peft = pytest.importorskip("peft")


def adapter_of(base, folder, auto=AutoModelForCausalLM, grow=0):
    model = auto.from_pretrained(base)
    model.resize_token_embeddings(model.get_input_embeddings().num_embeddings + grow, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    model.save_pretrained(folder, save_embedding_layers=bool(grow))
    return model.eval()
