"""The plugin, through `axolotl train`."""

import json

import pytest
from models import build
from stacks import assert_stock_update, needs, prepare, run, skipped

needs("axolotl")
PLUGIN = {"plugins": ["centrifuge.plugins.axolotl.CentrifugePlugin"], "centrifuge_verify": True}
CONFIG = {
    "base_model": "model",
    "datasets": [{"path": "chats.jsonl", "type": "chat_template"}],
    "dataset_num_proc": 1,
    "sequence_len": 512,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "max_steps": 2,
    "optimizer": "sgd",
    "learning_rate": 0.1,
    "warmup_steps": 0,
    "attn_implementation": "sdpa",
    "bf16": False,
    "gradient_checkpointing": True,
    "dataloader_num_workers": 0,
    "seed": 0,
} | dict.fromkeys((f"lora_{x}_kernel" for x in ("mlp", "qkv", "o", "embedding")), False)  # which need a GPU
CASES = {
    "sample packing": {"sample_packing": True, "micro_batch_size": 1},
    "lora": {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_dropout": 0.0, "lora_target_linear": True},
}


def train(folder, name, status=0, **config):
    (folder / f"{name}.yaml").write_text(json.dumps(CONFIG | {"output_dir": name} | config))
    return run(
        folder, "axolotl", "train", f"{name}.yaml", "--launcher", "python", status=status, AXOLOTL_DO_NOT_TRACK="1"
    )


@pytest.mark.parametrize("case", CASES)
def test_the_update_is_stocks(case, tmp_path):
    from peft import LoraConfig, get_peft_model

    prepare(tmp_path)
    adapter = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    get_peft_model(build(), adapter).save_pretrained(tmp_path / "adapter")  # Axolotl would draw it with no seed
    config = CASES[case] | ({"lora_model_dir": "adapter"} if case == "lora" else {})
    train(tmp_path, "stock", **config)
    shares = skipped(train(tmp_path, "ours", **config, **PLUGIN))
    assert_stock_update(tmp_path, "ours", "stock")
    assert shares["shared within a micro-batch"] > 0.25
    assert shares["shared across micro-batches"] > 0.03
    assert case != "lora" or shares["padding"] > 0.01
    assert json.loads((tmp_path / "ours/centrifuge.json").read_text())["exact"] is True


def test_filtering(tmp_path):
    prepare(tmp_path)
    printed = train(tmp_path, "ours", **CASES["lora"], **PLUGIN, centrifuge_drop=0.5)
    assert "dropped from the backward" in printed
    assert json.loads((tmp_path / "ours/centrifuge.json").read_text())["settings"]["drop"] == 0.5
