"""Lays samples out in micro-batches as a trainer would, and counts the rows by the plan that training follows."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from centrifuge._training.cuts import planning as cuts
from centrifuge._training.cuts.costs import FILL, Costs, Uncut, call_cost
from centrifuge._training.prefixes import grouping, planning, tokens
from centrifuge._training.prefixes.finder import key_by_token, packed_length
from centrifuge._training.prefixes.plan import Plan
from centrifuge._training.prefixes.tokens import Tokens
from centrifuge.cli._estimate.samples import Sample

Batch = dict[str, Tensor]
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_WEIGHTS_PER_SQUARE = 12  # in a layer, for each square of its width


class Job(NamedTuple):
    batch_size: int
    accumulation: int
    generations: int | None  # for each prompt
    completion_length: int

    @property
    def samples_in_a_step(self) -> int:
        return self.batch_size * self.accumulation // (self.generations or 1)


class Model(NamedTuple):
    """What a config shows of how the model shares."""

    costs: Costs | None  # of cuts, for a hybrid
    depends_on_distances: bool

    @classmethod
    def of(cls, config: Any, device: torch.device) -> "Model":
        config = config.get_text_config()
        kinds = set(getattr(config, "layer_types", None) or ())
        has_attention = hasattr(config, "num_attention_heads")
        is_rotary = bool(getattr(config, "rope_parameters", None))
        if kinds <= _ATTENTION and has_attention and not getattr(config, "num_kv_shared_layers", 0):
            return cls(None, is_rotary)
        return cls(Costs(call_cost(device, _WEIGHTS_PER_SQUARE * config.hidden_size**2), 0), is_rotary)


@dataclass
class Counts:
    padded: int = 0  # the rows that the stock model computes
    real: int = 0  # the tokens, which are the rows that packing computes
    computed: int = 0  # the rows that Centrifuge computes, as a trainer logs them
    filled: int = 0  # those of them that have no backward

    @property
    def work(self) -> float:
        return self.computed - (1 - FILL) * self.filled


def _padded(sequences: list[Tensor], side: str) -> Batch:
    masks = [torch.ones_like(x) for x in sequences]
    ids, mask = (pad_sequence(x, batch_first=True, padding_side=side) for x in (sequences, masks))
    return {"input_ids": ids, "attention_mask": mask}


def _generated(prompts: list[Sample], job: Job) -> list[Batch]:
    """Each completion has the full length, and a first token of its own. All prompts are padded alike."""
    assert job.generations is not None
    start = _padded([torch.tensor(prompt) for (prompt,) in prompts for _ in range(job.generations)], "left")
    completions = torch.arange(len(start["input_ids"]))[:, None].expand(-1, job.completion_length)
    ids = torch.cat((start["input_ids"], completions), 1).split(job.batch_size)
    masks = torch.cat((start["attention_mask"], torch.ones_like(completions)), 1).split(job.batch_size)
    return [{"input_ids": x, "attention_mask": mask} for x, mask in zip(ids, masks, strict=True)]


def _steps(samples: list[Sample], job: Job) -> Iterator[list[Batch]]:
    for start in range(0, len(samples), job.samples_in_a_step):
        step = samples[start : start + job.samples_in_a_step]
        if job.generations is not None:
            yield _generated(step, job)
            continue
        parts = (step[i : i + job.batch_size] for i in range(0, len(step), job.batch_size))
        yield [_padded([torch.tensor(x) for sample in part for x in sample], "right") for part in parts]


def _count_step(batches: list[Batch], model: Model, counts: Counts) -> None:
    read = [tokens.read(batch) for batch in batches]
    read = [read[i] for i in grouping.depth_first(read)]
    if not model.depends_on_distances:
        read = [{name: x.by_column() for name, x in batch.items()} for batch in read]
    turns: list[Tokens] = [batch[""] for batch in read]
    plan = next(iter(planning.plans_for(read)), Plan([None] * len(read)))
    if model.costs is None:
        distinct = sum(packed_length([key_by_token(words) for words in turn.words()]) for turn in turns)
    else:
        longest = sys.maxsize if model.depends_on_distances else 0
        plan = cuts.plan_cuts(plan, [], model.costs, Uncut(shares_copies=True, runs_in_parts=True), longest)
        distinct = sum(cuts.rows_in_pass(turn, plan.nodes[i], i, model.costs) for i, turn in enumerate(turns))
    nodes = {node for of_a_turn in plan.nodes for node in of_a_turn}
    counts.padded += sum(turn.ids.size for turn in turns)
    counts.real += sum(int((turn.documents >= 0).sum()) for turn in turns)
    counts.computed += distinct - sum(node.length * (len(node.places) - 2) for node in nodes)
    counts.filled += sum(node.length for node in nodes)


def count(epochs: list[list[Sample]], job: Job, model: Model) -> Counts:
    counts = Counts()
    for samples in epochs:
        for batches in _steps(samples, job):
            _count_step(batches, model, counts)
    return counts
