"""`patch_prefill`, and what it puts on a model. That holds settings alone: a request's state lives in its call."""

import warnings
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from centrifuge import pickles
from centrifuge._hf.interface import engaged
from centrifuge._hf.wrapper import PREFILL, Hook, Model, Wrapper, patch_of
from centrifuge._quoka.heads import Heads, checked, wanted
from centrifuge._quoka.hf import finding, step
from centrifuge._quoka.hf.call import OLD_BATCHING, BatchedCall, Call, unsupported
from centrifuge._quoka.op import refuse_gradient, tokens_to_come
from centrifuge._quoka.options import BUDGET, CHUNK, HEADS, Rule, decode_rule, model_rule
from centrifuge._quoka.planning import keeps_all, tuned
from centrifuge._runtime import backends, private
from centrifuge._runtime.private import takes_our_attention

# The model whose `generate` is running, the length of its prompt, and the prompt's tokens or embeddings.
_generating: ContextVar[tuple[Any, int | None, Any]] = ContextVar("centrifuge_prompt", default=(None, None, None))
_SETTINGS = f"{PREFILL}_settings"


def _first_tensor(*candidates: object) -> Tensor | None:
    for x in candidates:
        if isinstance(x, Tensor) and x.dim() >= 2:
            return x
    return None


def _continues(tokens: Tensor, prompt: Tensor | None) -> bool:
    """Whether a call with no cache is of the prompt that `generate` was given, and not of a negative one, say."""
    if prompt is None or tokens.dim() != prompt.dim():
        return prompt is not None and tokens.shape[1] >= prompt.shape[1]
    return torch.equal(tokens[0, : prompt.shape[1]], prompt[0].to(tokens.device))


def _model_and_backbone(outer: nn.Module) -> tuple[PreTrainedModel, PreTrainedModel]:
    model = next((module for module in outer.modules() if isinstance(module, PreTrainedModel)), None)
    if model is None or model.config.is_encoder_decoder or not model.can_generate():
        raise TypeError(
            f"Expected a transformers causal language model, as from AutoModelForCausalLM; got {type(outer).__name__}. "
            "In your own model, use centrifuge.nn.QuokaAttention."
        )
    # The innermost model that reads the text's config is the one that builds the masks.
    text = model.config.get_text_config(decoder=True)
    readers = [m for m in model.modules() if isinstance(m, PreTrainedModel) and m.config is text]
    if not readers or not takes_our_attention(readers[-1]):
        raise NotImplementedError(
            f"{type(model).__name__} mixes tokens by other means than transformers' AttentionInterface, so Centrifuge "
            "cannot replace its attention. Run this model without centrifuge.patch_prefill."
        )
    return model, readers[-1]


def _warn_of_no_full_layer(model: nn.Module) -> None:
    warnings.warn(
        f"Centrifuge found no full-attention layer in {type(model).__name__}, so patch_prefill saves nothing: "
        "sliding-window layers stay exact. Leave patch_prefill out.",
        stacklevel=1,
    )


class _Generate(Wrapper):
    """Notes where the prompt ends, as `generate` may feed it in pieces, or with guessed tokens after it."""

    method, attribute = "generate", PREFILL

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mask = kwargs.get("attention_mask")
        whole = mask if isinstance(mask, Tensor) and mask.dim() == 2 else None  # it covers a cached prefix too
        own = _first_tensor(*map(kwargs.get, ("inputs_embeds", "input_ids", "inputs")), *args[:1])
        prompt = own if whole is None else whole
        token = _generating.set((self.module, None if prompt is None else prompt.shape[1] or None, own))
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _generating.reset(token)


