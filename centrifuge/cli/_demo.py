"""`centrifuge demo`: the same short fine-tuning, stock, exact and filtered."""

import argparse
import copy
import random
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

import centrifuge
from centrifuge.cli._defaults import DEMO_BATCH
from centrifuge.cli._report import amount
from centrifuge.cli._shared import layouts, machine, tokenizing
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.loading import Source

_LEARNING_RATE = 1e-4
_HELD_OUT = 4  # sequences
_CHARACTERS_PER_TOKEN = 32  # no more of a long text is tokenized than could be needed
_SYSTEM = (
    "System: You are a patient assistant for people who are learning Python. Answer from the language reference, in "
    "plain and exact words. Name the construct that the question is about, say what it does, and then say where it "
    "may surprise a newcomer. Do not invent functions, and do not guess at what an implementation might do. If the "
    "reference leaves something open, say so. Keep each answer to one paragraph."
)

Examples = dict[str, Tensor]  # the arguments of `timed_step`


def _sequences(tokenizer: Any, documents: list[str], count: int, length: int) -> Examples:
    """Packs the text, and draws `count` sequences from it in a fixed random order."""
    text = (tokenizer.eos_token or "\n\n").join(documents)[: _CHARACTERS_PER_TOKEN * count * length]
    ids = list(tokenizing.first(tokenizer, text, None))
    if len(ids) < count * length:
        raise UsageError(
            f"the data has {len(ids):,} tokens, and training and held-out text need {count * length:,}; "
            "pass more text, or lower --steps, --tokens or --batch"
        )
    packed = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    return {"ids": packed[torch.randperm(len(packed), generator=torch.Generator().manual_seed(0))[:count]]}


