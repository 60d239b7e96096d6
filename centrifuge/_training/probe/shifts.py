"""Finds whether a model depends on the distances between its tokens alone, and not on their positions.

Rotary embeddings do. Then a sequence may be counted from its first real token, and left padding parts no prompts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from centrifuge._hf.interface import engaged
from centrifuge._runtime.private import pytree
from centrifuge._runtime.swapping import all_swapped
from centrifuge._training.layers import checkpoints, parallelism, states
from centrifuge._training.layers.attention import OwnAttention
from centrifuge._training.layers.survey import Structure
from centrifuge._training.layers.unit import Code, Unit, running
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.rotary import rotary_limits
from centrifuge._training.probe.conditions import perturbed, tolerance, without_trace
from centrifuge._training.probe.row_checks import FAULTS
from centrifuge._training.provenance import first_unknown

_TOKENS = 16
_FURTHEST = 2**17
_ROUNDING_OF_ANGLES = 0.03  # in the scores, at the furthest position or in 16 bits


class _Attention(NamedTuple):
    """What one layer gave attention. Each is [batch, heads, seq, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor

    def scores(self) -> Tensor:
        return self.q.float() @ self.k.float().repeat_interleave(self.q.shape[1] // self.k.shape[1], 1).mT


class _Call:
    """A call in which attention hands on its values alone. So positions must reach nothing but queries and keys."""

    def __init__(self, structure: Structure, backbone: Code, kwargs: dict[str, Any]) -> None:
        self._layers = structure.layers
        self.attentions: list[_Attention] = []
        self.forms: list[object] = []  # of the layers' arguments
        token = running.set(self)
        try:
            with engaged(structure.config, self._attend, OwnAttention):
                self.whole_output = backbone(**{"use_cache": False} | kwargs)
                self.output = tensors_in(self.whole_output)[0]
        finally:
            running.reset(token)

    def _attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
        self.attentions.append(_Attention(q, k, v))
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1).transpose(1, 2).contiguous(), None

    def takes(self, unit: Unit) -> bool:
        return unit in self._layers

    def call(self, unit: Unit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.forms.append([x.dim() if isinstance(x, Tensor) else None for x in pytree.tree_leaves((args, kwargs))])
        with parallelism.whole_weights(unit.with_wrappers, reshards=True), perturbed(unit.modules):
            return unit.stock(*args, **kwargs)


def _is_close(found: Tensor, wanted: Tensor, bound: float) -> bool:
    """For each sequence."""
    errors = (found.float() - wanted.float()).flatten(1).norm(dim=1)
    return bool((errors <= bound * wanted.float().flatten(1).norm(dim=1)).all())


def _is_unchanged(shifted: _Call, stock: _Call) -> bool:
    """The first sequence has its columns for positions, which must be what the model gives it by itself."""
    if shifted.forms != stock.forms or len(shifted.attentions) != len(stock.attentions) or not stock.attentions:
        return False
    bound = tolerance([stock.attentions[0].q], stock.output.device, 1e-5) / 4
    for found, wanted in zip(shifted.attentions, stock.attentions, strict=True):
        lengths = [[x.float().norm(dim=-1) for x in (each.q, each.k)] for each in (found, wanted)]
        pairs = (found.q[:1], wanted.q[:1]), (found.v, wanted.v), *zip(*lengths, strict=True)
        if not all(_is_close(a, b, bound) for a, b in pairs):
            return False
        if not _is_close(found.scores(), wanted.scores(), _ROUNDING_OF_ANGLES):
            return False
    return _is_close(shifted.output, stock.output, bound)


def _leaves_no_state(padding: _Call) -> bool:
    """Whether each recurrence and convolution is still exactly at zero after padding. Keys are masked anyway."""
    caches = [x for x in padding.whole_output.values() if isinstance(x, Cache)]
    found = [x for cache in caches for path, x in states.tensors(cache).items() if path[-1] not in ("keys", "values")]
    found = [x for x in found if x.is_floating_point()]
    return bool(found) and not any(x.any() for x in found)


def masks_only_in_a_batch(structure: Structure, backbone: Code, device: torch.device) -> bool:
    """Whether padding leaves a state in a sequence that is alone, and none beside others, as in transformers 5.10."""

    def leaves_state(sequences: int) -> bool:
        ids = (torch.arange(_TOKENS, device=device) + 3).repeat(sequences, 1)
        padding = {"input_ids": ids, "attention_mask": torch.zeros_like(ids), "use_cache": True}
        return not _leaves_no_state(_Call(structure, backbone, padding))

    if first_unknown(structure.modules) is not None:  # such code gets no call beyond the probe's
        return False
    try:
        with without_trace(structure, device), checkpoints.turned_off(structure.modules, []):
            return leaves_state(1) and not leaves_state(3)
    except torch.OutOfMemoryError:
        raise
    except (OwnAttention, *FAULTS):
        return False


def _has_table_of_positions(structure: Structure) -> bool:
    """One that starts at zero would pass the trial."""
    tables = [module for module in structure.outside if isinstance(module, nn.Embedding)]
    return len(tables) > 1 and not getattr(structure.config, "rope_parameters", None)


def shiftable_length(structure: Structure, backbone: Code, device: torch.device, mixes: bool) -> int:
    """Up to how many tokens left padding changes nothing, nor a shift of all positions. 0 if any does.

    In a model that `mixes` tokens by other means than attention, no mask hides the padding from later tokens.
    """
    config = structure.config
    if _has_table_of_positions(structure) or first_unknown(structure.modules) is not None:
        return 0
    limits = [limit.length - 1 for limit in rotary_limits(config)]
    length = min(getattr(config, "max_position_embeddings", _FURTHEST), _FURTHEST, *limits)
    columns = torch.arange(_TOKENS, device=device)
    mask = (columns > 2) & ((columns < 7) | (columns > 10))  # a model may count its positions from this
    kwargs = {"input_ids": (columns + 3).repeat(3, 1), "attention_mask": mask.long().repeat(3, 1)}
    positions = columns + columns.new_tensor([[0], [1], [max(length - _TOKENS, 0)]])
    try:
        with (
            without_trace(structure, device),
            checkpoints.turned_off(structure.modules, []),  # under which a model would drop its cache
            all_swapped((*setting, 0.0) for setting in structure.noise if setting.is_on),
        ):
            stock = _Call(structure, backbone, kwargs)
            shifted = _Call(structure, backbone, kwargs | {"position_ids": positions})
            padding = kwargs | {"attention_mask": torch.zeros_like(positions), "use_cache": True}
            reads_padding = mixes and not _leaves_no_state(_Call(structure, backbone, padding))
            return length if _is_unchanged(shifted, stock) and not reads_padding else 0
    except torch.OutOfMemoryError:
        raise
    except (OwnAttention, *FAULTS):
        return 0
