"""The options that `serve` and `compare` share: --quoka with its settings, and --bof4."""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from typing import Any

from centrifuge._quoka.options import BUDGET, HEADS, Rule, decode_rule, model_rule
from centrifuge.cli._shared.errors import UsageError

FLAGS = "quoka", "budget", "queries", "rule", "heads", "decode_budget", "bof4"


def _heads(options: argparse.Namespace) -> Any:
    if options.heads is None:
        return None
    if options.rule not in (None, HEADS):
        raise UsageError(f"--heads is a setting of --rule {HEADS}; leave out one of the two")
    try:
        return json.loads(options.heads.read_bytes())
    except ValueError as error:
        raise UsageError(f"{options.heads} must hold what centrifuge.find_heads returns, as JSON: {error}") from None


@dataclass(frozen=True)
class Methods:
    quoka: Rule | None
    bof4: bool
    rule: str = HEADS
    heads: Any = None
    decode_budget: int | None = None

    @classmethod
    def of(cls, options: argparse.Namespace) -> Methods:
        if not options.quoka and (options.budget or options.queries or options.rule or options.heads):
            raise UsageError("--budget, --queries, --rule and --heads are settings of --quoka; add that too")
        try:
            rule = model_rule(name := options.rule or HEADS, options.queries, budget=options.budget or BUDGET)
        except ValueError as error:
            raise UsageError(f"--{error}") from None
        try:
            _ = options.decode_budget and decode_rule(options.decode_budget)
        except ValueError as error:
            raise UsageError(f"--decode-budget: {error}") from None
        return cls(rule if options.quoka else None, options.bof4, name, _heads(options), options.decode_budget)

    def check(self, name: str, config: Any) -> None:
        """transformers would keep a checkpoint's own quantization, and ignore ours."""
        if self.bof4 and getattr(config, "quantization_config", None):
            raise UsageError(f"{name} is already quantized, and loads as it is; leave out --bof4")

    def patch(self, model: Any) -> Any:
        """The heads are found now, or the first long prompt would wait for them."""
        from centrifuge import find_heads, patch_prefill

        if self.quoka is None:
            return patch_prefill(model, 1.0, decode_budget=self.decode_budget) if self.decode_budget else model
        heads = find_heads(model) if self.rule == HEADS and self.heads is None else self.heads
        options: dict[str, Any] = {"rule": self.rule, "heads": heads, "decode_budget": self.decode_budget}
        try:
            queries = None if self.quoka.all_queries else self.quoka.queries
            return patch_prefill(model, self.quoka.budget, queries=queries, **options)
        except ValueError as error:
            raise UsageError(f"--{error}") from None

    def describe(self, name: str) -> str:
        used = [f"QuoKA (budget {self.quoka.budget}, {self.quoka.queries} queries, {self.rule})"] if self.quoka else []
        used += [f"sparse decoding (budget {self.decode_budget})"] if self.decode_budget else []
        methods = " and ".join(used + ["BOF4"] * self.bof4)
        return f"{name} with {methods}" if methods else name
