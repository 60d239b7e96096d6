"""OpenAI's rules for choosing a token, in transformers' terms."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from centrifuge.cli._serve.checks import Request, refusal

_COLDEST = 1e-5  # below it, the logits may overflow, and sampling is as good as greedy
_UNBATCHED = "leave it out, or serve without --continuous-batching"


@dataclass
class Penalties(LogitsProcessor):
    """OpenAI's penalties and bias. Only the reply's own tokens count, which follow the `prompt`."""

    prompt: int
    frequency: float
    presence: float
    bias: dict[int, float]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        reply: Tensor = input_ids[:, self.prompt :]
        counts = torch.zeros_like(scores).scatter_add_(1, reply, scores.new_ones(reply.shape))
        scores = scores - self.frequency * counts - self.presence * (counts > 0)
        scores[:, list(self.bias)] += scores.new_tensor(list(self.bias.values()))
        return scores


def settings(request: Request, stock: dict[str, Any], prompt: int, vocabulary: int, is_batched: bool) -> dict[str, Any]:
    """The keywords for `generate`.

    `stock` is what transformers' server made of the request and the model's defaults.
    """
    own, asked = request.generation_config, [request.temperature, request.top_p]
    asked += [own.temperature, own.top_p, own.top_k] if own and own.do_sample is None else []
    temperature = 1.0 if stock["temperature"] is None else float(stock["temperature"])
    samples = bool(stock["do_sample"] or any(x is not None for x in asked)) and temperature >= _COLDEST
    found = stock | {"do_sample": samples, "temperature": None, "top_k": None, "top_p": None}
    if samples:  # transformers' own default would keep 50 tokens
        top_p, top_k = 1.0 if stock["top_p"] is None else float(stock["top_p"]), int(stock["top_k"] or vocabulary)
        found |= {"temperature": temperature, "top_k": min(top_k, vocabulary), "top_p": top_p}
    if max(request.logit_bias or [0]) >= vocabulary:
        raise ValueError(f"Bad request at logit_bias: the model's tokens are 0 to {vocabulary - 1}.")
    changes = {name: getattr(request, name) for name in ("frequency_penalty", "presence_penalty", "logit_bias")}
    unbatched = [name for name, value in changes.items() if value]
    if unbatched:
        penalties = Penalties(
            prompt, request.frequency_penalty or 0, request.presence_penalty or 0, request.logit_bias or {}
        )
        found["logits_processor"] = LogitsProcessorList([penalties])
    unbatched += ["seed"] * (samples and request.seed is not None) + list((own and own.model_extra) or ())
    if is_batched and unbatched:
        raise refusal(f"{unbatched[0]:.60} in a batch of requests", _UNBATCHED)
    return found | ({} if samples else {"seed": None})  # which would make the other requests of a batch repeat
