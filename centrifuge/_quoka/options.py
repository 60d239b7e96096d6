"""QuoKA's options, with their defaults and checks. The command line reads them, so this imports no torch."""

import functools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

BUDGET, CHUNK = 1024, 128
SINKS, WINDOW, DENSE_TAIL = 4, 128, 128  # of every rule but "paper"
# The default rule where the far-looking heads are not known: every query of every head is a probe.
ALL = "all"
RULES, QUERIES = (ALL, "pooled", "paper"), 16  # of the ops, and the probes of the last two
# A model's default rule: "pooled", with a probe for each query of a share of its heads, and fewer on the rest.
HEADS, HEADS_SHARE, FEW_QUERIES = "heads", 1 / 16, 8
# The dropped keys' share of the softmax, under every rule but "paper". `select` in reference.py explains them.
BLOCK = 256  # the keys that one mean is taken over
MOST_WEIGHT = 8  # the most keys that a kept key stands for in a prefill
DRAWS, DRAW_STEP = 4096, 2531  # their ratio is near the golden one, which spreads the draws evenly
MOST_DECODED_WEIGHT = 2 * DRAWS  # which limits no draw, as decoding has no means
INDEXED, LEAST_DECODED = 32, 64  # the keys in a page of the index, and the smallest budget for decoding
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
    head_queries: tuple[int, ...] = ()  # the probes of each query head, where they are not all `queries`
    all_queries: bool = False  # the rule "all"

    @property
    def name(self) -> str:
        return ALL if self.all_queries else "paper" if self.paper else "pooled"

    @property
    def break_even(self) -> int:
        """A chunk selects once it follows more than this many times the keys that it would keep.

        Attention takes two products for each query and key, and scoring with all queries takes one. So it pays
        where past + 2 * keep < 2 * past. Before that, exact attention is the less work.
        """
        return 2 if self.all_queries else 1

    def with_queries(self, queries: tuple[int, ...]) -> "Rule":
        return replace(self, queries=min(queries), head_queries=queries if len(set(queries)) > 1 else ())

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
    queries: int | None = None,
    sinks: int | None = None,
    window: int | None = None,
    dense_tail: int | None = None,
    rule: str = ALL,
    head_queries: tuple[int, ...] = (),
) -> Rule:
    """Checks the options, and fills in the rule's defaults."""
    if rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(RULES)}; got {rule!r}")
    if rule == ALL and (queries is not None or head_queries):
        raise ValueError(
            f"queries is no setting of the rule {ALL!r}, which probes with every query. Leave it out, or name a rule "
            "with fewer probes, such as 'pooled', which is faster and can miss the key that one query looks for."
        )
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
    chunk = _count("chunk", chunk, 1, MAX_CHUNK)
    if rule == ALL:
        return Rule(budget if share else room, chunk, chunk, sinks, window, dense_tail, False, all_queries=True)
    queries = _count("queries", QUERIES if queries is None else queries, 1, MAX_QUERIES)
    made = Rule(budget if share else room, chunk, min(queries, chunk), sinks, window, dense_tail, rule == "paper")
    if head_queries and rule == "paper":
        raise ValueError("The paper's rule averages its probes over heads, so queries must be one number.")
    each = tuple(min(_count("queries", x, 1, MAX_CHUNK), chunk) for x in head_queries)
    return made.with_queries(each) if each else made


def decode_rule(budget: int) -> Rule:
    """The new token is a chunk of one. The window covers the last page, which is not indexed until it is whole."""
    return make_rule(_count("the budget for decoding", budget, LEAST_DECODED) - 1, 1, 1, SINKS, INDEXED, 0, "pooled")


def split_queries(queries: int | Sequence[int] | None, heads: int) -> tuple[Any, list[int] | None]:
    """`queries` as one count and a list for the heads, as an op's schema passes them to `make_rule`."""
    if not isinstance(queries, Sequence):
        return queries, None
    if len(queries) != heads:
        raise ValueError(f"queries must be a number, or one for each of the {heads} heads; got {len(queries)}")
    return None, list(queries)


def rule_of(*options: Any) -> Rule:
    """The rule from an op's arguments, whose last may be a list, or absent."""
    return make_rule(*options[:7], tuple(options[7] or ()) if options[7:] else ())


def model_rule(rule: str = HEADS, queries: int | None = None, **options: Any) -> Rule:
    """`make_rule` for a whole model, which takes the rule "heads" too."""
    if rule not in (HEADS, *RULES):
        raise ValueError(f"rule must be one of {', '.join((HEADS, *RULES))}; got {rule!r}")
    if rule == HEADS:
        rule, queries = "pooled", FEW_QUERIES if queries is None else queries
    return make_rule(**options, queries=queries, rule=rule)
