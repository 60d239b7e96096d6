"""Where a model's files are: on the hub, or in a folder."""

from contextlib import suppress
from typing import Any, NamedTuple

from transformers import AutoTokenizer
from transformers.utils import cached_file

_TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"
PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"


def _has_words(tokenizer: Any) -> bool:
    """Whether a tokenizer has a vocabulary. From a folder without a tokenizer, transformers may build an empty one."""
    return len(tokenizer) > len(tokenizer.all_special_ids) + 1


class Home(NamedTuple):
    """A hub name or a folder, with those options of `from_pretrained` that say how to fetch it."""

    name: str
    options: dict[str, Any]

    @property
    def revision(self) -> str | None:
        return self.options.get("revision")

    def find(self, *files: str) -> str | None:
        """The path of the first of these files that it has."""
        for file in files:
            with suppress(OSError):  # it is not on the hub, or the hub is out of reach and it is not in the cache
                return cached_file(self.name, file, revision=self.revision)
        return None

    def tokenizer(self) -> Any:
        """None if it has none."""
        found = AutoTokenizer.from_pretrained(self.name, **self.options) if self.find(*_TOKENIZER_FILES) else None
        return found if found is not None and _has_words(found) else None
