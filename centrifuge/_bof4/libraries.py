"""Fits PEFT, accelerate and TRL to 4-bit weights. A process that never uses BOF4 keeps them as they are."""

import functools

from centrifuge._runtime.imports import import_after


@functools.cache
def fit() -> None:
    """Called wherever BOF4 may first be used. Each library is fitted now, or else as soon as it is imported."""
    import_after("accelerate", "centrifuge._bof4.hf.accelerate")
    import_after("peft", "centrifuge._bof4.hf.adapters")
    import_after("trl.generation.vllm_generation", "centrifuge._bof4.hf.trl")
