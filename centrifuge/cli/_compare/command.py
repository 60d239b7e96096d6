"""`centrifuge compare`: whether a model got worse. The exit status is 1 if it did, and 3 if the data cannot tell."""

import argparse
import datetime
import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats
from tqdm import tqdm

from centrifuge._quoka.planning import keeps_all, tuned
from centrifuge.cli._compare import comparison, logs
from centrifuge.cli._compare import samples as compare_samples
from centrifuge.cli._compare.comparison import Task
from centrifuge.cli._compare.models import SIDES, Pair, Scores
from centrifuge.cli._compare.samples import Encoder, Entry, Note, Sample
from centrifuge.cli._defaults import COMPARE_TOKENS, MATCH
from centrifuge.cli._shared import machine, reading, writing
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.methods import FLAGS, Methods

_FOR_TEXTS, _FOR_PROMPTS, _FOR_LOGS = ("tokens", "tolerance"), ("match", "new_tokens", "chat"), ("metric", "filter")
_FOR_MODELS = *FLAGS, "base", "limit", "fields", "dtype", "device", *_FOR_TEXTS, *_FOR_PROMPTS


def _refuse(options: argparse.Namespace, names: tuple[str, ...], scope: str) -> None:
    for name in names:
        if getattr(options, name):
            raise UsageError(f"--{name.replace('_', '-')} applies to {scope} alone; leave it out")


def _exp(value: float) -> float:
    return math.exp(value) if value < 700 else math.inf


def _figures(scores: list[Scores]) -> dict[str, Any]:
    tokens, *losses, kl = map(sum, zip(*scores, strict=True))
    perplexity = {side: _exp(loss / tokens) for side, loss in zip(SIDES, losses, strict=True)}
    return {"tokens": tokens, "perplexity": perplexity, "kl": kl / tokens}


def median_bound(values: list[float], alpha: float) -> float:
    """The order statistic that the true median exceeds with a chance of at most alpha."""
    rank = int(stats.binom.isf(alpha, len(values), 0.5))
    return float(np.sort(values)[rank]) if rank < len(values) else math.inf


def _texts(name: str, samples: list[Sample], scores: list[Scores], options: argparse.Namespace) -> Task:
    """A text is one sample, which the model with the lower loss wins. McNemar's test is then a sign test."""
    rises, allowed = [(x.candidate - x.baseline) / x.tokens for x in scores], math.log1p(options.tolerance or 0)
    rise = {"seen": _exp(statistics.median(rises)) - 1, "bound": _exp(median_bound(rises, options.alpha)) - 1}
    details = [{"sample": sample.place, **_figures([x])} for sample, x in zip(samples, scores, strict=True)]
    wins = [(x > allowed, x < allowed) for x in rises]
    return Task(name, comparison.TEXTS, wins, details, _figures(scores) | {"median_rise": rise})


def _task(name: str, samples: list[Sample], pair: Pair, options: argparse.Namespace) -> Task:
    scores, rights, details, match = [], [], [], options.match or MATCH
    for sample in tqdm(samples, name, leave=False, unit=" samples"):
        scores.append(pair.score(sample))
        if sample.answers:
            replies = pair.replies(sample)
            before, after = (compare_samples.is_right(reply, sample.answers, match) for reply in replies)
            rights.append((before, after))
            details.append({"sample": sample.place, "reply": dict(zip(SIDES, replies, strict=True))})
    if not rights:
        return _texts(name, samples, scores, options)
    return Task(name, f"match {match}", rights, details, _figures(scores))


def _prompt(sample: Sample) -> list[int]:
    return list(sample.windows[0][: sample.prompt or -1])


def _informative(samples: dict[str, list[Sample]], pair: Pair, note: Note) -> dict[str, list[Sample]]:
    """The samples, without the samples on which both models are the same, which would pass for evidence that nothing is
    lost.
    """
    methods, everything = pair.methods, [sample for found in samples.values() for sample in found]
    rule = methods.quoka and tuned(methods.quoka, "auto", pair.device)

    def is_short(sample: Sample) -> bool:
        prompt, longest = len(_prompt(sample)), max(len(sample.windows[0]), sample.prompt + sample.new_tokens) - 1
        return (not rule or keeps_all(rule, prompt, prompt, 0)) and longest <= (methods.decode_budget or math.inf)

    if not (methods.quoka or methods.decode_budget) or not (short := sum(map(is_short, everything))):
        return samples
    message = f"{short} of {len(everything)} samples are too short for QuoKA to leave a key out"
    if methods.bof4 or pair.names[0] != pair.names[1]:
        note(f"{message}.")
        return samples
    if short == len(everything):
        raise UsageError(
            f"{message} (the longest has {max(len(_prompt(x)) for x in everything):,} tokens), so nothing would be "
            "tested; use longer ones, raise --tokens, or lower the budget"
        )
    note(f"{message}, and are left out, as they are no evidence.")
    return {name: long for name, found in samples.items() if (long := [x for x in found if not is_short(x)])}


