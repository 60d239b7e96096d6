"""Picks the prefixes that are worth a cut of their own, among those that several micro-batches have."""

from typing import NamedTuple

import numpy

from centrifuge._training.cuts import sequences
from centrifuge._training.cuts.costs import FILL, Costs, Uncut
from centrifuge._training.cuts.schedule import LEAST_WIDTH, schedule, sequences_at
from centrifuge._training.cuts.sequences import Sequence
from centrifuge._training.prefixes.finder import key_by_token, packed_length
from centrifuge._training.prefixes.plan import Node, Plan
from centrifuge._training.prefixes.tokens import Tokens, stirred


class _Turn(NamedTuple):
    tokens: Tokens  # whose documents are the sequences
    sequences: list[Sequence]
    keys: list[bytes]


def _turn(tokens: Tokens, placeholders: list[int], with_left_padding: bool) -> _Turn:
    if with_left_padding:
        tokens = tokens.by_column()._replace(reads_left_padding=True)
    real = tokens.documents >= 0
    columns = numpy.arange(real.shape[1])
    starts = (tokens.documents == columns) | (columns == 0)
    found = sequences.find(starts, real, real, numpy.isin(tokens.ids, placeholders), with_left_padding)
    documents = numpy.full(real.size, -1)
    for each in found:
        documents[each.places(each.real)] = each.start % real.shape[1]
    tokens = tokens._replace(documents=documents.reshape(real.shape), others=stirred(tokens.others, real))
    words = tokens.all_words()
    return _Turn(tokens, found, [key_by_token(words[each.places(each.real)]) for each in found])


class _Planner:
    def __init__(self, turns: dict[int, _Turn], costs: Costs, uncut: Uncut) -> None:
        self.turns = turns
        self.costs = costs
        self.uncut = uncut

    def _first(self, node: Node) -> tuple[Sequence, int]:
        """A sequence that has the node, and where the node starts in it."""
        turn, places = next(iter(node.places.items()))
        own = self.turns[turn].sequences
        sequence = own[sequences_at(node, turn, own)[0]]
        return sequence, int(places[0, 0]) - sequence.start

    def _work(self, node: Node) -> float:
        sequence, start = self._first(node)
        return node.length + (0 if start else self.costs.tower * sequence.placeholders)

    def _cost(self, node: Node) -> float:
        """One call fills the cache, and one more carries the gradient."""
        return (1 + FILL) * (self._work(node) + self.costs.call)

    def is_worth_a_cut(self, node: Node) -> bool:
        """Where only some of a micro-batch's sequences have the node, they need a call apart from the others."""
        if node.length < LEAST_WIDTH:
            return False
        stop = self._first(node)[1] + node.length
        more_calls = 0
        for turn in node.places:
            own = self.turns[turn].sequences
            numbers = sequences_at(node, turn, own)
            if any(own[i].least_cut > stop for i in numbers):
                return False
            more_calls += len(numbers) < len(own)
        return len(node.places) * self._work(node) > self._cost(node) + more_calls * self.costs.call

    def pays(self, plan: Plan) -> bool:
        """A pass that is cut computes some of the padding that it would else skip."""
        with_nodes = sum(map(self._cost, {node for nodes in plan.nodes for node in nodes}))
        without = 0.0
        for number, (_, own, keys) in self.turns.items():
            if nodes := plan.nodes[number]:
                with_nodes += schedule(own, keys, nodes, number, self.costs).cost
                without += min(self.uncut.cost(own, keys, self.costs), schedule(own, keys, [], 0, self.costs).cost)
        return with_nodes < without


def rows_in_pass(tokens: Tokens, nodes: list[Node], turn: int, costs: Costs) -> int:
    """The distinct rows of a micro-batch in a model that runs in parts, with those of its nodes."""
    _, own, keys = _turn(tokens, [], with_left_padding=tokens.left_padding is None)
    found = schedule(own, keys, nodes, turn, costs)
    if nodes or (found.shares and found.cost < Uncut(True, True).cost(own, keys, costs)):
        return sum(len(segment.rows) * segment.width for segment in found.segments)
    return packed_length(keys)


def plan_cuts(plan: Plan, placeholders: list[int], costs: Costs, uncut: Uncut, shiftable_length: int) -> Plan:
    """Takes the plan that a packed model would follow. Left padding is left out, in batches up to that length."""
    given = {i: tokens for i, tokens in enumerate(plan.batches) if tokens is not None}
    with_left_padding = any(tokens.ids.shape[1] > shiftable_length for tokens in given.values())
    planner = _Planner({i: _turn(x, placeholders, with_left_padding) for i, x in given.items()}, costs, uncut)
    batches = [planner.turns[i].tokens if i in planner.turns else None for i in range(len(plan.batches))]
    cuts = Plan(batches, planner.is_worth_a_cut)
    return cuts if planner.pays(cuts) else Plan([None] * len(batches))
