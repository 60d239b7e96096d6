"""BOF4 in `from_pretrained` and `save_pretrained`. Importing this registers the method with transformers."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from centrifuge._bof4 import storage
from centrifuge._bof4.hf import replacing
from centrifuge._bof4.hf.checkpoint import Checkpoint
from centrifuge._bof4.hf.config import METHOD, BOF4Config
from centrifuge._bof4.linear import BOF4Linear
from centrifuge._bof4.reference import Packed
from centrifuge._bof4.weight import Weight
from centrifuge._runtime import private

register_quantization_config(METHOD)(BOF4Config)


def _stand_in(model: nn.Module, name: str, config: BOF4Config, packed: Packed) -> None:
    """Puts a layer with the shapes of `packed` in place, which transformers then fills and places as it does any."""
    parent, _, own = name.rpartition(".")
    layer = replacing.placeholder(model.get_submodule(name), config)
    layer._reserve(2 * packed.codes.shape[2], len(packed.outlier_columns))
    layer._stores_header = False
    model.get_submodule(parent).register_module(own, layer)


@register_quantizer(METHOD)
class BOF4Quantizer(HfQuantizer):
    quantization_config: BOF4Config
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: BOF4Config, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.waiting: set[str] = set()  # dense layers to be quantized as their weights arrive
        self.failure: Exception | None = None

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise NotImplementedError(
                "BOF4 layers cannot be split by distributed_config or tp_plan. Spread the model with device_map, "
                "or load it on each rank and apply FSDP2's fully_shard."
            )
        if self.pre_quantized:
            self._expect_stored(model, checkpoint_files)
        else:
            self.waiting = set(replacing.choose(model, self.quantization_config.skip))

    def _expect_stored(self, model: Any, files: list[str] | None) -> None:
        base, kept = f"{model.base_model_prefix}.", replacing.always_kept(model)
        headers, absent = set(), []
        with Checkpoint(files) as checkpoint:
            for name, module in [(name, m) for name, m in model.named_modules() if replacing.is_plain(m)]:
                names = name, base + name, name.removeprefix(base)
                if stored := next(filter(checkpoint.holds, names), None):
                    packed = checkpoint.read(stored, replacing.matrix(module).shape, module.bias is not None)
                    _stand_in(model, name, self.quantization_config, packed)
                    headers |= {rf"^{re.escape(x)}\.{storage.HEADER}$" for x in names}
                elif module not in kept and not any(f"{x}.weight" in checkpoint.files for x in names):
                    absent += [name] if re.search(r"\.\d+\.", name) else []  # outside the blocks, it may be a new head
        private.expect_keys(model, headers)
        if headers and absent:
            raise storage.damaged(f"{absent[0]}.weight", "is missing")
        if not headers:
            raise ValueError(
                f"The config says BOF4, but the checkpoint has no BOF4 weight for any layer of {type(model).__name__}. "
                "Load it with the class that saved it. If its weights are dense, take quantization_config out of "
                "config.json."
            )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        layer, _dot, own = param_name.rpartition(".")
        return own == "weight" and layer in self.waiting

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For `device_map`. A quarter of a bit is left for outliers."""
        if self.param_needs_quantization(model, param_name):
            return (4.25 + 16 / self.quantization_config.block_size) / 8
        return 0 if isinstance(param, Weight) else param.element_size()

    def get_quantize_ops(self) -> BOF4Quantizer:
        return self

    def convert(self, tensors: dict[str, Any], model: Any, missing_keys: set[str], **_: Any) -> dict[str, Any]:
        """Called with each weight as it is read, so that the dense model never exists."""
        for key in [key for key in tensors if self.param_needs_quantization(model, key)]:
            name, weight = key.removesuffix(".weight"), tensors.pop(key)
            weight, module = weight[0] if isinstance(weight, list) else weight, model.get_submodule(name)
            if self.failure is not None:
                continue
            try:
                if weight.shape != module.weight.shape:
                    raise ValueError(
                        f"{key} is {list(weight.shape)}, and the config makes it {list(module.weight.shape)}"
                    )
                weight = weight.to(module.weight.dtype) if weight.is_floating_point() else weight
                packed = replacing.quantized(module, name, self.quantization_config, weight=weight)._packed
            except (ValueError, TypeError) as error:  # transformers would raise its own, which names no tensor
                self.failure = error.with_traceback(None)
                continue
            _stand_in(model, name, self.quantization_config, packed)
            self.waiting.remove(name)
            missing_keys.discard(key)
            tensors |= {f"{name}.{field}": x for field, x in packed._asdict().items()}
        return tensors

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.failure is not None:
            raise self.failure
        late = {name: model.get_submodule(name) for name in self.waiting}  # not in the checkpoint, so drawn at random
        replacing.swap(model, {m: replacing.quantized(m, name, self.quantization_config) for name, m in late.items()})
        self.waiting.clear()
        for name, module in model.named_modules():
            if isinstance(module, BOF4Linear):
                module._stores_header = True
            elif replacing.is_plain(module) and not module.weight.is_floating_point():
                raise ValueError(f"{name}.weight has another name there; load it with the class that saved it")
        return model

    def adopt(self, model: Any) -> None:
        """Marks a model that was quantized in memory as `from_pretrained` would have."""
        model.is_quantized, model.quantization_method, model.hf_quantizer = True, METHOD, self
        self.postprocess_model(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[None, dict[str, str]]:
        private.save_under_own_names(model)  # as split BOF4 weights cannot be joined
        return None, {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        layers = [m for m in model.modules() if isinstance(m, BOF4Linear)]
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # saving turns the config's into a name
        replacing.swap(model, {m: replacing.dense(m, dtype or model.dtype) for m in layers})
        return model
