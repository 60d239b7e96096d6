"""QuoKA's options, with their defaults and checks. The command line reads them, so this imports no torch."""

import functools
import math
import numbers
from dataclasses import dataclass
from typing import Any

BUDGET, CHUNK, QUERIES, RULE = 1024, 128, 16, "pooled"
SINKS, WINDOW, DENSE_TAIL = 4, 128, 128  # of the rule "pooled"
RULES = ("pooled", "paper")
MAX_CHUNK, MAX_QUERIES, MAX_KEYS = 1024, 128, 2**30


@dataclass(frozen=True)
class Rule:
    """Which keys a chunk of queries attends to. The fields are the options of `ops.quoka_attention`."""

    budget: int | float
    chunk: int
    queries: int
    sinks: int
    window: int
    dense_tail: int
    paper: bool
    exact_up_to: int = 0  # a prompt of at most this many tokens keeps all its keys

    @property
    def least(self) -> int:
        """The fewest keys that any prompt keeps."""
        return self.budget if isinstance(self.budget, int) else self.sinks + self.window + self.chunk

    def keys_for(self, prompt: int) -> int:
        if prompt <= self.exact_up_to:
            return max(prompt, self.least)
        return self.budget if isinstance(self.budget, int) else max(math.ceil(self.budget * prompt), self.least)

    def sparse_queries(self, queries: int, to_come: int) -> int:
        """How many of a call's first queries select keys, with `to_come` tokens of the prompt after the call."""
        return 0 if queries == 1 else min(max(queries + to_come - self.dense_tail, 0), queries)


def _count(name: str, value: Any, least: int, most: int = MAX_KEYS) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most}; got {value!r}")
    return int(value)


@functools.lru_cache(maxsize=64, typed=True)
def make_rule(
    budget: int | float = BUDGET,
    chunk: int = CHUNK,
    queries: int = QUERIES,
    sinks: int | None = None,
    window: int | None = None,
    dense_tail: int | None = None,
    rule: str = RULE,
) -> Rule:
    """Checks the options, and fills in the rule's defaults."""
    if rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(RULES)}; got {rule!r}")
    share = isinstance(budget, float)
    if share and not 0 < budget <= 1:
        raise ValueError(f"budget must be a count of keys (an int) or a share above 0 and up to 1; got {budget!r}")
    room = MAX_KEYS if share else _count("budget", budget, 1)
    defaults = (0, 0, 0) if rule == "paper" else (min(SINKS, room // 4), min(WINDOW, room // 2), DENSE_TAIL)
    sinks, window, dense_tail = (
        default if value is None else _count(name, value, 0)
        for name, value, default in zip(
            ("sinks", "window", "dense_tail"), (sinks, window, dense_tail), defaults, strict=True
        )
    )
    if sinks + window > room:
        raise ValueError(
            f"sinks ({sinks}) and window ({window}) count towards the budget ({budget}) and exceed it; "
            "raise the budget, or lower them"
        )
    chunk, queries = _count("chunk", chunk, 1, MAX_CHUNK), _count("queries", queries, 1, MAX_QUERIES)
    return Rule(budget if share else room, chunk, min(queries, chunk), sinks, window, dense_tail, rule == "paper")
