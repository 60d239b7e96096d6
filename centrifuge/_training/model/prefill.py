"""While a trainer generates, equal prompts and their images are read once, and their part of the cache is copied."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from centrifuge._runtime.generators import RandomState
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.copies import LEAST_RUN
from centrifuge._training.prefixes import media

_BY_ROW = "input_ids", "attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids"


def _batch_axis(x: Tensor) -> int:
    return x.dim() - 2


def has_common_starts(ids: Tensor, mask: Tensor, without_equal_rows: bool) -> bool:
    """Whether two sequences begin with a run of the same tokens, behind any padding."""
    first = (mask != 0).byte().argmax(1, keepdim=True)
    columns = (first + torch.arange(LEAST_RUN, device=mask.device)).clamp(max=ids.shape[1] - 1)
    starts = ids.gather(1, columns.to(ids.device)).unique(dim=0)
    return len(starts) < len(ids.unique(dim=0) if without_equal_rows else ids)


def read_once(
    forward: Callable[..., Any],
    kwargs: dict[str, Any],
    placeholders: list[int],
    mixes: Callable[[], bool],
    is_safe: Callable[[], bool],
) -> Any:
    """The backbone's output, or None if this call is not a prefill with equal rows that may be read as one.

    A model that `mixes` tokens by other means than attention must hold that state in its cache. `is_safe` says that no
    sequence depends on the others.
    """
    name = next((name for name, x in kwargs.items() if type(x) is DynamicCache), None)
    if name is None or not isinstance(ids := kwargs.get("input_ids"), Tensor) or min(ids.shape) < 2:
        return None
    cache = kwargs[name]
    rows = {key: kwargs[key] for key in _BY_ROW if kwargs.get(key) is not None}
    images = media.among(kwargs)
    others = tensors_in([x for key, x in kwargs.items() if key not in (*rows, *images, "cache_position")])
    if others or cache.get_seq_length() or (mixes() and not any(hasattr(x, "conv_states") for x in cache.layers)):
        return None
    if not all(isinstance(x, Tensor) and x.shape[-2:] in (ids.shape, (1, ids.shape[1])) for x in rows.values()):
        return None
    rows = {key: x for key, x in rows.items() if x.shape[-2:] == ids.shape}
    by_row = media.split(images, list(ids.cpu().numpy()), placeholders) if images else [{} for _ in ids]
    if by_row is None:
        return None
    columns = [x.movedim(_batch_axis(x), 0).flatten(1).long() for x in rows.values()]
    keys = torch.cat([*columns, columns[0].new_tensor(media.numbered(by_row))[:, None]], 1)
    distinct, source = keys.unique(dim=0, return_inverse=True)
    if len(distinct) == len(ids) or not is_safe():
        return None
    first = source.new_zeros(len(distinct)).scatter_(0, source, torch.arange(len(ids), device=source.device))
    if len(first) == 1 and mixes() and "attention_mask" in rows and not rows["attention_mask"].all():
        first = first.repeat(2)  # some hybrids mask their padding only in a batch of several sequences
    fewer = {key: x.index_select(_batch_axis(x), first) for key, x in rows.items()} | {name: copy.deepcopy(cache)}
    if images:
        fewer |= media.joined([by_row[row] for row in first.tolist()])
    random_state = RandomState.of(ids.device)
    output = forward(**kwargs | fewer)
    if random_state.has_moved():  # with dropout, the samples would not be stock's
        random_state.restore()
        return None
    vars(cache).update(vars(fewer[name]))
    cache.reorder_cache(source)
    for i, (key, x) in enumerate(list(output.items())):
        if x is fewer[name]:
            output[key] = cache
        elif isinstance(x, Tensor) and (i == 0 or not images):  # `generate` does not read the images' features
            output[key] = x.index_select(0, source.to(x.device))
    return output
