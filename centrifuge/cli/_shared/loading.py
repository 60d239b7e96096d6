"""The one way in which commands load a model: a whole one, or an adapter with the model that it was trained on."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import find_adapter_config_file

import centrifuge
from centrifuge._bof4.hf.base import Base, OtherBase
from centrifuge.cli._shared import restoring
from centrifuge.cli._shared.adapters import Adapter, empty_model
from centrifuge.cli._shared.errors import UsageError, note
from centrifuge.cli._shared.homes import PROCESSOR_FILES, Home

_BAD_FILES = ValueError, LookupError, TypeError, RuntimeError, OSError, EOFError, SafetensorError, UnpicklingError


class _Mismatch(UsageError):
    """The weights are not those of this class of model."""


def is_adapter(name: str, revision: str | None = None) -> bool:
    return bool(find_adapter_config_file(name, revision=revision))


class Source:
    """A hub name or a folder. `base` takes the place of the one that an adapter names.

    `options` are those of `from_pretrained` that say how to fetch it.
    """

    def __init__(self, name: str, base: str | None = None, **options: Any) -> None:
        self.name, self.base, self.options, self.base_options = name, name, options, options
        self.adapter: Adapter | None = None
        self.trained_on: Base | None = None  # the adapter's 4-bit base
        self.tuned: Any = None  # the PeftModel around the model last loaded, if its adapter is not merged
        self.holds_adapter_and_model = False
        with self._reading():
            if is_adapter(name, options.get("revision")):
                self._find_base(base)
            if base and not self.adapter:
                raise UsageError(f"--base names the base of an adapter, and {name} is a whole model; leave it out")
            self.config: Any = AutoConfig.from_pretrained(self.base, **self.base_options)

    def _find_base(self, base: str | None) -> None:
        adapter = Adapter(Home(self.name, self.options))
        self.trained_on = Base.of(self.name, self.options.get("revision"))
        if (Path(self.name) / "config.json").exists() and any(Path(self.name).glob("model*.safetensors")):
            self.holds_adapter_and_model = True  # transformers adds the one to the other
            return
        self.adapter, self.base = adapter, base or adapter.config.base_model_name_or_path
        self.base_options = self.options | {"revision": None if base else adapter.config.revision}
        if not self.base:
            raise UsageError(f"{self.name} names no base model; pass it as --base")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except _BAD_FILES as error:
            what = self.name if self.base == self.name else f"{self.name}, an adapter of {self.base}"
            way = ". If that has moved, pass --base" if self.base != self.name and isinstance(error, OSError) else ""
            raise UsageError(f"cannot load {what}: {' '.join(str(error).split()):.600}{way}") from None

    @property
    def _stored_method(self) -> str | None:
        return (getattr(self.config, "quantization_config", None) or {}).get("quant_method")

    @property
    def method(self) -> str | None:
        """The method by which the model's weights are quantized, if any."""
        return "bof4" if self.trained_on else self._stored_method

    def check_dense(self) -> None:
        if self.trained_on:
            raise UsageError(
                f"{self.name} is an adapter on 4-bit weights, and loads with those as it is. To round them again with "
                "it merged, which can undo most of a small adapter, run `centrifuge export` and name the result"
            )
        if self.method:
            raise UsageError(f"{self.base} is already quantized; name the original model")

    # The tokenizer and the processor. Training may or may not have saved them beside the adapter.

    @property
    def homes(self) -> list[Home]:
        """Its own, and then its base's."""
        own = Home(self.name, self.options)
        return [own, Home(self.base, self.base_options)] if self.adapter else [own]

    def home_of(self, *files: str) -> Home | None:
        return next((home for home in self.homes if home.find(*files)), None)

    @functools.cached_property
    def _own_tokenizer(self) -> Any:
        return self.homes[0].tokenizer()

    @functools.cached_property
    def _tokenizer(self) -> Any:
        with self._reading():
            if self._own_tokenizer is None and self.adapter:
                return self.homes[1].tokenizer()
            return self._own_tokenizer

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise UsageError(f"{self.name} has no tokenizer; save one into it")
        return self._tokenizer

    def processor(self, kind: Any) -> Any:
        """For a model that reads text alone, that is its tokenizer."""
        if (home := self.home_of(*PROCESSOR_FILES)) is None:
            return self.tokenizer
        with self._reading():
            processor = kind.from_pretrained(home.name, **home.options)
            if home.name != self.name and self._own_tokenizer is not None and hasattr(processor, "tokenizer"):
                has_new_template = self.tokenizer.chat_template != processor.tokenizer.chat_template
                processor.tokenizer = self.tokenizer
                processor.chat_template = self.tokenizer.chat_template if has_new_template else processor.chat_template
        return processor

    # The model.

    def _classes(self, must_generate: bool) -> list[Any]:
        """An adapter may have been trained on the whole of a vision-language model, or on its decoder alone."""
        if self.adapter and (named := self.adapter.task_class()) is not None:
            if must_generate:
                what = type(empty_model(named, self.config)).__name__
                raise UsageError(f"cannot load {self.name} as a causal language model: it is an adapter of a {what}")
            return [named]
        own = getattr(transformers, (self.config.architectures or [""])[0], None)
        found = [own] if own and (own.can_generate() or not must_generate) else []
        for auto, mapping in (
            (AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
            (AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
        ):
            if type(self.config) in mapping and mapping[type(self.config)] not in found:
                found.append(auto)
        if must_generate and (self.config.is_encoder_decoder or not found):
            raise UsageError(f"cannot load {self.name} as a causal language model: it is a {self.config.model_type}")
        return (found or [AutoModelForCausalLM])[: None if self.adapter else 1]

    def _rows_in_training(self, model: Any) -> int:
        """The size of the vocabulary, from the base model with no adapter."""
        assert self.adapter is not None
        if (rows := self.adapter.rows(model)) is not None:
            return rows
        rows = max(getattr(self.config.get_text_config(), "vocab_size", 0), self.adapter.trained_rows)
        if self._own_tokenizer is None or len(self._own_tokenizer) <= rows:
            return rows
        original = self.homes[1].tokenizer()  # which may have tokens with no row too
        return rows if original is not None and len(original) == len(self._own_tokenizer) else len(self._own_tokenizer)

    @functools.cached_property
    def vocab_size(self) -> int:
        """With the tokens that were added for training."""
        if self.adapter is None:
            return int(self.config.get_text_config().vocab_size)
        with self._reading():
            return self._rows_in_training(empty_model(self._classes(must_generate=False)[0], self.config))

    def _whole(self, kind: Any, **options: Any) -> Any:
        options |= self.base_options | {"output_loading_info": True, "ignore_mismatched_sizes": True}
        options |= restoring.label_options(self.adapter, kind, self.config) if self.adapter else {}
        model, report = kind.from_pretrained(self.base, **options)
        in_adapter = self.adapter.shapes.keys() if self.adapter else set[str]()
        if absent := set(report["missing_keys"]) - in_adapter:
            raise _Mismatch(f"{self.base} has no weights for {min(absent)}, which would be random; name a whole model")
        for key, stored, wanted in report["mismatched_keys"]:
            if key not in in_adapter:
                raise UsageError(f"{self.base} has {key} as {list(stored)}, and its config makes it {list(wanted)}")
        return model

    def _adapted(self, model: Any) -> Any:
        """Merged, but for a quantized model, whose weights would be rounded again."""
        from centrifuge._bof4.hf.merging import merged

        assert self.adapter is not None
        restoring.resize(model, self.adapter, self._rows_in_training(model))
        restoring.set_special_tokens(model, self.adapter, self._own_tokenizer)
        try:
            adapted = self.adapter.put_on(model)
        except (RuntimeError, ValueError, UserWarning) as error:
            cause = " ".join(str(error).split())
            raise _Mismatch(f"the adapter {self.name} does not fit {self.base}: {cause:.300}") from None
        self.tuned = adapted if self.method else None
        return model if self.method else merged(model, adapted.merge_and_unload)

    def _as_trained(self, kind: Any, **options: Any) -> Any:
        """The model with its adapter, on the 4-bit weights that the adapter records."""
        assert self.trained_on is not None
        if not self._stored_method:
            options["quantization_config"] = centrifuge.BOF4Config.from_adapter(self.name, self.options.get("revision"))
            options["dtype"] = self.trained_on.dtype if options.get("dtype", "auto") == "auto" else options["dtype"]
        try:
            model = self._whole(kind, **options)
            share = self.trained_on.check(self._adapted(model) if self.adapter else model)
        except OtherBase as reason:
            is_narrower = str(options.get("dtype")) not in ("auto", "float32", self.trained_on.dtype)
            raise _Mismatch(
                f"cannot rebuild the 4-bit base of {self.name} from {self.base}: {reason}. Pass --base with the BOF4 "
                "checkpoint that it was trained on, or with the dense model that was quantized for it"
                + f"; or pass --dtype {self.trained_on.dtype}"
                * is_narrower
            ) from None
        if share:
            note(
                f"{share:.2%} of the 4-bit blocks under {self.name} were rounded differently than in training, as "
                "happens on another kind of processor. For the same bits, train on a checkpoint from `centrifuge "
                "quantize`."
            )
        return model

    def model(self, must_generate: bool = True, bof4: Any = None, **options: Any) -> Any:
        """The model in eval mode. `bof4` is a BOF4Config."""
        if bof4:
            self.check_dense()
        with self._reading():
            first, *others = self._classes(must_generate)
            if self.adapter is None and self.trained_on is None:
                return self._whole(first, **options | ({"quantization_config": bof4} if bof4 else {})).eval()
            mismatches = []
            for kind in (first, *others):
                try:
                    if self.trained_on:
                        return self._as_trained(kind, **options).eval()
                    model = self._adapted(self._whole(kind, **options)).eval()
                    return centrifuge.quantize(model, bof4) if bof4 else model
                except _Mismatch as error:
                    mismatches.append(str(error))
        raise UsageError(mismatches[0])
