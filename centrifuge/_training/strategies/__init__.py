"""The ways to run one pass through the layers. `choose` picks one before the pass starts.

- `strategy`: the five methods that each has, and the base of what wraps one.
- `packed`, `in_parts`, `stock`: the strategies. None knows of another. One more has a folder of its own, `cuts`.
- `filling_cache`: wraps one, for a pass that returns a KV cache.
- `driver`: starts the pass, and takes each intercepted call through a strategy's methods.
- `packed_calls`, `batch_calls`: the two ways to run one module, from which a strategy picks.
- `context`: the state of the pass, which all of these share.
"""
