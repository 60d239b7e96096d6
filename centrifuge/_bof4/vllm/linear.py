"""BOF4 weights in vLLM's linear layers, which fuse several stored matrices and hold one rank's shard of each."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from centrifuge._bof4 import products, shards, storage
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.quantizer import quantize
from centrifuge._bof4.reference import Packed
from centrifuge._bof4.vllm.opaque import Opaque, as_parameters

WAY_OUT = "Serve it with `centrifuge serve`, or give vLLM the dense model without --quantization."


class _ReceivingParameter(nn.Parameter):
    """An empty parameter, through which vLLM hands over a stored tensor of any shape.

    A model that changes a weight as it loads changes the header, which then fails its check. One that first asks
    for `output_dim`, as Falcon does to reorder its heads, would skip the change without a word.
    """

    weight_loader: Callable[..., None]

    @property
    def output_dim(self) -> NoReturn:
        raise NotImplementedError(f"vLLM rearranges this model's weights as it loads, which bof4 lacks. {WAY_OUT}")


class _Part(nn.Module):
    """Some rows of a layer. `lead` columns of its first block belong to the rank before, and meet zeros."""

    def __init__(self, weight: Packed | Tensor, lead: int) -> None:
        super().__init__()
        self.lead, self.dense = lead, isinstance(weight, Tensor)
        self.tensors = as_parameters(weight)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.dense:
            return F.linear(x, self.tensors[0], bias)
        return products.linear(F.pad(x, (self.lead, 0)) if self.lead else x, Packed(*self.tensors), bias, "auto")


def _absent(tensors: dict[str, Tensor], prefix: str) -> list[str]:
    header = tensors.get(prefix + storage.HEADER)
    names = [storage.HEADER] if header is None else storage.names_of(header)
    return [prefix + name for name in names if prefix + name not in tensors]


class _Parts(Opaque):
    def __init__(self, parts: list[tuple[Packed | Tensor, int]], rows: int, device: torch.device) -> None:
        super().__init__(rows, device)
        self.parts = nn.ModuleList(_Part(*part) for part in parts)

    def compute(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(self.parts) == 1:
            return self.parts[0](x, bias)
        y = torch.cat([part(x, None) for part in self.parts], -1)
        return y if bias is None else y + bias


def refuse_offloading() -> None:
    offload = get_current_vllm_config().offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise NotImplementedError("vLLM plans its offloading before bof4 weights exist; turn offloading off.")


class BOF4LinearMethod(LinearMethodBase):
    """vLLM's quantization method of one layer.

    Whether a matrix is quantized shows only when it arrives, so no list of names can go stale.
    """

    def __init__(self, quantizes: bool) -> None:
        refuse_offloading()
        self.quantizes, self.loaded = quantizes, False
        self.waiting: dict[Any, dict[str, Tensor]] = defaultdict(dict)  # by vLLM's name for a part of a fused layer
        self.parts: dict[range, tuple[Packed | Tensor, int]] = {}  # by their rows in this layer

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.shape, self.all_columns = (sum(output_partition_sizes), input_size_per_partition), input_size
        self.dtype, self.dense_loader = params_dtype, attributes["weight_loader"]
        # Models take their dtype from `weight`, before it is loaded and after.
        for name, dtype in zip(storage.NAMES, (params_dtype, *storage.DTYPES), strict=True):
            inbox = _ReceivingParameter(torch.empty(0, dtype=dtype), requires_grad=False)
            inbox.weight_loader = functools.partial(self._receive, layer.prefix, name)
            layer.register_parameter(name, inbox)

    def _sources(self, axis: int, stored: int, shard: Any) -> Tensor:
        """For each row or column here, the stored one that vLLM's own loader would put there, or -1."""
        probe = nn.Parameter(torch.full((self.shape[axis],), -1, device="cpu"), requires_grad=False)
        setattr(probe, ("output_dim", "input_dim")[axis], 0)
        self.dense_loader(probe, torch.arange(stored, device="cpu"), *([] if shard is None else [shard]))
        return probe.data

    def _receive(self, prefix: str, name: str, inbox: Tensor, stored: Tensor, shard: Any = None) -> None:
        if self.loaded:
            raise NotImplementedError("bof4 weights cannot be updated in a running vLLM; start it anew.")
        prefix = f"{prefix}." if shard is None else f"{prefix}[{shard}]."
        if name == storage.HEADER and stored.is_floating_point():
            if stored.shape[1:] != (self.all_columns,):
                raise ValueError(f"{prefix}{name} must have {self.all_columns} columns; got {list(stored.shape)}")
            dense = stored.to(inbox.device, self.dtype)
            self._keep(quantize(dense, Recipe(), "auto", prefix + name) if self.quantizes else dense, shard)
            return
        tensors = self.waiting[prefix, shard]
        tensors[prefix + name] = stored.to(inbox.device, copy=True)  # a streaming loader reuses its buffer
        if not _absent(tensors, prefix):
            del self.waiting[prefix, shard]
            self._keep(storage.read(tensors, prefix, len(tensors[prefix + "codes"]), self.all_columns), shard)

    def _keep(self, weight: Packed | Tensor, shard: Any) -> None:
        like = weight if isinstance(weight, Tensor) else weight.codes
        sources = self._sources(0, len(like), shard)
        places = (sources >= 0).nonzero()[:, 0]
        rows, width = sources[places].to(like.device), self.shape[1]
        start = 0 if width == self.all_columns else int(self._sources(1, self.all_columns, shard)[0])
        self.parts[range(int(places[0]), int(places[0]) + len(places))] = (
            (weight[rows, start : start + width], 0)
            if isinstance(weight, Tensor)
            else shards.columns(shards.rows(weight, rows), start, start + width)
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.loaded:
            return
        for (prefix, _), tensors in self.waiting.items():
            raise storage.damaged(_absent(tensors, prefix)[0], "is missing")
        spans = sorted(self.parts, key=lambda span: span.start)
        if [0, *(span.stop for span in spans)] != [*(span.start for span in spans), self.shape[0]]:
            raise storage.damaged(layer.prefix, "got no weights for some of its rows")
        parts = [self.parts.pop(span) for span in spans]
        self.loaded = True
        for name in Packed._fields:
            delattr(layer, name)
        dense = [weight for weight, _ in parts if isinstance(weight, Tensor)]
        packed = [weight for weight, _ in parts if isinstance(weight, Packed)]
        if not packed:  # a skipped layer
            layer.weight, layer.quant_method = nn.Parameter(torch.cat(dense), False), UnquantizedLinearMethod()
            layer.quant_method.process_weights_after_loading(layer)
            return
        if not dense and shards.can_stack(packed):
            parts = [(shards.stack(packed), parts[0][1])]
        layer.bof4 = _Parts(parts, self.shape[0], packed[0].codes.device)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.bof4(x) if bias is None else layer.bof4(x, bias)
