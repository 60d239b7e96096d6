"""The callback and the launcher, through `swift sft` with its defaults: LoRA, checkpointing and `logits_to_keep`."""

import json

import pytest
from stacks import assert_stock_update, needs, prepare, run, skipped

needs("swift")
ARGUMENTS = """
--model model --model_type llama --template chatml --check_model false --use_hf true --use_cpu true
--dataset chats.jsonl --max_steps 2 --gradient_accumulation_steps 3 --optim sgd --learning_rate 0.1 --add_version false
--torch_dtype float32 --report_to none --dataloader_num_workers 0
"""


def train(folder, name, *arguments, launcher=()):
    command = *launcher, "swift", "sft", *ARGUMENTS.split(), "--output_dir", name, *arguments
    return run(folder, *command, MODELSCOPE_CACHE=str(folder / "cache"))


@pytest.mark.parametrize("size", [1, 2])
def test_the_callback_gives_stocks_update(size, tmp_path):
    prepare(tmp_path)
    options = "--per_device_train_batch_size", size, "--lora_dropout", 0
    plugin = run(tmp_path, "python", "-m", "centrifuge.plugins.ms_swift").strip()
    train(tmp_path, "stock", *options)
    shares = skipped(
        train(tmp_path, "ours", *options, "--external_plugins", plugin, "--callbacks", "centrifuge_verify")
    )
    assert_stock_update(tmp_path, "ours/checkpoint-2", "stock/checkpoint-2")
    assert shares["shared across micro-batches"] > 0.1
    assert size == 1 or shares["padding"] > 0.01
    assert json.loads((tmp_path / "ours/checkpoint-2/centrifuge.json").read_text())["exact"] is True


def test_the_launcher_reaches_it_with_dropout_on(tmp_path):
    prepare(tmp_path)
    printed = train(tmp_path, "ours", launcher=("centrifuge", "run", "--verify"))
    assert skipped(printed)["shared across micro-batches"] > 0.15


@pytest.mark.parametrize("size", [1, 2])
def test_filtering(size, tmp_path):
    prepare(tmp_path)
    printed = train(
        tmp_path, "ours", "--per_device_train_batch_size", size, launcher=("centrifuge", "run", "--drop", 0.5)
    )
    assert "dropped from the backward" in printed
