"""BOF4 in `from_pretrained` and `save_pretrained`. Importing this registers the method with transformers."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers.core_model_loading import WeightConverter
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import ADAPTER_CONFIG_NAME

from centrifuge._bof4 import libraries
from centrifuge._bof4.hf import base, calibrate, expecting, replacing, streaming
from centrifuge._bof4.hf.config import METHOD, BOF4Config
from centrifuge._bof4.reference import Packed
from centrifuge._bof4.weight import Weight
from centrifuge._hf.wrapper import Wrapper
from centrifuge._runtime import private

register_quantization_config(METHOD)(BOF4Config)


_README = """# A BOF4 checkpoint

Its weights have 4 bits. Install Centrifuge (the package `centrifuge-kernels`), and run `import centrifuge` before
`from_pretrained`; or start your script with `centrifuge run`. Without that, loading stops at a size mismatch.
"""


class _Counted(Wrapper):
    method, attribute = "num_parameters", None

    def __call__(self, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
        more = 0 if only_trainable else replacing.uncounted(self.module)
        return int(self.__wrapped__(only_trainable, *args, **kwargs)) + more


class _WithReadme(Wrapper):
    method, attribute = "save_pretrained", None

    def __call__(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        result, readme = self.__wrapped__(save_directory, *args, **kwargs), Path(save_directory) / "README.md"
        if self.active and readme.with_name("config.json").exists() and not readme.exists():
            readme.write_text(_README)
        is_adapter = getattr(self.module, "peft_config", None) and readme.with_name(ADAPTER_CONFIG_NAME).exists()
        if self.active and is_adapter and kwargs.get("is_main_process", True):
            base.record(self.module, readme.parent)
        return result


_WRAPPERS = _Counted, _WithReadme


def _refuse_tensor_parallelism(model: Any) -> None:
    if getattr(model.config, "distributed_config", None) is not None or (model.tp_size or 1) > 1:
        raise NotImplementedError(
            "BOF4 layers cannot be split by distributed_config or tp_plan. Spread the model with device_map, "
            "or load it on each rank and apply FSDP2's fully_shard."
        )


@register_quantizer(METHOD)
class BOF4Quantizer(HfQuantizer):
    quantization_config: BOF4Config
    is_trainable = is_compileable = True
    has_stacks = False
    batches: list[Tensor] | None = None  # of the calibration
    # For the record that goes with an adapter:
    is_repeatable = False  # the config and the dense checkpoint give these weights again
    source_dtype: torch.dtype | None = None  # of the dense weights
    stored_base: tuple[Any, base.Samples] | None = None  # the file that has these weights, and their samples
    samples: Mapping[str, str] = {}  # from before the model was sharded

    def __init__(self, quantization_config: BOF4Config, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.waiting: dict[str, Tensor] = {}  # by name, the empty dense weights to be quantized as they arrive
        self.failure: Exception | None = None

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        _refuse_tensor_parallelism(model)
        if self.pre_quantized:
            headers = expecting.expect_stored(model, checkpoint_files, self.quantization_config)
            private.expect_keys(model, (f"^{re.escape(name)}$" for name in headers))
            self.has_stacks = not all(name.endswith(".weight") for name in headers)
            return
        layers = replacing.choose(model, self.quantization_config.skip, self.quantization_config.vision)
        self.files = checkpoint_files
        self.waiting = {
            f"{name}.{own}": m.get_parameter(own) for name, m in layers.items() for own in replacing.weights_of(m)
        }
        if self.quantization_config.calibration is not None:
            streaming.check(checkpoint_files)
            self.batches = calibrate.batches_of(
                self.quantization_config.calibration, self.quantization_config.tokenizer, model
            )

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> Any:
        """A stack's tensors are saved as they are loaded, and their names begin with that of the dense weight."""
        if self.has_stacks:
            weight_conversions = [x for x in weight_conversions if not isinstance(x, WeightConverter)]
        return super().update_weight_conversions(weight_conversions, *args, **kwargs)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.waiting or streaming.reader.get() is not None

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """The bytes of one weight, for `device_map`. A quarter of a bit is left for outliers."""
        if self.param_needs_quantization(model, param_name):
            return (4.25 + 16 / self.quantization_config.block_size) / 8
        return 0 if isinstance(param, Weight) else param.element_size()

    def get_quantize_ops(self) -> BOF4Quantizer:
        return self

    def convert(self, tensors: dict[str, Any], model: Any, missing_keys: set[str], **_: Any) -> dict[str, Any]:
        """Called with each weight as it is read, so that the dense model never exists."""
        if (reader := streaming.reader.get()) is not None:
            return reader(tensors)
        for key in [key for key in tensors if key in self.waiting]:
            weight = tensors.pop(key)
            try:
                if self.failure is None:
                    tensors |= self._convert(model, key, weight[0] if isinstance(weight, list) else weight)
                    missing_keys.discard(key)
            except (ValueError, TypeError) as error:  # transformers would raise its own, which names no tensor
                self.failure = error.with_traceback(None)
        return tensors

    def _convert(self, model: Any, key: str, weight: Tensor) -> dict[str, Tensor]:
        (name, _, own), empty = key.rpartition("."), self.waiting[key]
        if weight.shape != empty.shape:
            raise ValueError(f"{key} is {list(weight.shape)}, and the config makes it {list(empty.shape)}")
        if self.batches is not None:  # it is read again in its turn, and till then takes no memory
            return {key: weight.new_zeros((), dtype=empty.dtype).expand(weight.shape)}
        weight = weight.to(empty.dtype) if weight.is_floating_point() else weight
        weight, trained_on = replacing.matrix(model.get_submodule(name), weight), self.quantization_config.base
        if trained_on and trained_on.source == "weights":
            packed = Packed(*(x.to(weight.device) for x in trained_on.packed(name, own, weight.shape).tensors()))
        else:
            weight = weight.to(getattr(torch, trained_on.dtype)) if trained_on else weight
            packed = replacing.pack(key, weight, self.quantization_config)
        expecting.stand_in(model, name, own, self.quantization_config, packed)
        del self.waiting[key]
        return {f"{name}.{replacing.prefix_of(own)}{field}": x for field, x in packed.named().items()}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        _refuse_tensor_parallelism(model)  # a `tp_plan` with no `distributed_config` shows only now
        if self.failure is not None:
            raise self.failure
        config, names = self.quantization_config, dict.fromkeys(key.rpartition(".")[0] for key in self.waiting)
        self.is_repeatable = self.batches is None and getattr(config.base, "source", None) != "weights"
        self.source_dtype = getattr(torch, config.base.dtype) if config.base else model.dtype
        config = dataclasses.replace(config, calibration=None, tokenizer=None, base=None)
        self.quantization_config = model.config.quantization_config = config
        if self.batches is not None:
            streaming.calibrate_from_disk(model, list(names), config, self.batches, self.files)
        for name in names if self.batches is None else ():  # not in the checkpoint, so drawn at random
            if isinstance(module := model.get_submodule(name), replacing.QUANTIZED):
                raise ValueError(f"the checkpoint has only one of the two weights of {name}; it is damaged")
            replacing.swap(model, {module: replacing.quantized(module, name, config)})
        self.waiting, self.batches = {}, None
        for name, module in model.named_modules():
            if isinstance(module, replacing.QUANTIZED):
                expecting.finish(module)
            elif replacing.is_plain(module) and not module.weight.is_floating_point():
                raise ValueError(f"{name}.weight has another name there; load it with the class that saved it")
        for kind in _WRAPPERS:
            if not isinstance(vars(model).get(kind.method), kind):
                kind(model)
        return model

    def adopt(self, model: Any, is_repeatable: bool = False) -> None:
        """Marks a model that was quantized in memory as `from_pretrained` would have."""
        model.is_quantized, model.quantization_method, model.hf_quantizer = True, METHOD, self
        self.postprocess_model(model)
        self.is_repeatable = is_repeatable

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        private.save_under_own_names(model)  # as split BOF4 weights cannot be joined
        config = self.quantization_config
        if dense := replacing.unlisted_experts(model, config.skip):  # vLLM must know them before it reads a weight
            model.config.quantization_config = dataclasses.replace(config, skip=[*config.skip, *dense])
        return None, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # saving turns the config's into a name
        replacing.dequantize(model, dtype or model.dtype)
        private.save_under_own_names(model, False)  # which transformers 5.17 does not do by itself
        for kind in _WRAPPERS:
            if isinstance(wrapper := vars(model).get(kind.method), kind):
                wrapper.remove()
        return model


def _notice_bof4_config(parent: nn.Module, *_: object) -> None:
    """A model that is built empty from a BOF4 checkpoint's config, for accelerate to fill, shows it only so."""
    stored = getattr(vars(parent).get("config"), "quantization_config", None)
    if isinstance(stored, dict) and stored.get("quant_method") == METHOD:
        libraries.fit()


register_module_module_registration_hook(_notice_bof4_config)
