"""What a model gets in place of an attention mask while its attention is ours."""

from typing import Any, NoReturn

from torch import Tensor

ENTRIES_AT_ONCE = 2**24
HIDDEN = -1e4  # an additive mask at or below this hides a key


class MaskRead(AttributeError):
    """An AttributeError, so that `hasattr` still answers."""


class Deferred:
    """What layers get in place of a mask. It is read on first use, as models also build masks they never use."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise MaskRead("the model reads or changes its attention mask itself")
