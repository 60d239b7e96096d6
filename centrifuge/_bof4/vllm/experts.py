"""BOF4 weights in vLLM's routed experts, of which each rank holds a slice of the inner columns."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from centrifuge._bof4 import grouped, shards, storage
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.quantizer import quantize_stack
from centrifuge._bof4.reference import Packed
from centrifuge._bof4.vllm.linear import WAY_OUT, refuse_offloading
from centrifuge._bof4.vllm.opaque import Opaque, as_parameters

_NAME = re.compile(r"(.*?\.(\d+))\.(\w+)\.(.+)")  # a block, its number, its child, and the rest


def _gated(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return activation(gate) * up


def _interleaved(x: Tensor) -> Tensor:
    gate = x[:, ::2].clamp(max=7.0)
    return (x[:, 1::2].clamp(-7.0, 7.0) + 1) * gate * (1.702 * gate).sigmoid()


# By vLLM's names, and with its constants.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functools.partial(_gated, F.silu),
    "gelu": functools.partial(_gated, F.gelu),
    "gelu_tanh": functools.partial(_gated, functools.partial(F.gelu, approximate="tanh")),
    "swigluoai": _interleaved,
    "relu2_no_mul": lambda x: x.relu().square(),
}


class _Experts(Opaque):
    def __init__(self, stacks: list[Packed], biases: list[Tensor | None], lead: int, layer: Any) -> None:
        super().__init__(layer.hidden_size, stacks[0].codes.device)
        self.up, self.down = map(as_parameters, stacks)
        self.up_bias, self.down_bias = (None if x is None else nn.Parameter(x, False) for x in biases)
        self.lead, self.count, self.activation = lead, layer.local_num_experts, _ACTIVATIONS[layer.activation.value]

    def compute(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        chosen, order, ends = grouped.deal(ids.where(ids >= 0, self.count), self.count)
        y = grouped.linear(x[order // ids.shape[-1]], Packed(*self.up), ends, "auto")
        y = self.activation(y if self.up_bias is None else y + self.up_bias[chosen])
        y = grouped.linear(F.pad(y, (self.lead, 0)) if self.lead else y, Packed(*self.down), ends, "auto")
        return grouped.collect(y if self.down_bias is None else y + self.down_bias[chosen], order, weights).to(x.dtype)


class BOF4ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, quantizes: bool) -> None:
        super().__init__(moe)
        refuse_offloading()
        self.quantizes, self.tensors = quantizes, dict[str, Tensor]()
        self.stacks: dict[str, Packed] = {}

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        config, reason = get_current_vllm_config(), None
        lora, settings = config.lora_config, (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
        if layer.activation.value not in _ACTIVATIONS or any(settings) or layer.apply_router_weight_on_input:
            reason = f"experts with this form of {layer.activation.value}. {WAY_OUT}"
        elif self.moe.moe_parallel_config.use_ep or self.moe.moe_parallel_config.dp_size > 1:
            reason = "expert parallelism, or data parallelism over experts. Use tensor parallelism."
        elif lora and "experts" in (lora.target_modules or ["experts"]):
            reason = "LoRA on experts in vLLM. Name the other modules in --lora-target-modules."
        elif config.load_config.load_format not in ("auto", "hf", "safetensors", "fastsafetensors"):
            reason = f"--load-format {config.load_config.load_format} for experts. Leave it out."
        if reason:
            raise NotImplementedError(f"bof4 does not support {reason}")
        self.device = torch.empty(0).device
        self.first = "gate_up_proj" if layer.activation.is_gated else "up_proj"

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def _inner(self, layer: Any) -> tuple[int, int]:
        """The inner columns of all ranks, and the first of this one's."""
        own = layer.intermediate_size_per_partition
        return own * self.moe.tp_size, own * self.moe.tp_rank

    def _own_rows(self, layer: Any) -> Tensor:
        """This rank's rows of one expert's first matrix."""
        inner, start = self._inner(layer)
        rows = torch.arange(start, start + layer.intermediate_size_per_partition, device=self.device)
        if layer.activation.value == "swigluoai":
            return torch.stack((2 * rows, 2 * rows + 1), 1).flatten()
        return torch.cat((rows, inner + rows)) if layer.activation.is_gated else rows

    def _dense(self, layer: Any, name: str) -> Tensor | None:
        """[experts, out, in], once all of it has come, whether it was stored fused or by expert."""
        if (fused := self.tensors.get(name)) is not None and fused.is_floating_point():
            is_transposed = layer.is_fused_checkpoint_transposed or layer.activation.value == "swigluoai"
            return self.tensors.pop(name).mT if is_transposed else self.tensors.pop(name)
        own = (
            [layer.ckpt_down_proj_name] if name == "down_proj" else [layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name]
        )
        keys = [[f"{e}.{x}.weight" for x in own if x] for e in range(layer.local_num_experts)]
        if not all(key in self.tensors for each in keys for key in each):
            return None
        return torch.stack([torch.cat([self.tensors.pop(key) for key in each]) for each in keys])

    def _whole(self, layer: Any, name: str) -> Packed | None:
        experts, inner = layer.local_num_experts, self._inner(layer)[0]
        if (dense := self._dense(layer, name)) is not None:
            if not self.quantizes:
                raise NotImplementedError(f"{layer.layer_name} is stored dense beside BOF4 experts. {WAY_OUT}")
            return quantize_stack(dense.to(layer.params_dtype), Recipe(), "auto", f"{layer.layer_name}.{name}")
        keys = (
            [storage.key_of(f"{name}_", x) for x in storage.names_of(self.tensors[name])]
            if name in self.tensors
            else [name]
        )
        if not all(key in self.tensors for key in keys):
            return None
        shape = (
            (layer.hidden_size, inner)
            if name == "down_proj"
            else (inner << layer.activation.is_gated, layer.hidden_size)
        )
        found = {f"{layer.layer_name}.{key}": self.tensors.pop(key) for key in keys}
        return storage.read(found, f"{layer.layer_name}.{name}_", experts * shape[0], shape[1], experts)

    def receive(self, layer: Any, key: str, tensor: Tensor) -> None:
        """A stack is cut as soon as it is whole."""
        if hasattr(layer, "bof4"):
            raise NotImplementedError("bof4 weights cannot be updated in a running vLLM; start it anew.")
        self.tensors[key] = tensor.to(self.device, copy=True)
        if (first := self._whole(layer, self.first)) is not None:
            starts = torch.arange(0, len(first.codes), len(first.codes) // layer.local_num_experts, device=self.device)
            self.stacks[self.first] = shards.rows(first, (starts[:, None] + self._own_rows(layer)).flatten())
        if (down := self._whole(layer, "down_proj")) is not None:
            start = self._inner(layer)[1]
            self.stacks["down_proj"], self.lead = shards.columns(
                down, start, start + layer.intermediate_size_per_partition
            )

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "bof4"):
            return
        names = self.first, "down_proj"
        up, down = (self.tensors.pop(f"{name}_bias", None) for name in names)
        if self.tensors or len(self.stacks) < 2 or self.moe.has_bias != (up is not None and down is not None):
            raise storage.damaged(layer.layer_name, "lacks some of its tensors, or has others")
        up = None if up is None else up[:, self._own_rows(layer)].to(layer.params_dtype)
        down = None if down is None or self.moe.tp_rank else down.to(layer.params_dtype)  # the ranks' sums are added
        layer.bof4 = _Experts([self.stacks.pop(name) for name in names], [up, down], self.lead, layer)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return layer.bof4(x, topk_weights, topk_ids)


