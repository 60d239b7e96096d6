"""What the probe has found. None of it changes during a pass."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from centrifuge._training.layers.attention import Route
from centrifuge._training.layers.unit import Unit
from centrifuge._training.packing.packer import Signature


class Behaviour(NamedTuple):
    """What a module did in its trial calls, beside computing each row's result."""

    attentions: int = 0  # in one call
    results: int = 0  # tensors that a call returns
    routes: bool = False  # it ranks or counts values, as a router does
    moves_rows: bool = False  # out of the tokens' order and back, in a way that a tape does not follow
    communicates: bool = False  # with other ranks, as under tensor parallelism
    uses_fp8: bool = False
    has_dropout: bool = False  # by `F.dropout`, on a tensor with a row for each token
    has_checkpointed_dropout: bool = False  # which a checkpoint inside the module would draw again
    has_other_noise: bool = False  # such as a router's jitter
    has_unknown_noise: bool = False  # from an op that we do not intercept
    writes_attributes: bool = False
    counts_calls: bool = False  # so a call more or fewer may change its later results

    @property
    def draws(self) -> bool:
        return self.has_dropout or self.has_other_noise or self.has_unknown_noise

    @property
    def is_repeatable(self) -> bool:
        """Whether a second run on some of the rows needs nothing from the first, beside its inputs."""
        return not (self.draws or self.routes or self.communicates)


class Packable(NamedTuple):
    """A module that treats each row alone, and so may run on packed rows."""

    signature: Signature  # of the call that was tried
    behaviour: Behaviour
    takes_flat_rows: bool = False  # as [batch * seq, hidden]


@dataclass(frozen=True)
class Facts:
    route: Route = Route.NONE
    why_own_attention: str | None = None  # if the route is `NONE`
    layers: tuple[Unit, ...] = ()  # in the order in which the model calls them
    batch_axes: Mapping[Unit, int] = field(default_factory=dict)  # of each layer's input; 1 with several streams
    # Layers; the largest parts of those layers that are not packable; and modules after the layers.
    packable: Mapping[Unit, Packable] = field(default_factory=dict)
    mixes: bool = False  # tokens meet in some layer by other means than our attention
    # Layers that mix tokens though nothing in them suggests it, and their parts. Copies may differ in there.
    unexpected_mixers: frozenset[Unit] = frozenset()
    unpackable_matrices: tuple[str, ...] = ()  # why, for each module with a matrix that must get every row
    keeper_of_statistics: str | None = None  # the name of a module that keeps a record of its rows
    reads_between_layers: bool = False  # the model's own code does
    # The masks that only later layers get, numbered as the model makes them. None: not all come before the first layer.
    later_masks: tuple[int, ...] | None = ()
    masks_only_in_a_batch: bool = False  # its recurrence reads the padding of a sequence that is alone
    shiftable_length: int = 0  # up to which only the distances between tokens count, and not their positions
    refusal: str | None = None  # why an exact pass must be the stock model's
    filter_error: Exception | None = field(default=None, compare=False)  # what a filtered pass raises

    @property
    def layers_in_parts(self) -> list[Unit]:
        return [unit for unit in self.layers if unit not in self.packable]

    @functools.cached_property
    def layers_form_a_chain(self) -> bool:
        """Whether each is packable, runs once, attends once, and hands the next one its output and no more.

        Only then do the layers' keys and values stand for a prefix.
        """
        if self.layers_in_parts or self.reads_between_layers or len(set(self.layers)) < len(self.layers):
            return False
        behaviours = [self.packable[unit].behaviour for unit in self.layers]
        return all(each.attentions == each.results == 1 for each in behaviours)

    @property
    def refuses_all(self) -> bool:
        """Whether neither an exact pass nor a filtered one can be packed."""
        return self.refusal is not None and self.filter_error is not None

    @property
    def uses_fp8(self) -> bool:
        return any(each.behaviour.uses_fp8 for each in self.packable.values())

    @property
    def keeper_of_records(self) -> str | None:
        """The name of a module that remembers its calls or its rows."""
        counting = (unit.name for unit, each in self.packable.items() if each.behaviour.counts_calls)
        return self.keeper_of_statistics or next(counting, None)
