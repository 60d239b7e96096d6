"""One call of a module, kept so that it can be run again on some of its rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from centrifuge._runtime import private
from centrifuge._runtime.generators import RandomState
from centrifuge._runtime.inputs import without_autocast
from centrifuge._runtime.private import parameters_of, version_of
from centrifuge._runtime.swapping import swapped
from centrifuge._training.filtering.replay.player import Player
from centrifuge._training.filtering.replay.tape import CHANGED, Records, ReplayError, Scope, Watched
from centrifuge._training.layers.noise import DRAWS
from centrifuge._training.layers.snapshot import ModelSnapshot
from centrifuge._training.ops.rows import Rows
from centrifuge._training.packing.arguments import Arguments, as_given, by_token, flatten, tensors_in, token_axis
from centrifuge._training.packing.hooks import hooked_among

# Returns the module's own result, and whatever else it publishes, such as router logits.
Forward = Callable[..., tuple[Any, Any]]


class Blank(NamedTuple):
    """A call's arguments with their tensors left out."""

    leaves: list[Any]  # with the class `Tensor` in the place of each
    build: Callable[[Iterator[Any]], Arguments]

    def filled(self, tensors: Iterable[Tensor]) -> Arguments:
        remaining = iter(tensors)
        return self.build(iter([next(remaining) if x is Tensor else x for x in self.leaves]))


def take_tensors(arguments: Arguments) -> tuple[list[Tensor], Blank]:
    leaves: list[Any] = []
    build = flatten(arguments, leaves)
    tensors = []
    for place, x in enumerate(leaves):
        if isinstance(x, Tensor):
            tensors.append(x)
            leaves[place] = Tensor
    return tensors, Blank(leaves, build)


class _RefusingNoise(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in DRAWS or (func is F.dropout and kwargs["training"] and kwargs["p"] > 0):
            raise ReplayError("it has begun to draw random numbers since it was probed; patch the model again")
        return func(*args, **kwargs)


class Replay:
    """Holds no activation: those come back through `save_for_backward`, where hooks can move them."""

    _snapshot: ModelSnapshot
    _may_draw: bool  # noise that the tape has not recorded

    def __init__(
        self, modules: list[nn.Module], forward: Forward, inputs: list[Tensor], blank: Blank, watched: Watched | None
    ) -> None:
        """`modules` is the module, and then all that is in it. A tape is on where it is `watched`, or everywhere."""
        self.modules = modules
        self.forward = forward
        self.shape = tuple(inputs[0].shape[:2])
        self.axes = [token_axis(x, *self.shape) for x in inputs]
        self._blank = blank
        self._device = inputs[0].device
        self._hooked = hooked_among(modules[1:])
        tables = [table for table in map(parameters_of, modules) if table]
        # Where each parameter is held now. FSDP2 puts others there until the backward.
        self._slots = [(table, name, p) for table in tables for name, p in table.items() if p is not None]
        by_id = {id(p): p for _, _, p in self._slots}
        self.parameters = list(by_id.values())
        self.scope = Scope(by_id.keys(), watched)
        self.trained: list[Tensor] = []  # the parameters that the forward has reached
        self._unchanged = self.parameters
        self._versions = [*map(version_of, self.parameters)]

    def end_forward(self, trained: list[Tensor], snapshot: ModelSnapshot | None = None) -> ModelSnapshot:
        """Notes how the modules are set, unless an earlier call's `snapshot` still says so.

        A parameter that the forward rewrote, as some adapters do, is not watched.
        """
        self.trained = trained
        self._may_draw = snapshot is None and self.scope.watched is not None
        self._snapshot = snapshot or ModelSnapshot(self.modules, self.parameters, self._device.type)
        versions = [*map(version_of, self.parameters)]
        if versions != self._versions:
            self._unchanged = [p for p, a, b in zip(self.parameters, versions, self._versions, strict=True) if a == b]
            self._versions = [*map(version_of, self._unchanged)]
        return self._snapshot

    def _check_unchanged(self) -> None:
        if self._versions != [*map(version_of, self._unchanged)]:
            raise ReplayError("a parameter was changed in place after the forward pass; step after the backward")
        if hooked_among(self.modules[1:]) is not self._hooked:
            raise ReplayError(CHANGED)

    def _on_rows(self, inputs: Sequence[Tensor], needed: Sequence[bool], rows: Rows) -> tuple[list[Tensor], Arguments]:
        """A leaf with the kept rows of each input that needs a gradient, and the arguments for the module."""
        leaves = []
        given = []
        for x, axis, is_needed in zip(inputs, self.axes, needed, strict=False):
            x = x.detach()
            if axis is not None:
                x = rows.gather(by_token(x, axis))[None]
            if is_needed:
                leaves.append(x.requires_grad_())
                with torch.enable_grad():
                    x = x.view_as(x)  # a leaf would break a hook that waits for gradients, as a FLOP counter's does
            given.append(as_given(x, axis))
        return leaves, self._blank.filled(given)

    def _outputs(self, arguments: Arguments, records: Records, rows: Rows) -> list[Tensor]:
        player = Player(rows, self.scope, records)
        with torch.enable_grad(), _without_saving_hooks():
            outputs = tensors_in(player.run(self.forward, *arguments))
        if player.unplayed:
            raise ReplayError(CHANGED)
        return outputs

    def _checked_outputs(self, arguments: Arguments, records: Records, rows: Rows) -> list[Tensor]:
        """A tape that looks at the linears alone has recorded no noise, so none may be drawn."""
        if not self._may_draw:
            return self._outputs(arguments, records, rows)
        random_state = RandomState.of(self._device)
        outputs = self._outputs(arguments, records, rows)
        if random_state.has_moved():
            with _RefusingNoise():  # it may have been another thread that drew
                self._outputs(arguments, records, rows)
        return outputs

    def gradients(
        self, inputs: Sequence[Tensor], needed: Sequence[bool], records: Records, rows: Rows, seeds: dict[int, Tensor]
    ) -> Sequence[Tensor | None]:
        """The gradients of the inputs that need one, as [1, kept, ...] if they are by token; then of `self.trained`.

        `seeds` are those of the outputs, by their numbers. Unless only side outputs have one, a parameter that these
        rows do not reach gets zeros, as an expert with no kept row must.
        """
        self._check_unchanged()
        leaves, arguments = self._on_rows(inputs, needed, rows)
        with self._snapshot.restored() as stack:
            for table, name, p in self._slots:
                if table[name] is not p:
                    stack.enter_context(swapped(table, name, p))
            outputs = self._checked_outputs(arguments, records, rows)
            roots = [outputs[i] for i in seeds]
            root_gradients = list(map(Tensor.view_as, seeds.values(), roots))
            for hooks in filter(None, map(private.gradient_hooks, self.trained)):  # the outer backward fires them
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
            with without_autocast(self._device):
                wanted = [*leaves, *self.trained]
                return torch.autograd.grad(
                    roots, wanted, root_gradients, allow_unused=True, materialize_grads=0 in seeds
                )


def _without_saving_hooks() -> AbstractContextManager[Any]:
    """A backward that runs under an offloader's hooks would offload the replay's own tensors."""
    if private.saving_hook() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
