"""The one way in which commands load a model: a language model, a vision-language model, or an adapter of either."""

import functools
import importlib.util
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.utils import find_adapter_config_file, has_file

import centrifuge
from centrifuge._bof4.hf.base import Base, OtherBase
from centrifuge.cli._shared.errors import UsageError, note

_COMPANIONS = [
    *("*token*.json", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "chat_template.*", "*processor_config.json"),
    *("additional_chat_templates/*", "LICENSE*", "NOTICE*"),
]
_BAD_FILES = ValueError, LookupError, TypeError, RuntimeError, OSError, EOFError, SafetensorError, UnpicklingError


class _Mismatch(UsageError):
    """The weights are not those of this class of model."""


def is_adapter(name: str, revision: str | None = None) -> bool:
    return bool(find_adapter_config_file(name, revision=revision))


def has_words(tokenizer: Any) -> bool:
    """Whether a tokenizer has a vocabulary. From a folder without a tokenizer, transformers may build an empty one."""
    return len(tokenizer) > len(tokenizer.all_special_ids) + 1


class Source:
    """A hub name or a folder. `base` takes the place of the one that an adapter names.

    `options` are those of `from_pretrained` that say how to fetch it.
    """

    def __init__(self, name: str, base: str | None = None, **options: Any) -> None:
        self.name, self.base, self.options, self.base_options = name, name, options, options
        self.adapter: Any = None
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
        if importlib.util.find_spec("peft") is None:
            raise UsageError(f"{self.name} is an adapter, which needs PEFT; run pip install peft")
        from peft import PeftConfig

        self.adapter = PeftConfig.from_pretrained(self.name, revision=self.options.get("revision"))
        if self.adapter.is_prompt_learning or getattr(self.adapter, "alora_invocation_tokens", None):
            raise UsageError(f"{self.name} is an adapter that depends on the prompt; only those of weights can load")
        self.trained_on = Base.of(self.name, self.options.get("revision"))
        if (Path(self.name) / "config.json").exists() and any(Path(self.name).glob("model*.safetensors")):
            self.adapter, self.holds_adapter_and_model = None, True  # transformers adds the one to the other
            return
        self.base = base or self.adapter.base_model_name_or_path
        self.base_options = self.options | {"revision": None if base else self.adapter.revision}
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

    def copy_companions(self, folder: Path) -> None:
        """The files of the tokenizer, the processor and the licence. An adapter's own win."""
        for name, options in {self.base: self.base_options, self.name: self.options}.items():
            fetch = functools.partial(snapshot_download, allow_patterns=_COMPANIONS, revision=options.get("revision"))
            home = Path(name if Path(name).is_dir() else fetch(name))
            for path in {path for pattern in _COMPANIONS for path in home.glob(pattern) if path.is_file()}:
                (folder / path.relative_to(home)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, folder / path.relative_to(home))

    def _home_of(self, file: str) -> tuple[str, dict[str, Any]]:
        """Training may or may not have saved it beside the adapter."""
        is_own = self.base == self.name or has_file(self.name, file, revision=self.options.get("revision"))
        return (self.name, self.options) if is_own else (self.base, self.base_options)

    def processor(self, kind: Any) -> Any:
        with self._reading():
            is_text = kind is AutoTokenizer or self.config.get_text_config() is self.config
            name, options = self._home_of("tokenizer_config.json" if is_text else "processor_config.json")
            return kind.from_pretrained(name, **options)

    @functools.cached_property
    def tokenizer(self) -> Any:
        if not has_words(found := self.processor(AutoTokenizer)):
            raise UsageError(f"{self.name} has no tokenizer; save one into it")
        return found

    def _classes(self, must_generate: bool) -> list[Any]:
        """An adapter may have been trained on the whole of a vision-language model, or on its decoder alone."""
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

    def _whole(self, kind: Any, **options: Any) -> Any:
        options |= self.base_options | {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = kind.from_pretrained(self.base, **options)
        if absent := report["missing_keys"]:
            raise UsageError(f"{self.base} has no weights for {min(absent)}, which would be random; name a whole model")
        for key, stored, wanted in report["mismatched_keys"]:
            raise UsageError(f"{self.base} has {key} as {list(stored)}, and its config makes it {list(wanted)}")
        return model

    def _adapted(self, model: Any) -> Any:
        """Merged, but for a quantized model, whose weights would be rounded again."""
        from peft import PeftModel, load_peft_weights

        from centrifuge._bof4.hf.merging import merged

        where = {"revision": self.options.get("revision")}
        table = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
        for key, x in load_peft_weights(self.name, "cpu", **where).items():
            if f"{table}." in key and key.endswith(".weight") and len(x) != model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(len(x), mean_resizing=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*missing adapter keys")
                warnings.filterwarnings("ignore", ".*not on the base that it was trained on")  # an error, later
                adapted = PeftModel.from_pretrained(model, self.name, strict_adapter_check="error", **where)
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
            note(f"{share:.2%} of the 4-bit blocks under {self.name} came out another way than in training.")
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
