"""Fits PEFT to 4-bit weights, where it has no way to register a kind of layer. Other models are untouched."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from peft import PeftModel, prepare_model_for_kbit_training
from peft.tuners.lora import layer
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import Tensor

from centrifuge._bof4 import grouped
from centrifuge._bof4.hf import base, merging
from centrifuge._bof4.hf.experts import BOF4Experts
from centrifuge._bof4.hf.replacing import QUANTIZED, uncounted
from centrifuge._runtime import private
from centrifuge._runtime.sharding import has_other_ranks
from centrifuge._runtime.swapping import redirect, swapped


def _low_rank(wrapper: Any, adapters: list[str], name: str, x: Tensor, ends: Tensor) -> Tensor:
    """PEFT would add its product to the dense stack. This multiplies by the two factors instead."""

    def term(adapter: str) -> Tensor:
        a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
        a, b = a.unflatten(0, (len(ends), -1)), b.unflatten(1, (-1, len(ends))).permute(2, 0, 1)
        return grouped.dense(grouped.dense(x, a, ends) * wrapper.scaling[adapter], b, ends)

    return sum(map(term, adapters[1:]), term(adapters[0]))


@contextmanager
def _activate(wrapper: Any, stock: Callable[..., AbstractContextManager[Any]], active: list[str]) -> Iterator[None]:
    experts, adapters = wrapper.get_base_layer(), [name for name in active if name in wrapper.lora_A]
    if not (isinstance(experts, BOF4Experts) and adapters):
        context = stock(wrapper, active)
    else:
        context = swapped(experts._adapters, wrapper.parameter_name, functools.partial(_low_rank, wrapper, adapters))
    with context:
        yield


def _with_view(stock: Callable[..., Any], wrapper: Any) -> Any:
    """The method finds a tensor of the dense weight's shape in the header's place."""
    if not isinstance(experts := wrapper.get_base_layer(), BOF4Experts):
        return stock(wrapper)
    with swapped(vars(experts), wrapper.parameter_name, experts.view(wrapper.parameter_name)):
        return stock(wrapper)


def _count(model: Any, stock: Callable[[Any], tuple[int, int]] = PeftModel.get_nb_trainable_parameters) -> Any:
    trained, everything = stock(model)
    return trained, everything + uncounted(model)


def _has_4_bits(model: Any) -> bool:
    return base.is_bof4(model) or any(isinstance(m, QUANTIZED) for m in model.modules())


def _prepare(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """PEFT turns checkpointing on only for the methods that it knows."""
    with swapped(vars(model), "is_loaded_in_4bit", True) if _has_4_bits(model) else nullcontext():
        return stock(model, *args, **kwargs)


def _merge(stock: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    merging.before_layer_merge(wrapper)
    try:
        return stock(wrapper, *args, **kwargs)
    finally:
        merging.after_layer_unmerge(wrapper)  # if nothing was merged


def _unmerge(stock: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(wrapper, *args, **kwargs)
    merging.after_layer_unmerge(wrapper)
    return result


def _merge_and_unload(stock: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    merge = functools.partial(stock, tuner, *args, **kwargs)
    return merging.merged(tuner.model, merge) if _has_4_bits(tuner.model) else merge()


def _inject(stock: Callable[..., Any], tuner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(tuner, model, *args, **kwargs)
    if base.is_bof4(model) and has_other_ranks():
        model.hf_quantizer.samples = base.samples(model)
    return result


def _given(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    return dict(zip(inspect.signature(stock).parameters, args, strict=False)) | kwargs


def _save(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    result, given = stock(model, *args, **kwargs), _given(stock, model, *args, **kwargs)
    for name in (given.get("selected_adapters") or model.peft_config) if given.get("is_main_process", True) else ():
        base.record(model.get_base_model(), Path(given["save_directory"], "" if name == "default" else name))
    return result


def _load(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    result, given = stock(model, *args, **kwargs), _given(stock, model, *args, **kwargs)
    if isinstance(folder := given.get("model_id"), str | Path):
        base.warn_if_other(model.get_base_model(), Path(folder, given.get("subfolder") or ""))
    return result


def _around(kind: Any, name: str, ours: Callable[..., Any]) -> None:
    """Wraps the method in the class and in each subclass that has one of its own."""
    if inspect.isfunction(stock := vars(kind).get(name)) and vars(stock).get(__name__) is not ours:

        @functools.wraps(stock)
        def call(*args: Any, **kwargs: Any) -> Any:
            return ours(stock, *args, **kwargs)

        vars(call)[__name__] = ours
        setattr(kind, name, call)
    for subclass in kind.__subclasses__():
        _around(subclass, name, ours)


if hasattr(_wrapper := getattr(layer, "ParamWrapper", None), private.ACTIVATE):  # or PEFT refuses the header itself
    _around(layer.ParamWrapper, "get_param", _with_view)
    setattr(_wrapper, private.ACTIVATE, functools.partialmethod(_activate, getattr(_wrapper, private.ACTIVATE)))
PeftModel.get_nb_trainable_parameters = _count
redirect(prepare_model_for_kbit_training, _prepare)
_around(BaseTunerLayer, "merge", _merge)
_around(BaseTunerLayer, "unmerge", _unmerge)
_around(BaseTuner, "merge_and_unload", _merge_and_unload)
_around(BaseTuner, "inject_adapter", _inject)
_around(PeftModel, "save_pretrained", _save)
_around(PeftModel, "load_adapter", _load)