def _entries(options: argparse.Namespace, note: Note) -> dict[Path, list[Entry]]:
    if len({path.resolve() for path in options.data}) < len(options.data):
        raise UsageError("--data names a file twice, which would count its samples twice")
    entries = {
        path: compare_samples.read(path, options.limit, options.match, note, options.fields) for path in options.data
    }
    kinds = {found[0].is_question for found in entries.values()}
    _refuse(options, () if True in kinds else _FOR_PROMPTS, "prompts with answers")
    _refuse(options, () if False in kinds else _FOR_TEXTS, "texts")
    if options.tolerance and True in kinds and options.combine == "pooled":
        raise UsageError("pooled with answers, texts within --tolerance would hide their loss; add --combine fisher")
    if options.tolerance:
        note(f"A text counts as worse if its perplexity rose by over {options.tolerance:.2%}, and else as better.")
    for path in (path for path in entries if reading.is_text(path)):
        note(f"{path}: its passages count as independent. If they are not, give one document a line, as JSON Lines.")
    return entries


def _from_models(options: argparse.Namespace, note: Note) -> tuple[list[Task], dict[str, Any]]:
    _refuse(options, _FOR_LOGS, "lm-evaluation-harness logs")
    methods = Methods.of(options)
    if not (options.candidate or methods.quoka or methods.decode_budget or methods.bof4):
        raise UsageError(
            "there is nothing to compare the model with; add --quoka, --decode-budget, --bof4 or a second model"
        )
    entries, pair = _entries(options, note), Pair(options, methods)
    if options.tokens and not 2 <= options.tokens <= pair.longest:
        raise UsageError(f"--tokens must be from 2 to {pair.longest} for this model")
    tokens = options.tokens or min(COMPARE_TOKENS, pair.longest)
    encoder = Encoder(pair.tokenizer, pair.longest, tokens, options.chat, options.match or MATCH, options.new_tokens)
    samples = {str(path): list(encoder.samples(path, found, options.limit)) for path, found in entries.items()}
    samples = _informative(samples, pair, note)
    everything = [sample for found in samples.values() for sample in found]
    pair.load()
    tasks = [_task(name, found, pair, options) for name, found in samples.items()]
    settings = {name: getattr(options, name) for name in ("limit", "tolerance", "new_tokens", "chat")}
    return tasks, {
        "candidate": methods.describe(pair.names[1]),
        "settings": settings | {"tokens": tokens, "dtype": str(pair.models[0].dtype).removeprefix("torch.")},
        "resources": pair.resources(max(map(_prompt, everything), key=len)),
        "hardware": machine.hardware(pair.device),
    }


def _from_logs(options: argparse.Namespace, note: Note) -> tuple[list[Task], dict[str, Any]]:
    if options.candidate is None or any(getattr(options, name) for name in ("quoka", "bof4")):
        raise UsageError("add --data FILE to run models on; or name two lm-evaluation-harness logs, and no method")
    _refuse(options, _FOR_MODELS, "models that run on --data")
    paths = Path(options.baseline), Path(options.candidate)
    for path in (path for path in paths if not path.exists()):
        raise UsageError(f"there is no log {path}. To run models, add --data FILE")
    tasks = list(logs.tasks(*paths, options.metric, options.filter, note))
    return tasks, {"candidate": options.candidate, "settings": None, "resources": None, "hardware": None}


def run(options: argparse.Namespace) -> int:
    if not 0 < options.alpha < 0.5:
        raise UsageError("--alpha must be above 0 and below 0.5")
    if options.out:
        writing.prepare(options.out)
        inputs = options.data or [Path(options.baseline), Path(options.candidate or ".")]
        if options.out.resolve() in map(Path.resolve, inputs):
            raise UsageError(f"--out would replace {options.out}, which is an input; name another file")
    notes: list[str] = []
    tasks, fields = (_from_models if options.data else _from_logs)(options, notes.append)
    created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    fields = {"created": created, "baseline": options.baseline, **fields, "versions": machine.versions()}
    result = comparison.document(fields | {"notes": notes} | comparison.judge(tasks, options.alpha, options.combine))
    print(comparison.text(result))
    if options.out:
        comparison.write(result, options.out)
    verdict = result["verdict"]
    return 1 if verdict["significant"] else 0 if verdict["could_fail"] else 3
