from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from centrifuge._quoka.op import quoka_attention
from centrifuge._quoka.options import ALL, BUDGET, CHUNK, make_rule
from centrifuge._runtime import backends
from centrifuge._runtime.inputs import check_options

_OPTIONS = ("budget", "chunk", "queries", "sinks", "window", "dense_tail", "rule", "scale", "softcap", "backend")


class QuokaAttention(nn.Module):
    """`ops.quoka_attention` with its options fixed. It has no parameters and no backward pass."""

    def __init__(
        self,
        budget: int | float = BUDGET,
        *,
        chunk: int = CHUNK,
        queries: int | Sequence[int] | None = None,
        sinks: int | None = None,
        window: int | None = None,
        dense_tail: int | None = None,
        rule: str = ALL,
        scale: float | None = None,
        softcap: float | None = None,
        backend: str = "auto",
    ) -> None:
        common, each = (None, tuple(queries)) if isinstance(queries, Sequence) else (queries, ())
        make_rule(budget, chunk, common, sinks, window, dense_tail, rule, each)
        check_options(scale, None, softcap)
        backends.check_name(backend)
        super().__init__()
        self.budget, self.chunk, self.queries, self.rule = budget, chunk, queries, rule
        self.sinks, self.window, self.dense_tail = sinks, window, dense_tail
        self.scale, self.softcap, self.backend = scale, softcap, backend

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, key_mask: Tensor | None = None, prompt_length: int | None = None
    ) -> Tensor:
        return quoka_attention(q, k, v, key_mask=key_mask, prompt_length=prompt_length, **self._options())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items() if value is not None)
