"""`centrifuge demo`: the same short fine-tuning, stock and patched."""

import argparse
import copy
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import centrifuge
from centrifuge.cli._defaults import DEMO_BATCH
from centrifuge.cli._report import amount
from centrifuge.cli._shared import machine, reading
from centrifuge.cli._shared.errors import UsageError

_LEARNING_RATE = 1e-4
_HELD_OUT = 4  # sequences
_CHARACTERS_PER_TOKEN = 32  # no more of a long text is tokenized than could be needed


def _sequences(tokenizer: Any, documents: list[str], count: int, length: int) -> Tensor:
    """Packs the text, and draws `count` sequences from it in a fixed random order."""
    text = (tokenizer.eos_token or "\n\n").join(documents)[: _CHARACTERS_PER_TOKEN * count * length]
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(ids) < count * length:
        raise UsageError(
            f"the data has {len(ids):,} tokens, and training and held-out text need {count * length:,}; "
            "pass more text, or lower --steps, --tokens or --batch"
        )
    packed = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    return packed[torch.randperm(len(packed), generator=torch.Generator().manual_seed(0))[:count]]


@dataclass
class _Run:
    model: nn.Module
    autocast: bool
    backward: list[float] = field(default_factory=list)
    step: list[float] = field(default_factory=list)
    peak: int = 0

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), _LEARNING_RATE, fused=True)

    def warm_up(self, ids: Tensor) -> None:
        """An untimed pass with no update, which builds the kernels and counts memory."""
        with machine.peak_memory(ids.device) as peak:
            machine.timed_step(self.model.train(), ids, self.autocast)
        self.model.zero_grad()
        self.peak = peak.bytes + 3 * sum(p.nbytes for p in self.model.parameters())  # with AdamW's two moments

    def train(self, ids: Tensor, rate: float) -> None:
        start = machine.now(ids.device)
        self.backward.append(machine.timed_step(self.model, ids, self.autocast)[1])
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step.append(machine.now(ids.device) - start)

    @torch.no_grad()
    def held_out_loss(self, sequences: Tensor) -> float:
        self.model.eval()
        return statistics.mean(
            float(self.model(input_ids=x, labels=x, use_cache=False).loss) for x in sequences.split(1)
        )


def _load(options: argparse.Namespace, batch: int) -> tuple[nn.Module, Tensor]:
    documents = reading.documents(options.data)
    try:
        config, tokenizer = AutoConfig.from_pretrained(options.model), AutoTokenizer.from_pretrained(options.model)
        longest = getattr(config, "max_position_embeddings", None) or options.tokens
        if not 2 <= options.tokens <= longest:
            raise UsageError(f"--tokens must be from 2 to {longest} for {options.model}")
        sequences = _sequences(tokenizer, documents, _HELD_OUT + options.steps * batch, options.tokens)
        for name in ("attention_dropout", "attn_pdrop"):
            if getattr(config, name, 0):
                print(f"Both runs use {name}=0, as Centrifuge has no attention dropout.")
                setattr(config, name, 0.0)
        return AutoModelForCausalLM.from_pretrained(options.model, config=config, dtype=torch.float32), sequences
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load {options.model} as a causal language model: {error}") from None


def _table(stock: _Run, patched: _Run, losses: list[float]) -> str:
    lines = []
    for name, unit, a, b in (
        ("backward time", "seconds", statistics.median(stock.backward), statistics.median(patched.backward)),
        ("step time", "seconds", statistics.median(stock.step), statistics.median(patched.step)),
        ("peak memory", "bytes", stock.peak, patched.peak),
    ):
        lines.append([name, amount(a, unit), amount(b, unit), f"{b / a:.2f}x"])
    lines.append([f"held-out loss (from {losses[0]:.3f})", f"{losses[1]:.3f}", f"{losses[2]:.3f}", ""])
    return tabulate(lines, ["", "stock", "patched", "ratio"], disable_numparse=True)


def run(options: argparse.Namespace) -> int:
    device = machine.pick_device(options.device)
    batch = options.batch or DEMO_BATCH[device.type != "cpu"]
    autocast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    machine.keep_freed_memory()
    model, sequences = _load(options, batch)
    held_out, batches = sequences[:_HELD_OUT].to(device), sequences[_HELD_OUT:].to(device).split(batch)
    torch.manual_seed(0)
    patched = _Run(centrifuge.patch(copy.deepcopy(model).to(device), drop=options.drop), autocast)
    stock = _Run(model.to(device), autocast)

    with tqdm(total=2 * options.steps + 5, desc="warming up", leave=False) as progress:
        losses = [stock.held_out_loss(held_out)]
        progress.update()
        for each in (patched, stock):
            each.warm_up(batches[0])
            progress.update()
        progress.set_description("training")
        for done, ids in enumerate(batches):
            for each in (stock, patched):  # in turns, so that both meet the same load on the machine
                each.train(ids, _LEARNING_RATE * (1 - done / options.steps))
                progress.update()
        progress.set_description("evaluating")
        for each in (stock, patched):
            losses.append(each.held_out_loss(held_out))
            progress.update()

    precision = "bf16 autocast" if autocast else "fp32"
    print(
        f"{options.model}: {options.steps} steps of {batch} x {options.tokens} tokens, {precision}, drop={options.drop}"
    )
    print(machine.describe(machine.hardware(device)), end="\n\n")
    print(_table(stock, patched, losses))
    print("\nTimes are medians, and a step includes the optimizer. The patched gradient is approximate.")
    return 0
