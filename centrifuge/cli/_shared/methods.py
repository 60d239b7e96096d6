"""The options that `serve` and `compare` share: --quoka with its settings, and --bof4."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Any

from centrifuge._quoka.options import BUDGET, QUERIES, Rule, make_rule
from centrifuge.cli._shared.errors import UsageError


@dataclass(frozen=True)
class Methods:
    quoka: Rule | None
    bof4: bool

    @classmethod
    def of(cls, options: argparse.Namespace) -> Methods:
        if not options.quoka and (options.budget or options.queries):
            raise UsageError("--budget and --queries are settings of --quoka; add that too")
        try:
            rule = make_rule(options.budget or BUDGET, queries=options.queries or QUERIES)
        except ValueError as error:
            raise UsageError(f"--{error}") from None
        return cls(rule if options.quoka else None, options.bof4)

    def check(self, name: str, config: Any) -> None:
        """transformers would keep a checkpoint's own quantization, and ignore ours."""
        if self.bof4 and getattr(config, "quantization_config", None):
            raise UsageError(f"{name} is already quantized, and loads as it is; leave out --bof4")

    def patch(self, model: Any) -> Any:
        from centrifuge import patch_prefill

        return model if self.quoka is None else patch_prefill(model, self.quoka.budget, queries=self.quoka.queries)

    def describe(self, name: str) -> str:
        sparse = [f"QuoKA (budget {self.quoka.budget}, {self.quoka.queries} queries)"] if self.quoka else []
        methods = " and ".join(sparse + ["BOF4"] * self.bof4)
        return f"{name} with {methods}" if methods else name
