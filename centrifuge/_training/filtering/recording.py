"""What both kinds of filtered call need: attention on the tape, and a module's code in a form that can run again."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from centrifuge._runtime import private
from centrifuge._training.filtering.replay.replay import Forward
from centrifuge._training.filtering.replay.tape import Tape
from centrifuge._training.history import History
from centrifuge._training.layers import checkpoints
from centrifuge._training.layers.attention import OurMask, TreeMask
from centrifuge._training.layers.unit import Code, Unit, running
from centrifuge._training.provenance import homes
from centrifuge._training.strategies.context import Context
from centrifuge._training.strategies.packed_calls import side_outputs


class TapedMask(OurMask):
    """Hands attention to the tape that is running. Where nothing needs a gradient, there is none."""

    def __init__(self, tree: TreeMask) -> None:
        super().__init__(tree.original, tree.passed)
        self.tree = tree

    def to(self, device: Any, **_: Any) -> Self:
        return type(self)(self.tree.to(device))

    @torch.compiler.disable
    def compute(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, scale: float, softcap: float | None) -> Tensor:
        tape = running.get()
        if not isinstance(tape, Tape):
            return self.tree.compute(q, k, v, sinks, scale, softcap)
        with private.without_torch_function():
            return tape.attention(q, k, v, sinks, lambda: self.tree.kernels(q, scale, softcap))


def repeatable(context: Context, unit: Unit, code: Code) -> Forward:
    """The code with our attention and no checkpoint, so it can run in the backward. It returns its side outputs too."""
    collector = private.output_collector()
    keys = [key for key in side_outputs() if "hidden_states" not in key]
    wrappers = checkpoints.wrappers_among(unit.modules) if context.survey.structure.checkpoints else []
    layer = unit.module
    naming_ours = context.naming_ours

    def forward(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        sides: dict[str, list[Tensor]] = {key: [] for key in keys}
        token = collector.set(sides)
        try:
            with naming_ours(), checkpoints.turned_off([layer], wrappers):
                return code(*args, **kwargs), sides
        finally:
            collector.reset(token)

    return forward


def published(result: tuple[Any, dict[str, list[Tensor]]]) -> Any:
    """Hands the side outputs of a `repeatable` call to the model, and returns its own result."""
    own, sides = result
    for key, values in sides.items():
        side_outputs()[key].extend(values)
    return own


def offloading(unit: Unit, history: History) -> AbstractContextManager[Any]:
    """What remains of a transformers layer's checkpoint function, now that the replay recomputes.

    With `offload=True`, transformers wraps PyTorch's function in one of its own. It keeps no other record of that.
    """
    function = getattr(unit.module, private.CHECKPOINT, checkpoint)
    inner = getattr(function, "func", function)
    offloads = next(homes(inner)) == "transformers.modeling_utils"
    if "context_fn" in getattr(function, "keywords", ()) or not (offloads or inner is checkpoint):
        history.warn_once(
            "Centrifuge recomputes whole layers itself, and does not call your checkpoint function. If you need that "
            "function, as for offloading, patch with drop=0."
        )
    return torch.autograd.graph.save_on_cpu(pin_memory=True) if offloads else nullcontext()
