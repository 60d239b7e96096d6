"""Which of the plan's nodes a pass uses, and whether its batch really has them."""

from centrifuge._training.cuts.inputs import CannotCut, Inputs
from centrifuge._training.cuts.offer import Job
from centrifuge._training.cuts.schedule import Schedule, Segment, sequences_at
from centrifuge._training.prefixes.plan import Node
from centrifuge._training.prefixes.sharing import CacheTurn


def _is_last_turn(node: Node, turn: CacheTurn) -> bool:
    return turn.flush_later is None or node.last == turn.turn


def job_for(segment: Segment, turn: CacheTurn) -> Job:
    node = segment.node
    if node is None or (turn.cache.trains and _is_last_turn(node, turn)):
        return Job.COMPUTE
    if node in turn.cache.held:
        return Job.READ
    return Job.COMPUTE if _is_last_turn(node, turn) else Job.FILL


def to_use(inputs: Inputs, turn: CacheTurn) -> list[Node]:
    """Those that are held or will be, with their ancestors. Raises unless this batch has them as planned."""
    plan = turn.cache.plan
    planned = plan.batches[turn.turn]
    assert planned is not None
    if inputs.has_media and not planned.has_images:
        raise CannotCut(
            "the micro-batches that were planned do not hold their images. Give whole_step the micro-batches with "
            "their pixel_values"
        )
    real = [each.places(each.real).tolist() for each in inputs.sequences if each.real]
    if real != [places.tolist() for places in planned.places()]:
        raise CannotCut(
            "the model is called with other padding or documents than the micro-batch has. Pass each micro-batch to "
            "the model unchanged"
        )
    used: list[Node] = []
    with_a_node: set[int] = set()  # the sequences
    for node in reversed(plan.nodes[turn.turn]):
        numbers = sequences_at(node, turn.turn, inputs.sequences)
        if node in turn.cache.held or not _is_last_turn(node, turn) or not with_a_node.isdisjoint(numbers):
            used.append(node)
            with_a_node.update(numbers)
    return used[::-1]


def check_copies(inputs: Inputs, found: Schedule, turn: CacheTurn | None) -> None:
    """Plans and schedules go by digests. This compares the inputs themselves."""
    for segment in found.segments:
        if not all(inputs.are_copies(numbers, segment.stop) for numbers in segment.rows if len(numbers) > 1):
            raise CannotCut("the prefix's copies within one micro-batch differ")
        if turn is None or segment.node is None or segment.node not in turn.cache.held:
            continue
        held = turn.cache.prefixes[segment.node]
        if not held.prefix.equals(inputs.prefix(segment.rows[0][0], segment.stop)):
            raise CannotCut("the model's inputs for the same tokens differ from one micro-batch to the next")
