"""Jobs that `centrifuge run --drop 0.5` cannot help. Each must end as it does without the launcher."""

import sys
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForSeq2SeqLM, Trainer, TrainingArguments
from transformers.trainer_callback import CallbackHandler

sys.path.insert(0, str(Path(__file__).parents[1]))
from models import build, tokens
from tiny import tiny
from trainers import SINGLY, assert_same_update, logged, update_of

DATA = [{"input_ids": x, "labels": x} for x in tokens(8, 24)]


def trainer_of(model, data=DATA):
    arguments = TrainingArguments("out", **SINGLY, train_sampling_strategy="sequential", remove_unused_columns=False)
    return Trainer(model, arguments, train_dataset=data)


def no_language_model():
    class Linear(torch.nn.Linear):
        def forward(self, input_ids, labels):
            return {"loss": super().forward(input_ids.float()).square().mean()}

    return trainer_of(Linear(24, 2))


def encoder_and_decoder():
    return trainer_of(tiny("t5", AutoModelForSeq2SeqLM, dropout_rate=0.0, decoder_start_token_id=0))


def sequence_parallelism():
    trainer = trainer_of(build())
    trainer.args.sequence_parallel_size = 2
    return trainer


def refused_in_the_third_micro_batch():
    """Two micro-batches have been filtered by then."""
    model, calls = build(), []

    def count(*_):
        calls.append(None)
        if len(calls) == 3:
            model.model.layers[0].mlp.up_proj.register_full_backward_hook(lambda *_: None)

    model.register_forward_pre_hook(count)
    return trainer_of(model)


for job in (no_language_model, encoder_and_decoder, sequence_parallelism, refused_in_the_third_micro_batch):
    torch.manual_seed(0)
    found = update_of(ours := job())
    torch.manual_seed(0)
    with mock.patch.object(CallbackHandler, "on_train_begin", CallbackHandler.on_train_begin.__wrapped__):
        wanted = update_of(stock := job())
    assert_same_update(found, wanted)
    torch.testing.assert_close(logged(ours, "loss"), logged(stock, "loss"), rtol=1e-4, atol=1e-4)
    assert not Path("out/centrifuge.json").exists()
