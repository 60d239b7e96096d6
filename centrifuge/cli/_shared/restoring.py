"""Does to an adapter's base what training did to it, and PEFT did not save: labels, new tokens and special tokens."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.trainer_utils import align_special_tokens
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from centrifuge.cli._shared import templates
from centrifuge.cli._shared.adapters import Adapter
from centrifuge.cli._shared.errors import note


def label_options(adapter: Adapter, kind: Any, config: Any) -> dict[str, Any]:
    """A classifier's options for `from_pretrained`. The labels have names if the user saved the config too."""
    if adapter.task_class() is None or (count := adapter.labels(kind, config)) is None:
        return {}
    path = adapter.home.find(CONFIG_NAME)
    saved = json.loads(Path(path).read_bytes()) if path else {}
    if len(saved.get("id2label", ())) != count:
        return {} if count == config.num_labels else {"num_labels": count}
    names = {int(number): name for number, name in saved["id2label"].items()}
    numbers = {name: number for number, name in names.items()}
    return {"id2label": names, "label2id": numbers, "problem_type": saved.get("problem_type")}


def resize(model: Any, adapter: Adapter, rows: int) -> None:
    """Gives the embedding and the head a row for each token that they had in training."""
    before = getattr(model.config.get_text_config(), "vocab_size", 0)
    if rows == before:
        return
    is_held = adapter.holds_tables(model)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model.resize_token_embeddings(rows, mean_resizing=not is_held)
    if rows > before and not is_held:
        note(
            f"{adapter.home.name} has {rows - before:,} more tokens than its base, and lacks the whole embedding or "
            "head. Rows that it does not hold start from the mean of the others, as transformers starts them. To "
            "keep them as they were, train both by modules_to_save."
        )


def set_special_tokens(model: Any, adapter: Adapter, tokenizer: Any) -> None:
    """As a trainer sets them in the model's configs. `tokenizer` is the one saved with the adapter, or None."""
    if tokenizer is not None:
        align_special_tokens(model, tokenizer)
    if tokenizer is not None and tokenizer.pad_token_id is not None:  # as TRL does. A classifier finds its row by it
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if not model.can_generate():
        return
    if path := adapter.home.find(GENERATION_CONFIG_NAME):
        model.generation_config = GenerationConfig.from_pretrained(Path(path).parent)
    elif tokenizer is not None and (end := templates.end_of_turn(tokenizer)) is not None:
        given = model.generation_config.eos_token_id
        ends = [given] if isinstance(given, int) else given or []
        if end not in ends:  # TRL adds it when it trains on chats
            model.generation_config.eos_token_id = [*ends, end]
