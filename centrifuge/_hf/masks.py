"""What a model gets in place of an attention mask while its attention is ours."""

from typing import Any, NoReturn

from torch import Tensor

ENTRIES_AT_ONCE = 2**24
HIDDEN = -1e4  # an additive mask at or below this hides a key
_READ = "the model reads or changes its attention mask itself"


class MaskRead(AttributeError):
    """An AttributeError, so that `hasattr` still answers."""


class _Opaque:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise MaskRead(_READ)


class Attending(_Opaque):
    """A mask that computes attention itself, in the place of the `original`."""

    original: object

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> "Attending":
        if type(index) is tuple and all(type(x) is slice and not x.start and x.stop is x.step is None for x in index):
            return self
        raise MaskRead(_READ)


class DeferredMask(_Opaque):
    """What layers get in place of a mask. It is read on first use, as models also build masks they never use."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments, self.stock = arguments, list[Any]()

    def check_keys(self, key: Tensor) -> None:
        """A layer that adds keys would have extended a real mask to them."""
        if key.shape[2] > self.arguments["kv_length"]:
            raise MaskRead(_READ)

    def __getitem__(self, index: Any) -> "DeferredMask":
        """A model may leave out its first queries, in layers whose output only the last ones need."""
        match index:
            case (a, b, slice(stop=None, step=None) as rows, c) if a == b == c == slice(None):
                count, offset = self.arguments["q_length"], self.arguments.get("q_offset", 0)
                start = rows.indices(count)[0]
                fewer = {"q_length": count - start, "q_offset": offset + start, "allow_is_causal_skip": False}
                return DeferredMask(self.arguments | fewer) if start else self
        raise MaskRead(_READ)
