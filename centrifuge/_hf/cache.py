"""How a transformers model is given its cache."""

import inspect
from typing import Any

from torch import nn
from transformers import Cache, PreTrainedModel


def cache_argument(model: nn.Module, cache: Cache) -> dict[str, Any]:
    """The keyword that passes this cache to `forward` and `generate`. Older transformers do not name it `cache`."""
    inner = next(module for module in model.modules() if isinstance(module, PreTrainedModel))
    return {"cache" if "cache" in inspect.signature(inner.forward).parameters else "past_key_values": cache}
