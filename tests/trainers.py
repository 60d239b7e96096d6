"""Trainers on tiny models, with data whose samples share prefixes."""

import torch
from models import VOCAB, build, tokens, words
from torch.nn.utils import parameters_to_vector
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from centrifuge.cli._shared.cases import word_tokenizer

QUIET = {"use_cpu": True, "report_to": [], "logging_steps": 1, "disable_tqdm": True, "bf16": False}
CHECKPOINTING = next(x for x in ("activation_checkpointing", "gradient_checkpointing") if hasattr(TrainingArguments, x))
SINGLY = QUIET | {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 4,
    "max_steps": 2,
    "save_strategy": "no",
    "optim": "sgd",
    "learning_rate": 0.1,
}


def tokenizer():
    made = word_tokenizer(VOCAB)
    made.pad_token, made.bos_token, made.eos_token = "w0", "w1", "w2"
    return made


def turns(conversations=2, count=4, length=36):
    """One sample for each turn, in order, with labels on that turn's second half."""
    ids = [x[: length * n] for x in tokens(conversations, count * length).tolist() for n in range(1, count + 1)]
    return [{"input_ids": x, "labels": [-100] * (len(x) - length // 2) + x[-(length // 2) :]} for x in ids]


def base_of(kind):
    import trl

    return Trainer if kind == "Trainer" else getattr(trl, f"{kind}Trainer")


def trainer_of(kind, folder, model, data=None, parts=None, **options):
    """By default, it takes two steps of four micro-batches of one sample."""
    from datasets import Dataset

    options, parts = SINGLY | {"output_dir": folder} | options, {"processing_class": tokenizer()} | (parts or {})
    if kind == "Trainer":
        arguments = TrainingArguments(**{"train_sampling_strategy": "sequential"} | options)
        collator, data = DataCollatorForSeq2Seq(parts["processing_class"]), Dataset.from_list(data or turns())
        return parts.pop("kind", Trainer)(model, arguments, collator, data, **parts)
    import trl

    system, others = words(tokens(1, 50)[0]), [f" {words(x)}" for x in tokens(16, 5, 2)]
    if kind == "SFT":
        data, options["train_sampling_strategy"] = data or turns(), "sequential"
    elif kind == "DPO":
        data = [{"prompt": system + x, "chosen": y, "rejected": x} for x, y in zip(others, others[::-1], strict=True)]
    elif kind == "KTO":
        data = [{"prompt": system + x, "completion": x, "label": bool(i % 2)} for i, x in enumerate(others)]
        options["per_device_train_batch_size"] = 2
    else:
        data = [{"prompt": words(x)} for x in tokens(8, 50)]
        options = {"num_generations": 4, "max_completion_length": 6, "beta": 0.0} | options
        parts["reward_funcs"] = lambda completion_ids, **_: [float(sum(x) % 7) for x in completion_ids]
    if kind in ("DPO", "KTO") and "peft_config" not in parts:
        parts["ref_model"] = build(initializer_range=0.08)
    arguments = getattr(trl, f"{kind}Config")(**options)
    return parts.pop("kind", base_of(kind))(model=model, args=arguments, train_dataset=Dataset.from_list(data), **parts)


def update_of(trainer, **options):
    """What training adds to the trained weights."""

    def weights():
        trained = (p.detach() for p in trainer.model.parameters() if p.requires_grad)
        return parameters_to_vector(p.full_tensor() if hasattr(p, "full_tensor") else p for p in trained)

    before = weights()
    trainer.train(**options)
    return weights() - before


def logged(trainer, name):
    return [log[name] for log in trainer.state.log_history if "loss" in log]


def assert_same_update(found, wanted):
    assert wanted.norm() > 0
    error = torch.dist(found, wanted) / wanted.norm()
    assert error < 1e-4, error