def _without_experts(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Each of vLLM's models deals out experts' tensors in a way of its own, and none would know ours.

    So they are taken from the stream before it, by their block's number. Where vLLM has another name for the module
    around them than transformers, that module's other tensors get it.
    """
    layers: dict[str, tuple[Any, str | None]] = {}
    for name, module in model.named_modules():
        if isinstance(module, RoutedExperts) and isinstance(module.quant_method, BOF4ExpertsMethod):
            if not (match := _NAME.fullmatch(name)) or match[2] in layers:
                raise NotImplementedError(f"bof4 cannot tell which stored tensors are those of {name}. {WAY_OUT}")
            layers[match[2]] = module, None if hasattr(model.get_submodule(match[1]), "mlp") else match[3]
    for name, tensor in weights:
        if (match := _NAME.fullmatch(name)) and match[2] in layers:
            layer, renamed = layers[match[2]]
            if ".experts." in name:
                layer.quant_method.receive(layer, name.partition(".experts.")[2], tensor)
                continue
            name = f"{match[1]}.{renamed}.{match[4]}" if renamed and match[3] == "mlp" else name
        yield name, tensor


_all_weights = DefaultModelLoader.get_all_weights
DefaultModelLoader.get_all_weights = lambda self, config, model: _without_experts(
    model, _all_weights(self, config, model)
)
