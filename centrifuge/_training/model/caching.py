"""Adds to a backbone's patch the passes that fill a KV cache: scoring as callers write it, and `generate`'s first."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from centrifuge._hf.wrapper import PREFILL
from centrifuge._runtime.private import modules_of
from centrifuge._training.history import History
from centrifuge._training.layers import parallelism
from centrifuge._training.layers.unit import first_with_running_statistics, has_convolution
from centrifuge._training.model import growing_cache, prefill
from centrifuge._training.model.backbone import BackbonePatch
from centrifuge._training.packing.copies import LEAST_RUN
from centrifuge._training.packing.inputs import first_not_by_token
from centrifuge._training.probe.schedule import may_use_interface
from centrifuge._training.provenance import first_unknown, first_with_unknown_hook
from centrifuge._training.step import Batch, Step


class CachingPatch(BackbonePatch):
    def _fills_a_cache(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call reads several sequences into an empty cache, and returns no more than that and the rows."""
        if torch.compiler.is_compiling() or PREFILL in vars(self.model):
            return False
        ids = args[0] if args else kwargs.get("input_ids")
        if not isinstance(ids, Tensor) or ids.dim() != 2 or min(ids.shape) < 2:
            return False
        if any(self._wants(kwargs, f"output_{name}") for name in ("hidden_states", "attentions", "router_logits")):
            return False
        cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, Cache)), None)
        if cache is None:
            return bool(self._wants(kwargs, "use_cache"))
        return type(cache) is DynamicCache and not cache.get_seq_length()

    def acts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if super().acts(args, kwargs):
            return True
        generates = self.reads_prompts_once and not torch.is_grad_enabled()
        return (self._shares_in_eval or generates) and self._fills_a_cache(args, kwargs)

    def _run_backbone(self, args: tuple[Any, ...], kwargs: dict[str, Any], batch: Batch, compiler: Any) -> Any:
        if self.trains or self.can_compact(args, kwargs):
            return super()._run_backbone(args, kwargs, batch, compiler)
        output = self._prefill(args, kwargs)
        if self.reads_prompts_once and first_unknown(modules_of(self.backbone.module)) is None:
            growing_cache.grow_in_place(getattr(output, "past_key_values", None))
        return output

    def _packed_prefill(self, kwargs: dict[str, Any]) -> Any:
        """None if the pass cannot be packed. While a trainer generates, no row of padding is read but the last."""
        ids = kwargs["input_ids"]
        structure = self.runner.surveyor.refresh()
        is_noisy = self.backbone.module.training and any(setting.is_on for setting in structure.noise)
        # Ranks that share weights would probe together, and need not generate equally often.
        if is_noisy or ids.shape[1] < LEAST_RUN or parallelism.has_ranks_in_common(structure.modules):
            return None
        cache = {name: x for name, x in kwargs.items() if isinstance(x, Cache)} | {"use_cache": True}
        others = {name: x for name, x in kwargs.items() if name not in cache and x is not None}
        mask = others.setdefault("attention_mask", torch.ones_like(ids))  # with a cache, positions start no document
        batch = Batch()
        request = self._request((), others | {"use_cache": False}, batch)
        is_plain = isinstance(mask, Tensor) and mask.shape == ids.shape and others.get("return_dict") is not False
        if not is_plain or first_not_by_token(request, ids.shape[1]) is not None:
            return None
        if not prefill.has_common_starts(ids, mask, without_equal_rows=self.reads_prompts_once):
            return None  # and nothing is probed
        if self.reads_prompts_once and not self.settings.compact and kwargs.get("labels") is None:
            batch.scored = (torch.arange(ids.shape[1], device=ids.device) == ids.shape[1] - 1).expand(ids.shape)
        settings = replace(self.settings, compact=None, sequence_parallel=None)  # a cache has all heads
        result = self.runner.run_for_a_cache(Step(settings, History(), batch), request, cache)
        if result is None:
            return None
        self.latest.packer = result.packer
        return result.output

    def _prefill(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Shares any prefix where it can. Else, while a trainer generates, equal prompts are still read once."""
        forward = self.backbone.__wrapped__
        named = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
        self.latest.packer = None
        output = self._packed_prefill(named)
        keeps_state = self._has_encoders and named.get("position_ids") is None
        if output is None and self.reads_prompts_once and not (keeps_state or torch.is_grad_enabled()):
            placeholders = self.sharing.placeholders
            output = prefill.read_once(forward, named, placeholders, self._may_mix_tokens, self._treats_rows_alone)
        return forward(*args, **kwargs) if output is None else output

    def _may_mix_tokens(self) -> bool:
        """Whether tokens may meet by other means than attention. Generation can start before any probe."""
        if any(facts.mixes for facts in self.runner.prober.all_facts()):
            return True
        return any(has_convolution(unit.modules) or not may_use_interface(unit.modules) for unit in self.layers)

    def _treats_rows_alone(self) -> bool:
        """Generation starts before any probe, so only code that we know may be given fewer sequences."""
        in_layers = [module for unit in self.layers for module in unit.modules]
        modules = modules_of(self.backbone.module)
        module = first_unknown(modules) or first_with_unknown_hook(in_layers) or first_with_running_statistics(modules)
        if module is not None:
            self.history.note(
                f"Centrifuge lets generate read every copy of a prompt. The cause: a {type(module).__name__} has code "
                "that Centrifuge does not know, which may depend on the other sequences."
            )
        return module is None
