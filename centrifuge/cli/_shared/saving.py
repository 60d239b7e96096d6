"""What goes into a new checkpoint's folder beside its weights."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoProcessor, GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from centrifuge._runtime.swapping import swapped
from centrifuge.cli._shared.errors import note
from centrifuge.cli._shared.homes import PROCESSOR_FILES, Home
from centrifuge.cli._shared.loading import Source

_LICENCES = "LICENSE*", "NOTICE*"
_SENTENCEPIECE = "*.model", "*.tiktoken"  # which transformers no longer writes, and llama.cpp's converter reads


def _copy_missing(home: Home, patterns: Sequence[str], folder: Path) -> None:
    """No file that is there already is replaced."""
    source = Path(home.name)
    if not source.is_dir():
        source = Path(snapshot_download(home.name, allow_patterns=list(patterns), revision=home.revision))
    for path in (path for pattern in patterns for path in source.glob(pattern)):
        if path.is_file() and not (folder / path.name).exists():
            shutil.copyfile(path, folder / path.name)


def _save_processor(source: Source, folder: Path) -> None:
    if (home := source.home_of(*PROCESSOR_FILES)) is None:
        return
    try:
        source.processor(AutoProcessor).save_pretrained(folder)
    except ImportError:  # of a library for images or sound, which its settings need not have
        _copy_missing(home, PROCESSOR_FILES, folder)


def save_tokenizer(source: Source, folder: Path) -> None:
    """With the processor and the licences. Call it before the weights are written, as it may refuse."""
    if not source.has_tokenizer:
        note(f"{source.name} has no tokenizer, so none is written. Copy one into the new folder before you serve it.")
    else:
        source.tokenizer.save_pretrained(folder)
    _save_processor(source, folder)
    for home in source.homes:
        _copy_missing(home, _LICENCES, folder)
        theirs = home.tokenizer() if source.has_tokenizer else None
        if theirs is not None and theirs.get_vocab() == source.tokenizer.get_vocab():
            _copy_missing(home, _SENTENCEPIECE, folder)


@contextmanager
def generation_settings(model: Any, folder: Path) -> Iterator[None]:
    """Around `save_pretrained`, which refuses settings that `from_pretrained` and `generate` take.

    A temperature with no sampling is one of them.
    """
    if not model.can_generate():
        yield
        return
    with swapped(vars(model), "generation_config", GenerationConfig()):
        yield
    model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
