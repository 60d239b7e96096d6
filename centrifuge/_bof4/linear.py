from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._bof4 import products, storage, stored
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.quantizer import quantize
from centrifuge._bof4.reference import Packed
from centrifuge._bof4.weight import Weight
from centrifuge._runtime import backends, private
from centrifuge._runtime.private import parameters_of

_PLAIN, _SCALED = operator.itemgetter(*Packed._fields[:-1]), operator.itemgetter(*Packed._fields)


def recipe_of(config: Recipe | None) -> Recipe:
    """A copy, without what only transformers needs."""
    if config is not None and not isinstance(config, Recipe):
        raise TypeError(f"config must be a centrifuge.BOF4Config; got {type(config).__name__}")
    return Recipe(**{field.name: getattr(config or Recipe, field.name) for field in dataclasses.fields(Recipe)})


def _as_made(recipe: Recipe, packed: Packed) -> Recipe:
    """A loaded weight may have been made by another."""
    return dataclasses.replace(recipe, column_scales=packed.column_scales is not None)


def _warn_of_rewrite(before: Tensor, wanted: Tensor, after: Tensor) -> None:
    ratio = float(f"{(after.float() - wanted).norm() / (wanted.float() - before).norm():.1g}")
    warnings.warn(
        f"A BOF4 weight was written to, and so quantized again. That added an error of about {ratio:g} times the "
        "change itself. To lose nothing, call model.dequantize() first.",
        stacklevel=1,
    )


class BOF4Linear(nn.Linear, private.Convertible):
    """An `nn.Linear` with frozen 4-bit weights. Its input and its bias get gradients.

    It computes in the dtype of its input, or its config's `compute_dtype`.
    `weight` takes no memory: reading it dequantizes, and writing it
    quantizes again.
    """

    codes: Tensor  # and the other fields of `Packed`
    _stores_header = True  # not while transformers loads it, which takes every stored tensor for a parameter

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        config: Recipe | None = None,
        backend: str = "auto",
    ) -> None:
        backends.check_name(backend)
        dense = nn.Linear(in_features, out_features, bias, device, dtype)
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.backend = in_features, out_features, backend
        self._recipe, self._dtype = recipe_of(config), dense.weight.dtype
        self._from_conv1d = False  # transformers' Conv1D, to which a dequantized model goes back
        if dense.weight.is_meta:
            self._hold(
                storage.empty(out_features, in_features, self._recipe.block_size, 1, self._recipe.scales_columns)
            )
        else:
            self._hold(quantize(dense.weight, self._recipe, backend, "weight"))
        self.register_parameter("bias", dense.bias)

    @classmethod
    def from_linear(cls, linear: nn.Linear, config: Recipe | None = None, *, backend: str = "auto") -> BOF4Linear:
        """Quantizes the layer's weight and shares its bias. The layer itself stays as it is."""
        if not isinstance(linear, nn.Linear) or type(linear).forward is not nn.Linear.forward:
            raise TypeError(f"Expected a dense nn.Linear with no forward of its own; got {type(linear).__name__}")
        layer = cls(
            linear.in_features, linear.out_features, False, "meta", linear.weight.dtype, config=config, backend=backend
        )
        layer._hold(quantize(linear.weight, layer._recipe, backend, "weight"), linear.weight.requires_grad)
        layer.bias = linear.bias
        return layer.train(linear.training)

    def _hold(self, packed: Packed, trainable: bool = True) -> None:
        stored.hold(self, "", packed, trainable)

    @property
    def _packed(self) -> Packed:
        return stored.held(self, "")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        stored.mark(self)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and (wanted := self._recipe.compute_dtype) in (None, products.INT8):
            own = parameters_of(self)
            tensors = (_SCALED if "column_scales" in own else _PLAIN)(own)
            if (y := products.again(input, tensors, own["bias"], wanted or self.backend)) is not None:
                return y
        if not input.is_floating_point() or input.shape[-1:] != (self.in_features,):
            raise ValueError(f"Expected floats [..., {self.in_features}]; got {input.dtype} {list(input.shape)}")
        (x, backend, dtype), bias = stored.computing(input, self._recipe, self.backend), parameters_of(self)["bias"]
        y = products.linear(x, self._packed, None if bias is None else bias.to(x.dtype), backend)
        return y if y.dtype == dtype else y.to(dtype)

    def dequantize(self) -> Tensor:
        """A new [out_features, in_features] tensor, in the dtype that the dense layer had, or was since cast to."""
        return products.dequantize(products.operands(self._packed), self.in_features, self._dtype, self.backend)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():
            return self.dequantize()
        like = torch.empty(self.out_features, self.in_features, dtype=self._dtype, device="meta")
        return Weight(like, self.codes.device, self.dequantize, self._write)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._write(value)
        else:
            super().__setattr__(name, value)

    @torch.no_grad()
    def _write(self, weight: Tensor) -> None:
        before = self.dequantize().float()
        if weight.shape != before.shape:
            raise ValueError(f"weight must be {list(before.shape)}; got {list(weight.shape)}")
        weight = weight.to(before.device, self._dtype).clone()
        if not torch.equal(weight.float(), before):
            recipe = _as_made(self._recipe, self._packed)
            trainable = isinstance(self.codes, stored.Trainable)
            self._hold(quantize(weight, recipe, self.backend, "the new weight"), trainable)
            _warn_of_rewrite(before, weight, self.dequantize())

    def reset_parameters(self) -> None:
        fresh = BOF4Linear(
            self.in_features, self.out_features, True, self.codes.device, self._dtype, config=self._recipe
        )
        self._hold(fresh._packed)
        if self.bias is not None:
            self.bias.detach().copy_(fresh.bias.detach())

    def _converting(self, fn: Callable[[Tensor], Tensor]) -> None:
        self._dtype = stored.converted(fn, self._dtype, self.codes.device)

    @property
    def _block(self) -> int:
        return 2 * self.codes.shape[2]

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        if self._stores_header:
            destination[prefix + storage.HEADER] = storage.header(stored.even_sharded(self, ""), self.in_features)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """Checks all tensors before it takes any. Their block size and outliers may differ from this layer's."""
        state_dict, (_, missing, *_) = dict(state_dict), rest
        if not any(prefix + name in state_dict for name in storage.NAMES):
            missing.append(prefix + storage.HEADER)
        state_dict |= stored.take(self, "", state_dict, prefix, self.out_features, self.in_features)
        state_dict.pop(prefix + storage.HEADER, None)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, block_size={self._block}"
