"""What a PEFT adapter's files tell of the model that it was trained on: its class, its vocabulary and its labels."""

import copy
import importlib.util
import re
import warnings
from typing import Any

import torch
import transformers

from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.homes import Home

_AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_PEFTS_NAMES = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save|original_module|token_adapter)(?=\.)")
# LoRA's factors on an embedding and on a head, with the dimension that has an entry for each token.
_FACTORS = {"lora_embedding_A": 1, "lora_B.weight": 0}
_ODD_COUNT = 7919  # of labels, which no other size of a model has


def empty_model(kind: Any, config: Any) -> Any:
    """It has shapes, and no weights. `kind` is a model's class, or an auto class."""
    with torch.device("meta"):
        return getattr(kind, "from_config", kind)(copy.deepcopy(config))


def _tables(model: Any) -> list[str]:
    """The names of the modules with a row for each token: the embedding, and the head if there is one."""
    try:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:  # it reads no tokens
        return []
    if not isinstance(ends[0], torch.nn.Embedding):
        return []
    return [name for name, module in model.named_modules() if module in ends]


class Adapter:
    def __init__(self, home: Home) -> None:
        self.home = home
        name, revision = home.name, home.revision
        if importlib.util.find_spec("peft") is None:
            raise UsageError(f"{name} is an adapter, which needs PEFT; run pip install peft")
        from peft import PeftConfig, load_peft_weights

        self.config: Any = PeftConfig.from_pretrained(name, revision=revision)
        if self.config.is_prompt_learning or getattr(self.config, "alora_invocation_tokens", None):
            raise UsageError(f"{name} is an adapter that depends on the prompt; only those of weights can load")
        weights = load_peft_weights(name, "cpu", revision=revision)
        self.shapes = {_PEFTS_NAMES.sub("", key): x.shape for key, x in weights.items()}  # by the model's own names

    def put_on(self, model: Any) -> Any:
        """Returns the PeftModel. Raises if a weight of the adapter is left over, or one of its layers has none."""
        from peft import PeftModel

        name, revision = self.home.name, self.home.revision
        tables = tuple(f"{table}." for table in _tables(model))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*unexpected adapter keys")
            warnings.filterwarnings("error", ".*missing adapter keys")
            warnings.filterwarnings("ignore", ".*not on the base that it was trained on")  # an error, later
            adapted = PeftModel.from_pretrained(model, name, revision=revision)
            report = adapted.load_adapter(name, "default", revision=revision)  # only this gives a report
        # Where PEFT saves the embedding and the head, it writes their tensors under more names than it reads.
        if left_over := [key for key in report.unexpected_keys if not _PEFTS_NAMES.sub("", key).startswith(tables)]:
            raise ValueError(f"the model has no place for {min(left_over)}")
        return adapted

    def task_class(self) -> Any:
        """The auto class of its task, or with no task the class that PEFT has recorded. None for a language model."""
        if (task := getattr(self.config.task_type, "value", self.config.task_type)) is not None:
            return getattr(transformers, _AUTO_CLASSES.get(task, ""), None)
        recorded = getattr(transformers, (self.config.auto_mapping or {}).get("base_model_class", ""), None)
        return None if recorded is None or recorded.can_generate() else recorded

    def labels(self, kind: Any, config: Any) -> int | None:
        """How many outputs the classifier's head has, if it holds one."""
        odd = copy.deepcopy(config)
        odd.num_labels = _ODD_COUNT
        heads = [name for name, p in empty_model(kind, odd).named_parameters() if p.shape[:1] == (_ODD_COUNT,)]
        return next((self.shapes[name][0] for name in heads if name in self.shapes), None)

    def rows(self, model: Any) -> int | None:
        """How many tokens the model had in training, if the shapes tell."""
        for table in _tables(model):
            for name, dimension in {"weight": 0, **_FACTORS}.items():
                if shape := self._shape_of(table, name):
                    is_unchanged = shape[dimension] == model.get_submodule(table).weight.shape[0]
                    return model.config.get_text_config().vocab_size if is_unchanged else shape[dimension]
        return None

    def _shape_of(self, module: str, name: str) -> torch.Size | None:
        """The path to a module differs between releases of transformers, so its last name must do."""
        own = f"{module.rpartition('.')[2]}.{name}"
        found = [shape for key, shape in self.shapes.items() if f".{key}".endswith(f".{own}")]
        return self.shapes.get(f"{module}.{name}") or (found[0] if len(found) == 1 else None)

    def holds_tables(self, model: Any) -> bool:
        """Whether it has every row of the embedding and the head."""
        is_held = [self._shape_of(table, "weight") is not None for table in _tables(model)]
        return any(is_held) if getattr(model.config, "tie_word_embeddings", False) else all(is_held)

    @property
    def trained_rows(self) -> int:
        """How many rows an embedding needs for PEFT's trainable tokens."""
        given = getattr(self.config, "trainable_token_indices", None) or getattr(self.config, "token_indices", None)
        lists = given.values() if isinstance(given, dict) else [given or []]
        return max((index + 1 for indices in lists for index in indices), default=0)
