"""`centrifuge run llamafactory-cli train`, with no code of its own."""

import json

from stacks import assert_stock_update, needs, prepare, run, skipped

needs("llamafactory")
CONFIG = {"model_name_or_path": "model", "stage": "sft", "do_train": True, "finetuning_type": "lora", "seed": 0}
CONFIG |= {"dataset": "chats", "dataset_dir": ".", "template": "chatml", "max_steps": 2, "use_cpu": True}
CONFIG |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "optim": "sgd", "learning_rate": 0.1}
TAGS = {"role_tag": "role", "content_tag": "content"} | {f"{x}_tag": x for x in ("user", "assistant", "system")}
DATA = {"file_name": "chats.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": TAGS}


def test_the_update_is_stocks(tmp_path):
    prepare(tmp_path)
    (tmp_path / "dataset_info.json").write_text(json.dumps({"chats": DATA}))
    for name, launcher in (("stock", ()), ("ours", ("centrifuge", "run", "--verify"))):
        (tmp_path / "train.yaml").write_text(json.dumps(CONFIG | {"output_dir": name, "report_to": "none"}))
        printed = run(tmp_path, *launcher, "llamafactory-cli", "train", "train.yaml", DISABLE_VERSION_CHECK="1")
    assert_stock_update(tmp_path, "ours", "stock")
    shares = skipped(printed)
    assert min(shares["shared within a micro-batch"], shares["shared across micro-batches"]) > 0.05
