"""Runs a model on the user's text, a block of layers at a time, and collects the second moments of their inputs.

Each sequence's forward pass is a coroutine that waits at the first layer of the next block. So the model's own code
runs, once, whatever it passes between its layers, and only one block need be dense at a time.
"""

import functools
import re
import warnings
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge._bof4 import reference
from centrifuge._bof4.hf import experts
from centrifuge._bof4.hf.replacing import summary

Calibration = str | Tensor | Iterable[str | Tensor]

_ROW = 512  # tokens
_PRIOR = 0.25  # how many tokens, for each column, that an expert's moments borrow, as it may have seen few


def in_rows(ids: list[int], config: Any) -> list[Tensor]:
    longest = getattr(config, "max_position_embeddings", _ROW)
    return list(torch.tensor(ids, dtype=torch.long)[None].split(min(_ROW, longest), 1))


def batches_of(calibration: Calibration, tokenizer: Any, model: nn.Module) -> list[Tensor]:
    items = [calibration] if isinstance(calibration, str | Tensor) else list(calibration)
    if not all(isinstance(item, str | Tensor) for item in items):
        raise TypeError("calibration must hold strings, or tensors that the model takes as its first argument")
    batches, texts = [x for x in items if isinstance(x, Tensor)], [x for x in items if isinstance(x, str) and x.strip()]
    if texts and tokenizer is None:
        raise ValueError("calibration holds text, so pass the model's tokenizer too, as tokenizer=...")
    if texts:
        ids = [token for row in tokenizer(texts, verbose=False)["input_ids"] for token in row]
        batches += in_rows(ids, getattr(model, "config", None))
    if hasattr(model, "base_model_prefix"):  # a sequence at a time, so that the logits stay small
        batches = [row for x in batches for row in (x[None] if x.dim() == 1 else x).split(1)]
    if not (batches := [x for x in batches if x.numel()]):
        raise ValueError("calibration is empty; give it some text, or leave it out")
    return batches


def _square(x: Tensor) -> Tensor:
    flat = x.reshape(-1, x.shape[-1]).float()
    with torch.autocast(x.device.type, enabled=False):
        return flat.T @ flat


class _ExpertMoments:
    """The moments of one stack's inputs, for each expert."""

    def __init__(self, share_inputs: bool) -> None:
        self.sums, self.counts, self.share_inputs = dict[int, Tensor](), dict[int, int](), share_inputs

    def add(self, x: Tensor, ends: Tensor) -> None:
        for expert, rows in enumerate(x.tensor_split(ends.tolist())[:-1]):
            if len(rows):
                self.sums[expert] = _square(rows).add_(self.sums.get(expert, 0))
                self.counts[expert] = self.counts.get(expert, 0) + len(rows)

    @functools.cached_property
    def _pooled(self) -> Tensor:
        return functools.reduce(torch.add, self.sums.values()) / sum(self.counts.values())

    def __call__(self, expert: int) -> Tensor | None:
        """All experts read the same kind of input, so a rare one leans on the others'. Inner columns are its own."""
        if (own := self.sums.get(expert)) is None:
            return self._pooled if self.share_inputs and self.sums else None
        prior = self._pooled if self.share_inputs else own.diagonal().diag() / self.counts[expert]
        return own + prior * (_PRIOR * len(own))


class _InputHook:
    """The hook of every layer."""

    def __init__(self, driver: Any) -> None:
        self.driver, self.block = driver, ""
        self.found: dict[str, dict[str, Any]] = {}
        self.latest: list[Any] = [None, None]  # as the layers for q, k and v get one input

    def __call__(self, name: str, module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        while _block_of(name) != self.block:
            self.driver.switch(_block_of(name))
        given, found = (*args, *kwargs.values()), self.found.setdefault(name, {})
        if not experts.stacks_of(module):
            if given[0] is not self.latest[0]:
                self.latest = [given[0], _square(given[0])]
            found["weight"] = found["weight"].add_(self.latest[1]) if found else self.latest[1].clone()
            return

        def project(own: str, x: Tensor, ends: Tensor) -> Tensor:
            found.setdefault(own, _ExpertMoments(own != "down_proj")).add(x, ends)
            stack = experts.as_stack(module, module.get_parameter(own))
            return x.new_zeros(len(x), stack.shape[1]) if own == "down_proj" else reference.grouped(x, stack, ends)

        experts.run(module, project, len(module.down_proj), *given[:3])


def _block_of(name: str) -> str:
    """Up to the first number in it."""
    return match[0] if (match := re.match(r"(.*?\.)??\d+(?=\.|$)", name)) else name


def moments(
    model: nn.Module, layers: dict[str, nn.Module], batches: list[Tensor], load: Callable[[str], None] = lambda _: None
) -> Generator[tuple[str, dict[str, Any]]]:
    """For each layer, X^T X by the name of its weight; nothing if no input reached it. `load` gives it its weights."""
    from greenlet import getcurrent, greenlet

    watch, blocks = _InputHook(getcurrent()), dict[str, list[str]]()
    for name in layers:
        blocks.setdefault(_block_of(name), []).append(name)
    hooks = {
        name: m.register_forward_pre_hook(functools.partial(watch, name), with_kwargs=True)
        for name, m in layers.items()
    }
    modes, device = {m: m.training for m in model.modules()}, next(model.parameters()).device
    options = {"use_cache": False} if getattr(model, "can_generate", bool)() else {}

    def forward(batch: Tensor) -> None:
        model(batch.to(device), **options)

    waiting = {greenlet(functools.partial(forward, batch)): "" for batch in batches}  # and for which block

    @torch.no_grad()
    def resume(block: str) -> None:
        watch.block = block
        for each in [each for each, wanted in waiting.items() if wanted == block]:
            waiting[each] = each.switch()
        watch.latest = [None, None]

    try:
        model.eval()
        resume("")
        while blocks:
            block = next((block for block in blocks if block in waiting.values()), next(iter(blocks)))
            for name in blocks[block]:
                load(name)
            resume(block)
            for name in blocks.pop(block):
                hooks.pop(name).remove()
                yield name, watch.found.pop(name, {})
    finally:
        for hook in hooks.values():
            hook.remove()
        with torch.no_grad():
            for each in waiting:
                each.throw()
        for module, training in modes.items():
            module.training = training


def unreached(name: str, module: Any, found: dict[str, Any]) -> list[str]:
    if not (found and experts.stacks_of(module)):
        return [] if found else [name]
    return [f"some of {name}"] if len(found["down_proj"].sums) < len(module.down_proj) else []


def warn_of(names: list[str]) -> None:
    if names:
        warnings.warn(
            (
                f"The calibration never reached {summary(names)}, so BOF4 quantized those weights without it. Give it "
                "more text, or more varied text."
            ),
            stacklevel=3,
        )
