"""Checks that the ranks of sequence parallelism are about to run the same pass. Else they would mix their rows."""

import zlib

import torch

from centrifuge._runtime.generators import RandomState
from centrifuge._runtime.sequence_group import SequenceGroup
from centrifuge._training.cuts.cutter import Pass
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.copies import digest_of
from centrifuge._training.prefixes.accumulation import Accumulation

_SAME_BATCHES = (
    "Give all ranks of a group the same micro-batches in the same order, as by a sampler that goes by the group's "
    "number and not by the rank."
)
_DIFFERENCES = (
    f"got different micro-batches. {_SAME_BATCHES}",
    f"have different micro-batches in this optimizer step. {_SAME_BATCHES}",
    "call the model in different ways. Its mode, its hooks and its output_* options must be the same on all of them.",
)


def agree(group: SequenceGroup, now: Pass, accumulation: Accumulation | None) -> int:
    """Raises on all ranks if any differs. Returns a random number that is the same on all."""
    request = now.request
    batch = now.step.batch
    labels = batch.scored if batch.targets is None else batch.targets.values
    inputs = tensors_in((request.args, [request.kwargs[name] for name in sorted(request.kwargs)], labels))
    hooked = sorted(type(module).__name__ for module in now.survey.hooked)
    way = now.wishes.trains, hooked, request.returns_hidden_states, request.returns_unmasked_side_outputs
    on_host = [
        0 if accumulation is None else accumulation.digest,
        zlib.crc32(repr(way).encode()),
        zlib.crc32(RandomState.of(now.device).as_bytes()),
    ]
    numbers = [digest_of(inputs, now.device), *(torch.full((), x, device=now.device) for x in on_host)]
    *digests, seeds = zip(*group.everyones(torch.stack(numbers)), strict=True)
    for found, difference in zip(digests, _DIFFERENCES, strict=True):
        if len(set(found)) > 1:
            raise RuntimeError(f"The ranks of one sequence_parallel group {difference}")
    return seeds[0]
