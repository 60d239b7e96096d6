"""`centrifuge score`: a data set with a reference model's token losses. Its format is in docs/formats.md."""

import argparse
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from centrifuge._training.model import scoring
from centrifuge.cli._defaults import SCORE_TOKENS
from centrifuge.cli._shared import layouts, machine, tokenizing, writing
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.loading import Source

VERSION_KEY, VERSION = "centrifuge_scores_version", 1
_INPUTS = ("input_ids", "attention_mask", "position_ids")

Record = dict[str, Any]


def _has_ids(record: object) -> bool:
    return isinstance(record, dict) and "input_ids" in record


@dataclass
class _Rows:
    """The rows to score: records that are tokenized already, or text packed to one length."""

    path: Path
    source: Source
    tokens: int | None
    fields: list[str] | None

    def __post_init__(self) -> None:
        self.model, self.config = self.source.name, self.source.config.get_text_config()
        self.texts = layouts.Texts(self.path, self.fields, lambda: self.source.tokenizer)

    @property
    def longest(self) -> int:
        return getattr(self.config, "max_position_embeddings", None) or 2**31

    def _checked(self, place: str, record: Any) -> Record:
        if not _has_ids(record):
            raise UsageError(f"{place} has no input_ids, and the first record has; use text or tokens throughout")
        layouts.check_readable(place, record, record)
        if record.get(VERSION_KEY, VERSION) != VERSION:
            raise UsageError(f"{place} has format version {record[VERSION_KEY]}; upgrade Centrifuge")
        for name, end in zip(_INPUTS, (self.source.vocab_size, 2, self.longest), strict=True):
            values = record.get(name, [0])
            if not (isinstance(values, list) and values and all(type(x) is int and 0 <= x < end for x in values)):
                raise UsageError(f"{place}: for {self.model}, {name} must list whole numbers from 0 to {end - 1}")
            if name in record and len(values) != len(record["input_ids"]):
                raise UsageError(f"{place}: {name} and input_ids differ in length")
        if "position_ids" not in record and len(record["input_ids"]) > self.longest:
            raise UsageError(f"{place} has more tokens than the {self.longest} that {self.model} takes; split it")
        return record

    def _pieces(self, end: int) -> Iterator[list[int]]:
        """A chat has the tokens of its template alone, as in TRL."""
        before, after = tokenizing.around(tokenizer := self.source.tokenizer)
        for place, record in layouts.records(self.path, self.fields):
            if _has_ids(record):
                raise UsageError(f"{place} has input_ids, and the first record has none; use text or tokens throughout")
            text, is_chat = self.texts.of(place, record)
            if text:
                yield [] if is_chat else before
                yield from tokenizing.pieces(tokenizer, text)
                yield [] if is_chat else [*after, end]

    def _packed(self, length: int) -> Iterator[Record]:
        end, rest = self.source.tokenizer.eos_token_id, list[int]()
        if end is None:
            raise UsageError(f"{self.model} has no end-of-text token to put between documents; pass input_ids")
        for piece in self._pieces(end):
            rest += piece
            whole = len(rest) // length * length
            for start in range(0, whole, length):
                yield {"input_ids": rest[start : start + length], "labels": rest[start : start + length]}
            del rest[:whole]
        if rest:
            yield {"input_ids": rest + [end] * (length - len(rest)), "labels": rest + [-100] * (length - len(rest))}

    def __iter__(self) -> Iterator[Record]:
        if any(_has_ids(record) for _, record in itertools.islice(layouts.records(self.path, self.fields), 1)):
            if self.tokens or self.fields:
                flag = "--tokens packs" if self.tokens else "--fields names"
                raise UsageError(f"{flag} text, and {self.path} has input_ids; leave it out")
            return itertools.starmap(self._checked, layouts.records(self.path, self.fields))
        if self.tokens and not 2 <= self.tokens <= self.longest:
            raise UsageError(f"--tokens must be from 2 to {self.longest} for {self.model}")
        return self._packed(self.tokens or min(SCORE_TOKENS, self.longest))


def _batches(rows: _Rows, size: int) -> Iterator[list[Record]]:
    for _, alike in itertools.groupby(rows, lambda row: [name in row for name in _INPUTS]):
        while batch := list(itertools.islice(alike, size)):
            yield batch


def _scored(model: nn.Module, batch: list[Record], device: torch.device) -> Iterator[Record]:
    """Padding on the right changes no earlier row's loss."""
    inputs = {
        name: pad_sequence([torch.tensor(row[name]) for row in batch], batch_first=True).to(device)
        for name in _INPUTS
        if name in batch[0]
    }
    ids = inputs["input_ids"]
    losses = scoring.losses(model, ids, F.pad(ids[:, 1:], (0, 1), value=-100), inputs, "auto")
    if not losses.isfinite().all():
        raise UsageError("the model gave a loss that is not finite; try --dtype float32")
    for row, values in zip(batch, losses.double().round(decimals=4).tolist(), strict=True):
        yield row | {"reference_loss": [*values[: len(row["input_ids"]) - 1], 0.0], VERSION_KEY: VERSION}


def run(options: argparse.Namespace) -> int:
    device = machine.pick_device(options.device)
    writing.prepare(options.out)
    if options.out.exists() and options.out.samefile(options.data):
        raise UsageError(f"--out would replace the data; name another file than {options.data}")
    source = _Rows(options.data, Source(options.model, options.base), options.tokens, options.fields)
    count = sum(1 for _ in tqdm(source, "checking", unit=" rows", leave=False))  # before hours of scoring
    if not count:
        raise UsageError(f"{options.data} has no text in it")
    source.texts.report()
    dtype = options.dtype or ("float32" if device.type == "cpu" else "auto")
    model = source.source.model(dtype=dtype, device_map=device)
    rows = (row for batch in _batches(source, options.batch) for row in _scored(model, batch, device))
    with writing.replacing(options.out) as partial, partial.open("w", encoding="utf-8") as file:
        for row in tqdm(rows, "scoring", count, unit=" rows", leave=False):
            print(json.dumps(row, separators=(",", ":"), default=str), file=file)
    print(f"Wrote {count:,} rows with reference_loss to {options.out}")
    return 0
