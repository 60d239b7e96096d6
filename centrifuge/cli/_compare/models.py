"""Runs the two models of `centrifuge compare`, side by side."""

import argparse
import inspect
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

import centrifuge
from centrifuge._hf.cache import cache_argument
from centrifuge._hf.wrapper import PREFILL
from centrifuge.cli._compare.samples import Sample
from centrifuge.cli._shared import cases, machine
from centrifuge.cli._shared.errors import UsageError, note
from centrifuge.cli._shared.loading import Source, is_adapter
from centrifuge.cli._shared.methods import Methods

SIDES = "baseline", "candidate"
_PIECE = 1024  # tokens whose logits are held at once; a multiple of QuoKA's chunk
_PROBE_TOKENS, _PROBE_ROUNDS = 32, 3


class Scores(NamedTuple):
    """Sums over a sample's scored tokens, in nats."""

    tokens: int
    baseline: float
    candidate: float
    kl: float


class _Clock:
    """A streamer for `generate`, which hands it the prompt and then each new token."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.times = device, list[float]()

    def put(self, _: Tensor) -> None:
        self.times.append(machine.now(self.device))

    def end(self) -> None:
        pass


def _on_base(name: str, base: str) -> Source:
    return Source(name, base if is_adapter(name) else None)


class Pair:
    """Reads the configs and the tokenizer at once, and the weights only in `load`."""

    def __init__(self, options: argparse.Namespace, methods: Methods) -> None:
        self.names, self.methods = (options.baseline, options.candidate or options.baseline), methods
        self.device = machine.pick_device(options.device)
        self.dtype = options.dtype or ("float32" if self.device.type == "cpu" else "auto")
        self.sources = [Source(name) if options.base is None else _on_base(name, options.base) for name in self.names]
        if options.base and not any(source.adapter for source in self.sources):
            raise UsageError("--base names the base of an adapter, and neither model is one; leave it out")
        if methods.bof4:
            self.sources[1].check_dense()
        configs = [source.config for source in self.sources]
        methods.check(self.names[1], configs[1])
        texts = [config.get_text_config() for config in configs]
        self.longest = min(getattr(config, "max_position_embeddings", None) or 2**31 for config in texts)
        self.tokenizer = self.sources[0].tokenizer
        if self.sources[0].vocab_size != self.sources[1].vocab_size or self._differs(lambda x: x.get_vocab()):
            raise UsageError(
                f"{' and '.join(self.names)} have different vocabularies, so their tokens cannot be paired; "
                "run both in lm-evaluation-harness with --log_samples, and compare the logs"
            )
        if self._differs(lambda x: x.chat_template):
            note(f"the two models have different chat templates, and both get chats in that of {self.names[0]}.")
        self.models: list[Any] = []

    def _differs(self, part_of: Callable[[Any], object]) -> bool:
        """Of the tokenizers. The candidate may have none, as `save_pretrained` leaves a model."""
        return self.sources[1].has_tokenizer and part_of(self.sources[1].tokenizer) != part_of(self.tokenizer)

    def load(self) -> None:
        options: dict[str, Any] = {"dtype": self.dtype, "device_map": self.device}
        baseline = self.sources[0].model(**options)
        if self.methods.bof4 or self.names[0] != self.names[1]:
            candidate = self.sources[1].model(bof4=centrifuge.BOF4Config() if self.methods.bof4 else None, **options)
        else:
            candidate = cases.twin(baseline)
        self.models = [baseline, self.methods.patch(candidate)]

    def _log_probs(self, model: Any, ids: Tensor, prompt: int) -> Iterator[Tensor]:
        """The log-probabilities of the token after each position from the prompt's last on, a piece at a time.

        Under sparse decoding, an answer comes a token at a time, as does a text once it is past the budget.
        """
        takes, budget = inspect.signature(model.forward).parameters, self.methods.decode_budget
        whole = min(max(prompt, budget), len(ids)) if budget else len(ids)
        pieces = *ids[:whole].split(_PIECE), *ids[whole:, None]
        cache, start = DynamicCache(config=model.config) if len(pieces) > 1 else None, 0
        options: dict[str, Any] = {"use_cache": cache is not None}
        options |= {} if cache is None else cache_argument(model, cache)
        options |= {"prompt_length": prompt or whole} if hasattr(model, PREFILL) else {}
        for piece in pieces:
            if start and cache is not None and cache.get_seq_length() != start:
                raise UsageError(
                    f"{type(model).__name__} keeps no usual cache; give it at most {_PIECE} tokens at once"
                )
            start += len(piece)
            wanted = min(len(piece), start - prompt + 1)
            options |= {"logits_to_keep": max(wanted, 1)} if "logits_to_keep" in takes else {}
            logits = model(input_ids=piece[None], **options).logits[0]
            if wanted > 0:
                yield logits[-wanted:].float().log_softmax(-1)

    @torch.no_grad()
    def score(self, sample: Sample) -> Scores:
        count, sums = 0, torch.zeros(3, dtype=torch.float64, device=self.device)
        for window in sample.windows:
            ids = torch.tensor(list(window), device=self.device)
            targets = ids[max(sample.prompt, 1) :, None]
            count += len(targets)
            for p, q in zip(*(self._log_probs(model, ids[:-1], sample.prompt) for model in self.models), strict=True):
                here, targets = targets[: len(p)], targets[len(p) :]
                kl = (p - q).mul_(p.exp()).masked_fill_(p.isneginf(), 0).sum(-1)
                sums += torch.stack([x.double().sum() for x in (-p.gather(1, here), -q.gather(1, here), kl)])
        baseline, candidate, divergence = sums.nan_to_num(math.inf, math.inf).tolist()
        if baseline == math.inf:
            raise UsageError(f"{sample.place}: the loss of {self.names[0]} is not finite; try --dtype float32")
        return Scores(count, baseline, candidate, max(divergence, 0.0))

    def _generate(self, model: Any, prompt: list[int], **options: Any) -> Tensor:
        ids = torch.tensor([prompt], device=self.device)
        options |= {"do_sample": False, "num_beams": 1, "pad_token_id": 0, "return_dict_in_generate": False}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :]

    def replies(self, sample: Sample) -> list[str]:
        prompt = list(sample.windows[0][: sample.prompt])
        new = (self._generate(model, prompt, max_new_tokens=sample.new_tokens) for model in self.models)
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in new]

    def resources(self, prompt: list[int]) -> dict[str, Any]:
        """Medians of rounds in which the models take turns, and the memory for the same prompt."""
        prompt = prompt[: self.longest - 2]
        new = min(_PROBE_TOKENS, self.longest - len(prompt))
        waits, rates, weights, peaks = ({side: list[float]() for side in SIDES} for _ in range(4))
        for side, model in zip(SIDES, self.models, strict=True):  # this also warms them up
            with machine.peak_memory(self.device) as peak:
                self._generate(model, prompt, max_new_tokens=2, min_new_tokens=2)
            weights[side].append(sum(x.nbytes for x in itertools.chain(model.parameters(), model.buffers())))
            peaks[side].append(weights[side][0] + peak.bytes)
        for _, (side, model) in itertools.product(range(_PROBE_ROUNDS), zip(SIDES, self.models, strict=True)):
            clock, start = _Clock(self.device), machine.now(self.device)
            self._generate(model, prompt, max_new_tokens=new, min_new_tokens=new, streamer=clock)
            waits[side].append(clock.times[1] - start)
            rates[side].append((new - 1) / (clock.times[-1] - clock.times[1]))
        found = {"first_token_seconds": waits, "tokens_per_second": rates, "weight_bytes": weights, "peak_bytes": peaks}
        medians = {name: {side: statistics.median(x[side]) for side in SIDES} for name, x in found.items()}
        return {"prompt_tokens": len(prompt), **medians}
