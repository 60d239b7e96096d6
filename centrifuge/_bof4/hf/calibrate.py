"""Runs a model on the user's text, and collects the second moments of its layers' inputs."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from centrifuge._bof4.hf.replacing import matrix

Calibration = str | Tensor | Iterable[str | Tensor]

_ROW = 512  # tokens
_MOMENT_BYTES = 2**32  # held at a time. A larger model takes several passes over the text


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
    if isinstance(model, PreTrainedModel):  # a sequence at a time, so that the logits stay small
        batches = [row for x in batches for row in (x[None] if x.dim() == 1 else x).split(1)]
    if not (batches := [x for x in batches if x.numel()]):
        raise ValueError("calibration is empty; give it some text, or leave it out")
    return batches


def _groups(layers: dict[str, nn.Module]) -> Iterator[dict[str, nn.Module]]:
    group, size = {}, 0
    for name, layer in layers.items():
        group[name], size = layer, size + 4 * matrix(layer).shape[1] ** 2
        if size >= _MOMENT_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group


@torch.no_grad()
def _collect(model: nn.Module, layers: dict[str, nn.Module], batches: list[Tensor]) -> dict[str, Tensor]:
    sums: dict[str, Tensor] = {}
    latest: list[Any] = [None, None]  # as the layers for q, k and v get one input

    def note(name: str, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        (x,) = (*args, *kwargs.values())
        if x is not latest[0]:
            flat = x.reshape(-1, x.shape[-1]).float()
            with torch.autocast(x.device.type, enabled=False):
                latest[:] = x, flat.T @ flat
        sums[name] = sums[name].add_(latest[1]) if name in sums else latest[1].clone()

    hooks = [m.register_forward_pre_hook(functools.partial(note, name), with_kwargs=True) for name, m in layers.items()]
    modes = {m: m.training for m in model.modules()}
    options = {"use_cache": False} if isinstance(model, PreTrainedModel) and model.can_generate() else {}
    try:
        model.eval()
        for batch in batches:
            model(batch.to(next(model.parameters()).device), **options)
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    return sums


def moments(
    model: nn.Module, layers: dict[str, nn.Module], batches: list[Tensor]
) -> Iterator[tuple[str, Tensor | None]]:
    """X^T X for each layer, or None if no input reached it."""
    for group in _groups(layers):
        sums = _collect(model, group, batches)
        for name in group:
            yield name, sums.pop(name, None)