class PrefillPatch(Wrapper):
    """The backbone's `forward`. A call that would leave no key out runs the stock code, untouched."""

    attribute = PREFILL
    decode_budget: int | None = None
    heads: Any = ()  # None until they are found

    def __init__(self, outer: nn.Module, rule: Rule, backend: str) -> None:
        self.model, backbone = _model_and_backbone(outer)
        super().__init__(backbone)
        self.rule, self.backend, self.generate = rule, backend, _Generate(self.model)
        self.hook = self.model.register_forward_pre_hook(Hook(self._before))
        vars(self.model)[PREFILL] = self
        vars(self.model)[_SETTINGS] = _Settings(self)

    def _before(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.restore()

    def __call__(self, *args: Any, prompt_length: int | None = None, **kwargs: Any) -> Any:
        if not self.active or self.module.training:
            return self.__wrapped__(*args, **kwargs)
        tokens = _first_tensor(kwargs.get("inputs_embeds"), kwargs.get("input_ids"), *args[:1])
        caches = [x for x in (*args, *kwargs.values()) if isinstance(x, Cache)]
        call, decodes = None, self.decode_budget and tokens is not None
        if decodes and "write_index" in kwargs:
            raise step.unsupported("continuous batching copies out the whole cache at each step")
        if decodes and caches:
            step.check(caches[0])
        if tokens is not None and "write_index" in kwargs:  # continuous batching
            call = self._start_batched(tokens, kwargs)
        elif tokens is not None and tokens.shape[1] > (1 if caches else self.rule.least):  # no graph break otherwise
            call = self._start(tokens, caches[0] if caches else None, prompt_length, set(kwargs))
        is_step = tokens is not None and tokens.shape[1] == 1
        if self.decode_budget and caches and is_step and step.longest(caches[0]) > self.decode_budget:
            output = self._step(step.Step(caches[0], self.decode_budget, self.backend, set(kwargs)), args, kwargs)
        else:
            output = self.__wrapped__(*args, **kwargs) if call is None else self._sparse(call, args, kwargs)
            if decodes and caches:
                step.restart(caches[0])
        if torch.is_grad_enabled() and output[0].requires_grad:
            output[0].register_hook(refuse_gradient)
        return output

    def _step(self, now: step.Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        config: Any = self.module.config
        if kwargs.get("output_attentions", config.output_attentions):
            raise step.unsupported("output_attentions asks for weights that sparse attention never forms")
        if not torch.compiler.is_compiling() or (stock := private.attention_name(config)) not in step.TRACED:
            return self._eager_step(now, args, kwargs)
        private.name_attention(config, step.TRACED[stock])  # for the trace alone: the compiled code finds it undone
        if private.attention_name(config) == stock:  # torch 2.11's trace does not see it, and would decode densely
            private.name_attention(config, stock)
            return self._eager_step(now, args, kwargs)
        output = self.__wrapped__(*args, **kwargs, **{step.KEYWORD: now})
        private.name_attention(config, stock)
        return output

    @torch.compiler.disable
    def _eager_step(self, now: step.Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        config: Any = self.module.config
        with engaged(config, now, step.unsupported):
            return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable
    def _start(self, tokens: Tensor, cache: Cache | None, prompt_length: int | None, given: set[str]) -> Call | None:
        new = tokens.shape[1]
        keys = new + (0 if cache is None else int(cache.get_seq_length()))
        model, length, own = _generating.get()
        if prompt_length is None and model is self.model and (cache is not None or _continues(tokens, own)):
            prompt_length = length
        rule, to_come = tuned(self.rule, self.backend, tokens.device), tokens_to_come(prompt_length, keys)
        if keeps_all(rule, new, keys, to_come, padded=True):
            return None
        return Call(rule, self.backend, new, keys, to_come, given)

    def _start_batched(self, tokens: Tensor, kwargs: dict[str, Any]) -> Call | None:
        if "max_length_q" not in kwargs:
            raise unsupported(OLD_BATCHING)
        new, keys = kwargs["max_length_q"], kwargs["max_length_k"]
        if new == 1:
            return None
        rule, keys = tuned(self.rule, self.backend, tokens.device), max(keys.values()) if type(keys) is dict else keys
        if keeps_all(rule, new, keys, 0, padded=True):
            return None
        return BatchedCall(rule, self.backend, new, keys, 0, set(kwargs))

    @torch.compiler.disable
    def _sparse(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        config: Any = self.module.config
        if kwargs.get("output_attentions", config.output_attentions):
            raise unsupported("output_attentions asks for weights that sparse attention never forms")
        if self.heads is None:
            self.heads = finding.find(self.module, self.__wrapped__)
        call.heads = self.heads
        with engaged(config, call, unsupported):
            output = self.__wrapped__(*args, **kwargs)
        if not call.full_layers:
            _warn_of_no_full_layer(self.model)
        return output

    def remove(self) -> None:
        super().remove()
        self.generate.remove()
        self.hook.remove()
        del vars(self.model)[PREFILL], vars(self.model)[_SETTINGS]


class _Settings:
    """The prefill's settings in a pickle.

    It is pickled as what patches again. The patch itself is a wrapper, and leaves only the stock method.
    """

    def __init__(self, state: PrefillPatch) -> None:
        self.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        settings = {name: getattr(self.state, name) for name in ("backend", "heads", "decode_budget")}
        return pickles.record(self.state.model, "patch_prefill", settings | {"rule": vars(self.state.rule)})


def patch_again(model: nn.Module, settings: dict[str, Any]) -> None:
    vars(PrefillPatch(model, rule := Rule(**settings["rule"]), settings["backend"])).update(settings, rule=rule)


def find_heads(model: nn.Module) -> Heads:
    """The model's far-looking heads, as pairs of a layer and a query head, for `patch_prefill(heads=...)`.

    It tries distances up to the model's context, in one forward pass on one or two thousand fixed tokens.
    The result is plain lists, which JSON can hold.
    """
    state = patch_of(model, PREFILL)
    backbone = _model_and_backbone(model)[1]
    found = finding.find(backbone, backbone.forward if state is None else state.__wrapped__)
    if not found:
        _warn_of_no_full_layer(model)
    return found


def patch_prefill(
    model: Model,
    budget: int | float = BUDGET,
    chunk: int = CHUNK,
    queries: int | None = None,
    sinks: int | None = None,
    window: int | None = None,
    dense_tail: int | None = None,
    *,
    rule: str = HEADS,
    heads: Heads | None = None,
    decode_budget: int | None = None,
    backend: str = "auto",
) -> Model:
    """Makes the model read long prompts with sparse attention, in eval mode. Works in place, and returns the model.

    This is lossy. Prompts within the budget and sliding-window layers stay exact, and the cache keeps every key.
    Patching again changes the settings.

    Args:
        model: a transformers causal language model, bare or wrapped.
        rule: "heads" is the rule "pooled" with a probe for every query on the few heads that look far back,
            and with `queries` probes, by default 8, on the rest. Or one of the op's rules.
        heads: those heads, from `find_heads`. By default they are found when the first long prompt comes.
        decode_budget: the keys that each new token attends to, for each KV head. By default, decoding is exact.

    The other options are those of `ops.quoka_attention`. `budget=1.0` keeps the prefill exact.
    """
    state = patch_of(model, PREFILL)
    chosen = model_rule(rule, queries, budget=budget, chunk=chunk, sinks=sinks, window=window, dense_tail=dense_tail)
    if heads is not None:
        config = _model_and_backbone(model)[1].config
        heads = checked(heads, config.num_hidden_layers, config.num_attention_heads)
    heads = wanted(rule, chosen, heads)
    if decode_budget is not None:
        decode_rule(decode_budget)
    backends.check_name(backend)
    if state is None:
        state = PrefillPatch(model, chosen, backend)
    state.rule, state.backend, state.decode_budget = chosen, backend, decode_budget and int(decode_budget)
    state.heads = heads
    state.restore()
    return model