def _chats(tokenizer: Any, documents: list[str], count: int, length: int) -> Examples:
    """One system prompt, a topic's title as the question, and some of its text as the answer, which has the loss."""

    def encode(text: str, most: int) -> list[int]:
        return list(tokenizer.encode(text[: _CHARACTERS_PER_TOKEN * most], add_special_tokens=False))[:most]

    pick, system = random.Random(0), encode(_SYSTEM, length // 3)
    answers = [(text.partition("\n")[0], part) for text in documents for part in text.split("\n\n") if len(part) > 150]
    if len(answers) < count:
        raise UsageError(
            f"there are {len(answers):,} examples, and {count:,} are needed; pass --data, or lower --steps"
        )
    ids, labels = torch.zeros(count, length, dtype=torch.long), torch.full((count, length), -100)
    mask = torch.zeros_like(ids)
    for row, (title, answer) in enumerate(pick.sample(answers, count)):
        prompt = system + encode(f"\nUser: Tell me about this topic: {title}\nAssistant:", max(1, length // 6))
        whole = torch.tensor(prompt + encode(f" {' '.join(answer.split())}", length - len(prompt)))
        ids[row, : len(whole)], mask[row, : len(whole)] = whole, 1
        labels[row, len(prompt) : len(whole)] = whole[len(prompt) :]
    return {"ids": ids, "attention_mask": mask, "labels": labels}


def _batches(examples: Examples, size: int, device: torch.device) -> list[Examples]:
    """Batches, each padded to its own longest example, as a collator does."""
    batches = []
    for start in range(0, len(examples["ids"]), size):
        batch = {name: x[start : start + size].to(device) for name, x in examples.items()}
        longest = int(batch["attention_mask"].sum(1).max()) if "attention_mask" in batch else None
        batches.append({name: x[:, :longest] for name, x in batch.items()})
    return batches


@dataclass
class _Run:
    model: nn.Module
    autocast: bool
    backward: list[float] = field(default_factory=list)
    step: list[float] = field(default_factory=list)
    peak: int = 0

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), _LEARNING_RATE, fused=True)

    def warm_up(self, batch: Examples) -> None:
        """An untimed pass with no update, which builds the kernels and counts memory."""
        with machine.peak_memory(batch["ids"].device) as peak:
            machine.timed_step(self.model.train(), autocast=self.autocast, **batch)
        self.model.zero_grad()
        self.peak = peak.bytes + 3 * sum(p.nbytes for p in self.model.parameters())  # with AdamW's two moments

    def train(self, batch: Examples, rate: float) -> None:
        start = machine.now(device := batch["ids"].device)
        self.backward.append(machine.timed_step(self.model, autocast=self.autocast, **batch)[1])
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step.append(machine.now(device) - start)

    @torch.no_grad()
    def held_out_loss(self, examples: list[Examples]) -> float:
        inputs = ({"input_ids": x["ids"], "labels": x.get("labels", x["ids"])} for x in examples)
        return statistics.mean(float(self.model.eval()(**x, use_cache=False).loss) for x in inputs)


def _load(options: argparse.Namespace, batch: int) -> tuple[nn.Module, Examples]:
    if options.fields and not options.data:
        raise UsageError("--fields applies to --data alone")
    source, count = Source(options.model, options.base), _HELD_OUT + options.steps * batch
    enough = _CHARACTERS_PER_TOKEN * count * options.tokens
    documents = layouts.documents(options.data, options.fields, source.tokenizer, enough)
    longest = getattr(source.config.get_text_config(), "max_position_embeddings", None) or options.tokens
    if not 2 <= options.tokens <= longest:
        raise UsageError(f"--tokens must be from 2 to {longest} for {options.model}")
    build = _sequences if options.data else _chats
    examples = build(source.tokenizer, documents, count, options.tokens)
    model = source.model(dtype=torch.float32)
    return model.requires_grad_(True) if source.adapter else model, examples


def _table(runs: list[_Run], losses: list[float]) -> str:
    lines = []
    for name, unit, (stock, *ours) in (
        ("backward time", "seconds", [statistics.median(each.backward) for each in runs]),
        ("step time", "seconds", [statistics.median(each.step) for each in runs]),
        ("peak memory", "bytes", [each.peak for each in runs]),
    ):
        lines.append([name, amount(stock, unit), *(f"{amount(x, unit)}  {x / stock:.2f}x" for x in ours)])
    lines.append([f"held-out loss (from {losses[0]:.3f})", *(f"{loss:.3f}" for loss in losses[1:])])
    return tabulate(lines, ["", "stock", "exact", "filtered"], disable_numparse=True)


def run(options: argparse.Namespace) -> int:
    device = machine.pick_device(options.device)
    batch = options.batch or DEMO_BATCH[device.type != "cpu"]
    autocast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    machine.keep_freed_memory()
    model, examples = _load(options, batch)
    held_out = _batches({name: x[:_HELD_OUT] for name, x in examples.items()}, 1, device)
    batches = _batches({name: x[_HELD_OUT:] for name, x in examples.items()}, batch, device)
    torch.manual_seed(0)
    patched = [centrifuge.patch(copy.deepcopy(model).to(device), drop) for drop in (0, options.drop)]
    runs = [_Run(each, autocast) for each in (model.to(device), *patched)]

    with tqdm(total=len(runs) * (options.steps + 2) + 1, desc="warming up", leave=False) as progress:
        losses = [runs[0].held_out_loss(held_out)]
        progress.update()
        for each in reversed(runs):
            each.warm_up(batches[0])
            progress.update()
        progress.set_description("training")
        for done, inputs in enumerate(batches):
            for each in runs:  # in turns, so that all meet the same load on the machine
                torch.manual_seed(done)  # and draw the same dropout
                each.train(inputs, _LEARNING_RATE * (1 - done / options.steps))
                progress.update()
        progress.set_description("evaluating")
        for each in runs:
            losses.append(each.held_out_loss(held_out))
            progress.update()

    precision = "bf16 autocast" if autocast else "fp32"
    size = f"{batch} x {'' if options.data else 'up to '}{options.tokens} tokens"
    print(f"{options.model}: {options.steps} steps of {size}, {precision}, drop={options.drop}")
    print(machine.describe(machine.hardware(device)), end="\n\n")
    print(_table(runs, losses))
    rows = centrifuge.last_step(patched[0]).rows or {}
    shares = (f"{count / sum(rows.values()):.0%} {name.replace('_', ' ')}" for name, count in rows.items() if count)
    print(f"\nThe tokens of the last exact step: {', '.join(shares)}.", end="")
    print("\nTimes are medians, and a step includes the optimizer. Only the filtered gradient is approximate.")
    return 0
