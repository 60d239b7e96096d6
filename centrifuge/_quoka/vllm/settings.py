"""The options in --additional-config '{"quoka": {...}}'."""

from typing import Any, NamedTuple

from centrifuge._quoka import heads
from centrifuge._quoka.options import HEADS, Rule, decode_rule, model_rule
from centrifuge._runtime import backends

_OF_THE_RULE = "budget", "chunk", "queries", "sinks", "window", "dense_tail", "rule"
_KNOWN = *_OF_THE_RULE, "heads", "decode_budget", "backend"


class Settings(NamedTuple):
    given: dict[str, Any]
    rule: Rule
    heads: heads.Heads | None  # None until they are found
    backend: str
    decode_budget: int | None

    def options(self, queries: Any) -> dict[str, Any]:
        """The keywords for the op."""
        queries = None if self.rule.all_queries else queries
        own = {name: getattr(self.rule, name) for name in ("budget", "chunk", "sinks", "window", "dense_tail")}
        return own | {"queries": queries, "rule": self.rule.name, "backend": self.backend}


def _check_decoding(config: Any, backend: str) -> None:
    causes = {
        "speculated tokens attend to all keys": config.speculative_config,
        "a cache that is moved or offloaded loses its index": config.kv_transfer_config,
        "the reference reads no paged index": backend == "reference",
    }
    for cause in (cause for cause, holds in causes.items() if holds):
        raise NotImplementedError(f"QUOKA cannot decode sparsely here, as {cause}. Leave out decode_budget.")


def settings(config: Any, **changes: Any) -> Settings:
    given = config.additional_config.get("quoka", {}) if isinstance(config.additional_config, dict) else {}
    if not isinstance(given, dict) or given.keys() - _KNOWN:
        raise ValueError(f"additional_config['quoka'] takes a dict of {', '.join(_KNOWN)}; got {given!r}")
    given = given | changes
    rule, backend = model_rule(**{x: given[x] for x in _OF_THE_RULE if x in given}), given.get("backend", "auto")
    backends.check_name(backend)
    if (chosen := given.get("heads")) is not None:
        text = config.model_config.hf_text_config
        chosen = heads.checked(chosen, text.num_hidden_layers, text.num_attention_heads)
    chosen = heads.wanted(given.get("rule", HEADS), rule, chosen)
    if (budget := given.get("decode_budget")) is not None:
        decode_rule(budget)
        _check_decoding(config, backend)
    return Settings(given, rule, chosen, backend, budget)
