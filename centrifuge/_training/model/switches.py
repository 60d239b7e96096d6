"""What a model's results depend on, other than its inputs. Cached keys hold only while all of it stays the same."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._runtime.private import fsdp1, modules_of, version_of
from centrifuge._runtime.sharding import is_sharded
from centrifuge._runtime.swapping import all_swapped

_SIMPLE = {bool, int, float, str}


def _is_simple(x: Any) -> bool:
    """Whether a value is plain enough to compare, as the names of a layer's active adapters or their scales are."""
    kind = type(x)
    return kind in (list, dict) and _SIMPLE.issuperset(map(type, x.values() if kind is dict else x))


def weights(parameters: list[nn.Parameter], are_sharded: bool) -> list[Any]:
    """Fused optimizers and `.data` change a weight without changing its version, so one value of each is read too."""
    if are_sharded:
        return [version_of(p) for p in parameters if is_sharded(p)]
    plain = [p.data for p in parameters if type(p) is nn.Parameter and p.numel() and p.dim() > 1 and not p.is_meta]
    values = [x.as_strided((1,), (1,)).to(plain[0].device) for x in plain if x.itemsize > 1]
    return [*map(version_of, parameters), torch.cat(values).double().cpu().numpy().tobytes() if values else None]


class Switches:
    """The plain attributes of its modules, which hold its mode and its adapters' state; and autocast."""

    def __init__(self, model: nn.Module, parameters: list[nn.Parameter], keywords: dict[str, Any]) -> None:
        self.attributes = {
            (module, name): x if type(x) in _SIMPLE else copy.copy(x)
            for module in modules_of(model)
            if not isinstance(module, fsdp1())  # whose attributes say whether it reduces gradients
            for name, x in vars(module).items()
            if type(x) in _SIMPLE or (_is_simple(x) and name not in ("_parameters", "_buffers", "_modules"))
        }
        self.parameters, self.learn, kind = parameters, [p.requires_grad for p in parameters], parameters[0].device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.keywords = {name: x.item() if isinstance(x, Tensor) else x for name, x in keywords.items()}

    def _changed(self) -> list[tuple[nn.Module, str]]:
        return [
            key for key, x in self.attributes.items() if type(y := vars(key[0]).get(key[1])) is not type(x) or y != x
        ]

    def forget_changed(self) -> None:
        """Stops watching what the model changed itself in a pass, such as a counter."""
        for key in self._changed():
            del self.attributes[key]

    def difference(self, keywords: dict[str, Any]) -> str | None:
        """The name of a setting that differs now from the recorded one, if any does."""
        kind, given = self.autocast[0], {name: x.item() if isinstance(x, Tensor) else x for name, x in keywords.items()}
        if changed := self._changed():
            return f"{type(changed[0][0]).__name__}.{changed[0][1]}"
        if self.learn != [p.requires_grad for p in self.parameters]:
            return "a parameter's requires_grad"
        if self.autocast != (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)):
            return "autocast"
        return None if given == self.keywords else "a keyword of the model"

    def restored(self) -> ExitStack:
        """Puts the recorded settings back, until the result is closed."""
        stack = all_swapped((vars(module), name, self.attributes[module, name]) for module, name in self._changed())
        for p, learns in zip(self.parameters, self.learn, strict=True):
            if p.requires_grad != learns:
                stack.callback(p.requires_grad_, p.requires_grad)
                p.requires_grad_(learns)
        stack.enter_context(torch.autocast(*self.autocast, cache_enabled=False))
        return stack
