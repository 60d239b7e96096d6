"""Finds the far-looking heads of vLLM's model, just before its first forward pass.

A back end is given its layer and never the model, so a hook on all modules waits for that pass, and then goes.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index

from centrifuge._quoka import heads
from centrifuge._quoka.options import ALL
from centrifuge._quoka.reference import Softmax
from centrifuge._quoka.vllm.settings import settings

logger = init_logger("vllm.centrifuge")
_waiting: weakref.WeakSet[Any] = weakref.WeakSet()  # the layers' implementations
_hooks: list[Any] = []


def _obstacle(config: Any) -> str | None:
    """The pass runs with no cache and no scheduler."""
    causes = {
        "the model is split into stages": config.parallel_config.pipeline_parallel_size > 1,
        "its experts serve several replicas": config.parallel_config.data_parallel_size > 1
        and config.model_config.is_moe,
        "some of its layers keep a state": config.model_config.is_hybrid,
        "LoRA is on": config.lora_config,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _done(impl: Any) -> None:
    _waiting.discard(impl)
    while _hooks and not _waiting:
        _hooks.pop().remove()


def give_up(impl: Any, cause: str) -> None:
    _done(impl)
    message = f"QUOKA cannot find the far-looking heads in vLLM, as {cause}. Pass 'heads' from centrifuge.find_heads"
    if named := [repr(name) for name in ("rule", "queries") if name in impl.settings.given]:
        raise NotImplementedError(f"{message}, or leave out {' and '.join(named)} to probe with every query.")
    logger.warning_once(f"{message}. Until then every head probes with all of its queries, which is slower.")
    impl.settings = settings(impl.config, rule=ALL)


def enlist(impl: Any) -> None:
    if cause := _obstacle(impl.config):
        give_up(impl, cause)
        return
    _waiting.add(impl)
    if not _hooks:
        _hooks.append(nn.modules.module.register_module_forward_pre_hook(_before))


class Search(NamedTuple):
    """What the layers hold during the pass."""

    prompt: heads.Prompt
    reach: dict[int, Tensor]  # by layer


def attend(impl: Any, layer: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """A layer's attention in that pass."""
    prompt, reach = impl.search
    window = None if impl.sliding_window[0] < 0 else impl.sliding_window[0] + 1
    visible = prompt.visible(window).tril().to(q.device)
    softmax = Softmax(impl.scale, impl.logits_soft_cap or None)
    found, own = heads.attend(prompt, q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), visible, softmax)
    out.copy_(found.transpose(0, 1))
    if impl.selects:
        reach[extract_layer_index(layer.layer_name)] = get_tp_group().all_gather(own, 0)


def _find(model: nn.Module, layers: list[Any]) -> heads.Heads:
    config = layers[0].impl.config
    if any(layer.kv_sharing_target_layer_name for layer in layers):
        raise NotImplementedError("its layers share a cache")
    # The engine takes no longer prompt, and a model's table of positions may end there.
    prompt = heads.make_prompt(config.model_config.get_vocab_size(), config.model_config.max_model_len)
    search = Search(prompt, {})
    device = next(model.parameters()).device
    try:
        for layer in layers:
            layer.impl.search = search
        with torch.no_grad(), set_forward_context(None, config, skip_compiled=True):
            model(input_ids=prompt.ids.to(device), positions=prompt.positions.to(device))
    finally:
        for layer in layers:
            layer.impl.search = None
    return heads.choose(search.reach)


def _before(model: nn.Module, _: object) -> None:
    if torch.compiler.is_compiling() or not hasattr(model, "compute_logits"):
        return
    modules: list[Any] = list(model.modules())
    if not (layers := [x for x in modules if hasattr(x, "impl") and x.impl in _waiting]):
        return
    for layer in layers:
        _done(layer.impl)
    try:
        chosen = _find(model, layers)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        for layer in layers:
            give_up(layer.impl, f"a pass without a cache failed ({error!r:.200})")
        return
    logger.info_once("Centrifuge found %d far-looking heads.", len(chosen))
    for layer in layers:
        layer.impl.settings = layer.impl.settings._replace(heads=chosen)
