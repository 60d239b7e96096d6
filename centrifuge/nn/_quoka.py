from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from centrifuge.ops import _backends, quoka_attention
from centrifuge.ops._attention import check_options
from centrifuge.ops._quoka_plan import make_rule

_OPTIONS = ("budget", "chunk", "queries", "sinks", "window", "dense_tail", "rule", "scale", "softcap", "backend")


class QuokaAttention(nn.Module):
    """`ops.quoka_attention` with its options fixed. It has no parameters and no backward pass."""

    def __init__(
        self,
        budget: int | float = 1024,
        *,
        chunk: int = 128,
        queries: int = 16,
        sinks: int | None = None,
        window: int | None = None,
        dense_tail: int | None = None,
        rule: str = "pooled",
        scale: float | None = None,
        softcap: float | None = None,
        backend: str = "auto",
    ) -> None:
        make_rule(budget, chunk, queries, sinks, window, dense_tail, rule)
        check_options(scale, None, softcap)
        _backends.check_name(backend)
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
