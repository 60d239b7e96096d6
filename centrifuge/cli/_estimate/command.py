"""`centrifuge estimate`. Its JSON is described in docs/formats.md."""

import argparse
import json
import random
from typing import NamedTuple

from tabulate import tabulate

from centrifuge._training.packing.copies import LEAST_RUN
from centrifuge._training.prefixes.sampler import PrefixSampler
from centrifuge.cli._estimate import counting, drawing
from centrifuge.cli._estimate.counting import Counts, Job, Model
from centrifuge.cli._estimate.samples import Kind, Sample, Samples, kind_of
from centrifuge.cli._shared import machine
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.loading import Source

FORMAT = "centrifuge-estimate"
VERSION = 1
SHUFFLED = "shuffled"
IN_ORDER = "in order"
GROUPED = "grouped by prefix"
_WORTH_IT = 0.95  # of the work without
_MOST_SHUFFLES = 8  # of a small file, as one epoch's order is partly luck
_ENOUGH_TOKENS = 2**20


class Estimate(NamedTuple):
    tokens_computed: float  # the share of the real tokens
    rows_computed: float  # the share of the rows with their padding, as a trainer logs it
    work_over_stock: float
    work_over_packing: float

    @classmethod
    def of(cls, counts: Counts) -> "Estimate":
        return cls(
            tokens_computed=counts.computed / counts.real,
            rows_computed=counts.computed / counts.padded,
            work_over_stock=counts.work / counts.padded,
            work_over_packing=counts.work / counts.real,
        )


def _job(options: argparse.Namespace) -> Job:
    if (options.generations is None) != (options.completion_length is None):
        raise UsageError("for prompts, pass both --generations and --completion-length")
    sequences = options.batch_size * options.accumulation
    if options.generations and sequences % options.generations:
        raise UsageError(
            f"a step has {sequences} completions, which are no whole groups of {options.generations}. If a group is "
            "spread over several ranks, pass the part of it that one rank has"
        )
    return Job(options.batch_size, options.accumulation, options.generations, options.completion_length or 0)


def _in_each_order(drawn: drawing.Drawn, reader: Samples, job: Job) -> dict[str, list[list[Sample]]]:
    """Some epochs in each."""
    at_random = reader.of(drawn.at_random)
    if not at_random:
        raise UsageError(f"{reader.texts.path} has no text in it")
    is_whole = drawn.in_order is drawn.at_random
    in_order = at_random if is_whole else reader.of(drawn.in_order) or at_random
    by_prefix = at_random if is_whole else reader.of(drawn.by_prefix) or at_random

    tokens = sum(len(x) + job.completion_length for sample in at_random for x in sample) * (job.generations or 1)
    epochs = range(max(1, min(_MOST_SHUFFLES, _ENOUGH_TOKENS // tokens)))
    shuffles = [random.Random(epoch).sample(range(len(at_random)), len(at_random)) for epoch in epochs]
    sampler = PrefixSampler([sample[0] for sample in by_prefix], job.samples_in_a_step)
    groupings = []
    for epoch in epochs:
        sampler.set_epoch(epoch)
        groupings.append(list(sampler))
    return {
        SHUFFLED: [[at_random[i] for i in order] for order in shuffles],
        IN_ORDER: [in_order],
        GROUPED: [[by_prefix[i] for i in order] for order in groupings],
    }


def _advice(estimates: dict[str, Estimate], kind: Kind, model: Model) -> list[str]:
    shuffled = estimates[SHUFFLED]
    grouping_pays = estimates[GROUPED].work_over_stock < _WORTH_IT * shuffled.work_over_stock
    lines = []
    if shuffled.work_over_stock < _WORTH_IT or grouping_pays:
        lines.append("To get this, call centrifuge.patch(model), or put `centrifuge run` before your command.")
    if grouping_pays and kind is Kind.PROMPTS:
        lines.append(
            "For the last line, sort the file by its prompts, and set shuffle_dataset=False. That changes the batches."
        )
    elif grouping_pays:
        lines.append(
            "For the last line, add --group-by-prefix to `centrifuge run`, or PatchCallback(group_by_prefix=True) to "
            "the trainer. That changes the batches."
        )
    if min(each.work_over_packing for each in estimates.values()) > _WORTH_IT:
        shared = f"the same {LEAST_RUN} tokens" if model.costs is None else "a prefix that is long enough for a hybrid"
        gain = "Centrifuge skips only padding, as packing does" if lines else "Centrifuge would not help this job"
        lines.append(f"Few samples of a step start with {shared}, so {gain}.")
    return lines


def _table(estimates: dict[str, Estimate]) -> str:
    rows = [
        (order, f"{each.tokens_computed:.0%}", f"{each.work_over_stock:.2f}", f"{each.work_over_packing:.2f}")
        for order, each in estimates.items()
    ]
    headers = "the data", "tokens still computed", "work vs. no Centrifuge", "work vs. packing"
    return tabulate(rows, headers, disable_numparse=True)


def run(options: argparse.Namespace) -> int:
    job = _job(options)
    source = Source(options.model, options.base)
    tokenizer = source.tokenizer
    model = Model.of(source.config, machine.pick_device(options.device))
    drawn = drawing.draw(options.data, options.fields, job.samples_in_a_step)
    if not drawn.records:
        raise UsageError(f"{options.data} has no records in it")
    kind = kind_of(drawn.at_random[0][1], generates=job.generations is not None)
    reader = Samples(options.data, options.fields, tokenizer, kind, options.max_length)
    orders = _in_each_order(drawn, reader, job)
    estimates = {order: Estimate.of(counting.count(epochs, job, model)) for order, epochs in orders.items()}
    advice = _advice(estimates, kind, model)
    reader.texts.report()

    if options.json:
        about = {"format": FORMAT, "version": VERSION, "kind": kind.value, "records": drawn.records}
        found = {order: each._asdict() for order, each in estimates.items()}
        print(json.dumps(about | {"sampled": len(drawn.at_random), "orders": found, "advice": advice}, indent=1))
        return 0
    sampled = "" if len(drawn.at_random) == drawn.records else f", of which {len(drawn.at_random):,} were sampled"
    print(
        f"{drawn.records:,} {kind.value}{sampled}. A step has {job.accumulation} micro-batches of {job.batch_size}.\n"
    )
    print(_table(estimates))
    print(
        "\nWork counts the layers' matrix products in training. Lower is better: 0.50 is half the work. It is not a "
        "measured time."
    )
    print("\n".join(advice))
    return 0
