"""Fits PEFT to 4-bit weights, where it has no way to register a kind of layer. Other models are untouched."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from peft import PeftModel
from peft.tuners.lora import layer
from torch import Tensor

from centrifuge._bof4 import grouped
from centrifuge._bof4.hf.experts import BOF4Experts
from centrifuge._bof4.hf.replacing import uncounted
from centrifuge._runtime import private
from centrifuge._runtime.swapping import swapped


def _low_rank(wrapper: Any, adapters: list[str], name: str, x: Tensor, ends: Tensor) -> Tensor:
    """PEFT would add its product to the dense stack. This multiplies by the two factors instead."""

    def term(adapter: str) -> Tensor:
        a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
        a, b = a.unflatten(0, (len(ends), -1)), b.unflatten(1, (-1, len(ends))).permute(2, 0, 1)
        return grouped.dense(grouped.dense(x, a, ends) * wrapper.scaling[adapter], b, ends)

    return sum(map(term, adapters[1:]), term(adapters[0]))


@contextmanager
def _activate(wrapper: Any, stock: Callable[..., AbstractContextManager[Any]], active: list[str]) -> Iterator[None]:
    base, adapters = wrapper.get_base_layer(), [name for name in active if name in wrapper.lora_A]
    if not (isinstance(base, BOF4Experts) and adapters):
        context = stock(wrapper, active)
    else:
        context = swapped(base._adapters, wrapper.parameter_name, functools.partial(_low_rank, wrapper, adapters))
    with context:
        yield


def _with_view(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method finds a tensor of the dense weight's shape in the header's place."""

    @functools.wraps(method)
    def call(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(base := wrapper.get_base_layer(), BOF4Experts):
            return method(wrapper, *args, **kwargs)
        with swapped(vars(base), wrapper.parameter_name, base.view(wrapper.parameter_name)):
            return method(wrapper, *args, **kwargs)

    return call


def _count(model: Any, stock: Callable[[Any], tuple[int, int]] = PeftModel.get_nb_trainable_parameters) -> Any:
    trained, everything = stock(model)
    return trained, everything + uncounted(model)


if hasattr(_wrapper := getattr(layer, "ParamWrapper", None), private.ACTIVATE):  # or PEFT refuses the header itself
    for _name in ("get_param", "merge", "unmerge"):
        setattr(_wrapper, _name, _with_view(getattr(_wrapper, _name)))
    setattr(_wrapper, private.ACTIVATE, functools.partialmethod(_activate, getattr(_wrapper, private.ACTIVATE)))
PeftModel.get_nb_trainable_parameters = _count
