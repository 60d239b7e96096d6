"""A few steps of a real trainer on an adapter, and what the user then has in memory."""

from typing import Any, NamedTuple

import pytest
from models import VOCAB, build, tokens, words
from trainers import QUIET
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import centrifuge
from centrifuge.cli._shared.cases import word_tokenizer

peft, trl, datasets = map(pytest.importorskip, ("peft", "trl", "datasets"))

TEMPLATE = "{% for m in messages %}w5 {{ m.content }} w2 {% endfor %}{% if add_generation_prompt %}w5 {% endif %}"
NEW_TEMPLATE = TEMPLATE.replace("w2", "<end>").replace("w5", "w6")
STEPS = QUIET | {"max_steps": 2, "learning_rate": 0.02, "per_device_train_batch_size": 2, "save_strategy": "no"}


class Tuned(NamedTuple):
    folder: Any
    model: Any
    tokenizer: Any


def save_base(folder, model=None, **config):
    """With a file of special tokens, as older releases of transformers wrote one."""
    tokenizer = word_tokenizer(VOCAB)
    tokenizer.eos_token, tokenizer.pad_token, tokenizer.chat_template = "w2", "w0", TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "special_tokens_map.json").write_text('{"eos_token": "w2", "pad_token": "w0"}')
    (folder / "LICENSE").write_text("Free")
    (model or build(eos_token_id=2, pad_token_id=0, **config)).save_pretrained(folder)
    return folder


def loaded(base, has_4_bits, auto=AutoModelForCausalLM, **options):
    options |= {"quantization_config": centrifuge.BOF4Config()} if has_4_bits else {}
    return auto.from_pretrained(base, **options), AutoTokenizer.from_pretrained(base)


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"} | options)


def texts(end=""):
    return [{"text": words(x) + end} for x in tokens(4, 12)]


def chats():
    pairs = zip(tokens(4, 6), tokens(4, 6, 2), strict=True)
    return [
        {"messages": [{"role": "user", "content": words(x)}, {"role": "assistant", "content": words(y)}]}
        for x, y in pairs
    ]


def _finished(folder, trainer):
    trainer.train()
    trainer.save_model()
    return Tuned(folder, trainer.model.eval(), trainer.processing_class)


def tuned(folder, model, tokenizer, config, data, kind="SFT", **options):
    arguments = getattr(trl, f"{kind}Config")(folder, **STEPS | options)
    parts = {"train_dataset": datasets.Dataset.from_list(data), "processing_class": tokenizer, "peft_config": config}
    return _finished(folder, getattr(trl, f"{kind}Trainer")(model, args=arguments, **parts))


def tuned_by_trainer(folder, model, tokenizer, config):
    """transformers' own, as TRL takes no adapter on the head."""
    texts = [tokenizer.apply_chat_template(x["messages"], tokenize=False) for x in chats()]
    data = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts, padding=True)["input_ids"]]
    model, arguments = peft.get_peft_model(model, config), TrainingArguments(folder, **STEPS)
    return _finished(folder, Trainer(model, arguments, train_dataset=data, processing_class=tokenizer))
