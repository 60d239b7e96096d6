"""A pickle of a patched model holds the stock model and the patch's settings, and patches again as it is loaded.

Pickles name `patch_when_loaded`, so it stays where it is.
"""

import importlib
from typing import Any

from torch import nn

from centrifuge._runtime import private

VERSION = 3
_WAITING, _WRAPPED = "_centrifuge_waiting", ("forward", "generate", private.OWN_LOSS, private.CALL)


class Gone:
    """Stands where an earlier release's pickle had a wrapper or a hook."""


def record(model: nn.Module, method: str, settings: dict[str, Any]) -> tuple[Any, ...]:
    """What a patch reduces to."""
    return patch_when_loaded, (model, {"version": VERSION, "method": method, "settings": settings})


def _tidy(model: nn.Module) -> None:
    """Takes out what the wrappers and hooks were pickled as."""
    for module in model.modules():
        private.drop_hooks(module, lambda hook: hook is None or isinstance(hook, Gone))
        for name, x in list(vars(module).items()):
            while isinstance(x, Gone):
                x = vars(module)[name] = vars(x).get("previous")
            is_own = getattr(x, "__self__", None) is module and x.__func__ is getattr(type(module), name, None)
            if is_own or name.startswith("_centrifuge_") or (x is None and name in _WRAPPED):
                del vars(module)[name]


def patch_when_loaded(model: nn.Module, stored: dict[str, Any]) -> None:
    """Patches a model that is being unpickled.

    It is called while the attributes are read, and acts once they are set.
    """
    if stored["version"] > VERSION:
        raise ValueError(f"This model was pickled in format {stored['version']}; upgrade Centrifuge to load it.")
    waiting = vars(model).setdefault(_WAITING, [])
    waiting.append(stored)

    def load(state: Any) -> None:
        del vars(model)["__setstate__"], vars(model)[_WAITING]
        model.__setstate__(state)
        _tidy(model)
        for each in waiting:
            home = {"patch": "_training.patch", "patch_prefill": "_quoka.hf.prefill"}[each["method"]]
            importlib.import_module(f"centrifuge.{home}").patch_again(model, each["settings"])

    vars(model)["__setstate__"] = load
