"""Switches a model's config to our attention, and gets at the stock attention meanwhile.

A config names ours only while a training pass or a sparse prefill runs. At all other
times the model runs the attention that it was loaded with.
"""

import copy
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from centrifuge._hf.masks import Attending, DeferredMask, MaskRead
from centrifuge._runtime import private

NAME = "centrifuge"
_KNOWN = {"position_ids", "cache_position", "s_aux"}  # tensors that attention may be given


class _Engagement(NamedTuple):
    attention: Callable[..., Any]
    masks: list[DeferredMask]


_engagement: ContextVar[_Engagement | None] = ContextVar("centrifuge_attention", default=None)

_lock = threading.RLock()  # a finalizer may take it
_users: Counter[int] = Counter()
_stock: dict[int, str | None] = {}


@contextmanager
def naming_ours(config: PreTrainedConfig) -> Iterator[None]:
    """Counted, as models and autograd's threads may share one config. To all others, attention is as it was."""
    with _lock:
        if not _users[id(config)]:
            _stock[id(config)] = private.attention_name(config)
            private.name_attention(config, NAME)
        _users[id(config)] += 1
    try:
        yield
    finally:
        with _lock:
            _users[id(config)] -= 1
            if not _users[id(config)]:
                del _users[id(config)]
                private.name_attention(config, _stock.pop(id(config)))


@contextmanager
def engaged(
    config: PreTrainedConfig, attention: Callable[..., Any], refusal: Callable[[str], Exception]
) -> Iterator[list[DeferredMask]]:
    """Makes `attention` the model's in this thread. Yields a list that gets each mask which the model makes."""
    engagement = _Engagement(attention, [])
    token = _engagement.set(engagement)
    try:
        with naming_ours(config):
            yield engagement.masks
    except MaskRead as error:
        raise refusal(str(error)) from None
    finally:
        _engagement.reset(token)


def stock_name(config: Any) -> str:
    with _lock:
        return _stock.get(id(config), private.attention_name(config)) or "eager"


def stock_mask(**arguments: Any) -> Any:
    masks, name = AttentionMaskInterface(), stock_name(arguments["config"])
    return masks[name](**arguments) if name in masks else None


def stock_mask_for(mask: object) -> Any:
    """What the stock attention takes in place of this mask."""
    if not isinstance(mask, DeferredMask):
        return mask
    if not mask.stock:
        mask.stock.append(stock_mask(**mask.arguments))
    return mask.stock[0]


def eager_attention(module: Any, *args: Any, **options: Any) -> tuple[Any, Any]:
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **options)


def stock_attention(module: Any, *args: Any, **options: Any) -> tuple[Any, Any]:
    name = stock_name(module.config)
    if name == "eager":
        return eager_attention(module, *args, **options)
    if name != "sdpa":  # flash attention loads the kernel that the module's config names
        module = copy.copy(module)
        module.config = copy.copy(module.config)
        private.name_attention(module.config, name)
    return AttentionInterface()[name](module, *args, **options)


def unknown_tensors(options: dict[str, Any], given: Set[str]) -> str | None:
    """Why the kernels cannot take attention's `options`. `given` is the caller's own keywords, which pass unread."""
    tensors = [name for name, x in options.items() if isinstance(x, Tensor) and name not in _KNOWN]
    unknown = [name for name in tensors if name not in given or name == "position_bias"]
    return f"its attention takes {', '.join(sorted(unknown))}, which the kernels lack" if unknown else None


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any) -> Any:
    if isinstance(attention_mask, Attending):
        return attention_mask.attend(module, query, key, value, **options)
    if engagement := _engagement.get():
        if isinstance(attention_mask, DeferredMask):
            attention_mask.check_keys(key)
        return engagement.attention(module, query, key, value, attention_mask, **options)
    return stock_attention(module, query, key, value, stock_mask_for(attention_mask), **options)


def _mask(**arguments: Any) -> Any:
    engagement = _engagement.get()
    if engagement is None:
        return stock_mask(**arguments)
    if isinstance(offset := arguments.get("q_offset"), Tensor):  # a static cache's counter, which its layers advance
        arguments["q_offset"] = offset.clone() if arguments["q_length"] == 1 else int(offset)
    mask = DeferredMask(arguments)
    engagement.masks.append(mask)
    return mask


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
