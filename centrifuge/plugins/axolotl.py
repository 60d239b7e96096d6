"""Axolotl's plugin: `plugins: [centrifuge.plugins.axolotl.CentrifugePlugin]`."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from centrifuge._training.callback import PatchCallback

_OPTIONS = "drop", "select", "verify"


class CentrifugeArgs(BaseModel):
    """The keys that the plugin adds to the YAML file. Each is the argument of `PatchCallback` with that name."""

    centrifuge_drop: float | None = None
    centrifuge_select: str | None = None
    centrifuge_verify: bool | None = None


class CentrifugePlugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.{CentrifugeArgs.__name__}"

    def _callback(self, cfg: Any) -> PatchCallback:
        given = {name: cfg.get(f"centrifuge_{name}") for name in _OPTIONS}
        return PatchCallback(**{name: x for name, x in given.items() if x is not None})

    def pre_model_load(self, cfg: Any) -> None:
        """Bad settings are refused before the weights are read."""
        self._callback(cfg)
        if (cfg.get("context_parallel_size") or 1) > 1:
            raise NotImplementedError(
                "Centrifuge does not support Axolotl's context parallelism. "
                "Set context_parallel_size to 1, or take Centrifuge's plugin out."
            )

    def add_callbacks_pre_trainer(self, cfg: Any, model: Any) -> list[PatchCallback]:
        return [self._callback(cfg)]
