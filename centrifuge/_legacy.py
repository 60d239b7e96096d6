"""The one migration for pickles of versions 1 and 2, which name classes of ours.

Those that hold settings or weights are found where they lie now. The wrappers become inert holders, from which a
patch's settings are read, as from a pickle of today.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

# Each module that such a pickle names: the one that has some of its names now, and those names.
_MOVED = {
    "integrations._bof4_config": ("_bof4.hf.config", "BOF4Config"),
    "integrations._bof4_loading": ("_bof4.hf.loading", "BOF4Quantizer"),
    "nn._bof4": ("nn", "BOF4Linear"),
    "nn._filtered": ("nn", "FilteredAttention FilteredLinear"),
    "nn._quoka": ("nn", "QuokaAttention"),
    "ops._bof4_recipe": ("_bof4.options", "Recipe"),
    "reference._quoka": ("_quoka.options", "Rule"),
    "training._settings": ("_training.settings", "DropSchedule"),
    "_training.selection.settings": ("_training.settings", "DropSchedule"),
    "_training.hf.callback": ("_training.callback", "PatchCallback"),
}
_GONE = (
    *("integrations", "reference", "training", "_training.hf", "_training.replay", "_training.selection"),
    *(f"integrations._{name}" for name in ("causal_lm", "plain", "prefill", "stacks", "state", "wrappers")),
    *(f"_training.hf.{name}" for name in ("causal_lm", "classifier", "parts", "plain", "stacks", "state", "wrappers")),
    *(
        "_quoka.hf.patch",
        "training._segment",
        "training._step",
        "_training.replay.segment",
        "_training.selection.audit",
    ),
)
_HELD = (
    "CausalLMPatch ClassifierPatch PlainPatch PrefillPatch HeadWrapper LayerWrapper _LossWrapper _Generate _Signature "
    "History Latest Parts _Part Segment Settings refuse_replica"
)


@functools.cache
def holder(name: str) -> Any:
    from centrifuge import pickles

    class Holder(pickles.Gone):
        def __getattr__(self, method: str) -> Any:
            if method not in ("_before", "_after", "_outlast"):  # which were hooks
                raise AttributeError(method)
            return pickles.Gone()

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            """Calls the stock method, for another library that has wrapped this wrapper since."""
            own = getattr(type(self.module), "generate" if name == "_Generate" else "forward").__get__(self.module)
            return (self.previous or own)(*args, **kwargs)

        def __reduce__(self) -> tuple[Any, ...]:
            return (functools.partial, (self.previous,)) if self.previous else (getattr, (self.module, "forward"))

        def __setstate__(self, state: dict[str, Any]) -> None:
            vars(self).update(state)
            if name == "_LossWrapper" and state["stock"].__name__ != "ForCausalLMLoss":
                self.previous = state["stock"]
            elif name == "PrefillPatch" and state["active"]:
                settings: dict[str, Any] = {
                    key: state[key] for key in ("backend", "heads", "decode_budget") if key in state
                }
                settings["rule"] = vars(state["rule"])
                pickles.patch_when_loaded(*pickles.record(state["model"], "patch_prefill", settings)[1])
            elif name.endswith("Patch") and state["active"]:
                settings = vars(state["settings"]) | {"layers": state["layer_classes"]}
                pickles.patch_when_loaded(*pickles.record(state["model"], "patch", settings)[1])

    return pickles.Gone() if name == "refuse_replica" else Holder


def _find(home: str, names: str, name: str) -> Any:
    if name in _HELD.split():
        return holder(name)
    if name not in names.split():
        raise AttributeError(name)
    return getattr(importlib.import_module(f"centrifuge.{home}"), name)


def install() -> None:
    """Nothing is imported until a pickle asks for one of the names."""
    for old, new in (dict.fromkeys(_GONE, ("", "")) | _MOVED).items():
        module = sys.modules[f"centrifuge.{old}"] = ModuleType(f"centrifuge.{old}")
        vars(module)["__getattr__"] = functools.partial(_find, *new)
