"""Puts the segments' outputs together, in the shape of the backbone's output for the whole batch."""

import re
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from centrifuge._training.cuts.inputs import CannotCut, Inputs
from centrifuge._training.cuts.schedule import Segment
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.rows import Packing, Tree

ROUTER_LOGITS = "router_logits"
_OF_THE_IMAGES = re.compile("image|video|audio|rope_deltas")  # no loss reads these, and a cut pass leaves them out


def check_fields(output: Any) -> None:
    """Raises unless all that the backbone returns can be put together."""
    if not isinstance(output, dict):
        raise CannotCut("the model returns a tuple")
    for name, x in list(output.items())[1:]:
        if name != ROUTER_LOGITS and tensors_in(x) and not _OF_THE_IMAGES.search(name):
            raise CannotCut(f"the model returns {name}")


def rows_of(output: Any, count: int) -> list[Tensor]:
    """The hidden states and then each router's logits, as [count, ...]."""
    routers = tensors_in(output.get(ROUTER_LOGITS))
    return [output[0].flatten(0, 1), *(x if len(x) == count else x.flatten(0, 1) for x in routers)]


class OutputForm(NamedTuple):
    """All of an output but its values."""

    kind: type
    hidden_name: str
    are_routers_flat: list[bool] | None  # as [batch * seq, experts]. None: it has no router logits

    @classmethod
    def of(cls, output: Any) -> "OutputForm":
        routers = output.get(ROUTER_LOGITS)
        count = output[0].shape[:2].numel()
        are_flat = None if routers is None else [len(x) == count for x in tensors_in(routers)]
        return cls(type(output), next(iter(output)), are_flat)

    def filled(self, hidden: Tensor, routers: list[Tensor]) -> Any:
        """Each is [batch, seq, ...]."""
        fields: dict[str, Any] = {self.hidden_name: hidden}
        if self.are_routers_flat is not None:
            pairs = zip(routers, self.are_routers_flat, strict=True)
            fields[ROUTER_LOGITS] = tuple(x.flatten(0, 1) if is_flat else x for x, is_flat in pairs)
        return self.kind(**fields)


class Arrangement(NamedTuple):
    """Where the batch's rows are, among those of all segments after each other."""

    packing: Packing
    used: Tensor  # the segments' rows that the batch needs. The others filled up a short sequence

    def packed(self, parts: list[Tensor]) -> Tensor:
        """From each segment's [rows, ...] to [1, packed, ...]."""
        rows = torch.cat(parts) if len(parts) > 1 else parts[0]
        return (rows if len(rows) == len(self.used) else rows.index_select(0, self.used.to(rows.device)))[None]


def arrange(inputs: Inputs, segments: list[Segment], device: torch.device) -> Arrangement:
    first = numpy.arange(len(inputs.ids))  # the place of each row's first copy
    index = []
    used = []
    offset = 0
    copies = 0
    for segment in segments:
        for numbers in segment.rows:
            own = [inputs.sequences[number] for number in numbers]
            places = [each.places(min(each.length, segment.stop))[segment.start :] for each in own]
            for others in places[1:]:
                first[others] = places[0]
                copies += len(others)
            index.append(places[0])
            used.append(offset + numpy.arange(len(places[0])))
            offset += segment.width

    def on_device(x: numpy.ndarray) -> Tensor:
        return torch.from_numpy(x).to(device)

    tree = Tree.of_copies(on_device(first).view(inputs.shape))
    packing = Packing(inputs.shape, device, on_device(numpy.concatenate(index)), tree, copies)
    return Arrangement(packing, on_device(numpy.concatenate(used)))
