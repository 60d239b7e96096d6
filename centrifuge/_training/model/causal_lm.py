"""The patch of a transformers causal language model: hooks on the model, and its head and loss."""

import inspect
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from centrifuge._hf.wrapper import reduced_to
from centrifuge._runtime import private
from centrifuge._runtime.sharding import is_sharded
from centrifuge._training.filtering.graph import steps_behind
from centrifuge._training.layers.survey import LayerClasses
from centrifuge._training.model import scoring, trl_head
from centrifuge._training.model.backbone import Arriving, arriving, warn_of_eval_mode
from centrifuge._training.model.caching import CachingPatch
from centrifuge._training.model.deferred import DeferredLogits, resolved, resolving_output
from centrifuge._training.model.head import HeadWrapper, Latest
from centrifuge._training.model.state import take_batch
from centrifuge._training.model.token_rows import TokenRows
from centrifuge._training.packing.arguments import fingerprint, tensors_in
from centrifuge._training.packing.lazy import LazyBatch
from centrifuge._training.packing.loss import Logits
from centrifuge._training.packing.rows import Packing
from centrifuge._training.settings import Settings
from centrifuge._training.step import Batch, Step, Targets

_head_rows: ContextVar[trl_head.HeadRows | None] = ContextVar("centrifuge_head_rows", default=None)


def _targets(labels: Tensor, shift_labels: Tensor | None = None, ignore_index: int = -100, **_: Any) -> Tensor:
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels


def _source(labels: Tensor, shift_labels: Tensor | None = None, ignore_index: int = -100, **_: Any) -> Hashable:
    """Equal only for arguments that give the same `_targets`."""
    return shift_labels is None, fingerprint(labels if shift_labels is None else shift_labels), ignore_index


def _columns(args: tuple[Any, ...], kwargs: dict[str, Any], targets: Tensor) -> tuple[Tensor, int] | None:
    """The positions that `logits_to_keep` leaves, if the labels are cut to match; and the batch's length."""
    keep = kwargs.get("logits_to_keep")
    given = tensors_in((args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")))
    if not given or targets.dim() != 2 or not (isinstance(keep, Tensor) or keep):
        return None
    length = given[0].shape[1]
    columns = torch.arange(length, device=targets.device)
    columns = columns[keep.to(targets.device)].flatten() if isinstance(keep, Tensor) else columns[-keep:]
    return (columns, length) if len(columns) == targets.shape[1] and (columns.diff() > 0).all() else None


def _widened(targets: Tensor, columns: Tensor, length: int, ignore: int) -> Tensor:
    return targets.new_full((len(targets), length), ignore).index_copy_(1, columns.to(targets.device), targets)


class _LossWrapper:
    """Stands in for `model.loss_function`."""

    def __init__(self, model: PreTrainedModel, latest: Latest) -> None:
        self.model = model
        self.latest = latest
        self.stock = model.loss_function
        self.had_own = private.OWN_LOSS in vars(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced_to(self.stock if self.had_own else None)

    def __call__(self, logits: Any, *args: Any, **kwargs: Any) -> Tensor:
        ours = isinstance(logits, DeferredLogits) or (self.model.training and logits.requires_grad)
        loss = self._loss(logits, *args, **kwargs) if ours else None
        return self.stock(resolved(logits), *args, **kwargs) if loss is None else loss

    @torch.compiler.disable
    def _loss(self, logits: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        """Our loss, or None where an exact step's is left to the stock function."""
        step = self.latest.step
        if step and step.filters and not isinstance(logits, DeferredLogits):
            steps = steps_behind(logits)
            step = steps.pop() if len(steps) == 1 else None
        if step is None or (self.stock is not ForCausalLMLoss and not step.filters):
            return None
        if self.stock is not ForCausalLMLoss:
            raise NotImplementedError(
                "Centrifuge selects tokens for transformers' causal-LM loss, and this model has a loss_function of "
                "its own. Leave out labels, and compute a masked loss from the logits."
            )
        return _causal_lm_loss(step, logits, *args, **kwargs)


def _causal_lm_loss(
    step: Step,
    /,
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor | None:
    expected = step.batch.targets
    if expected is not None and expected.source == _source(labels, shift_labels, ignore_index):
        targets = expected.values
    else:
        targets = _targets(labels, shift_labels, ignore_index)
    shape = step.layout.shape
    source = logits.for_loss() if isinstance(logits, DeferredLogits) else Logits(logits)
    if step.settings.fused_head and source.weight is None:
        raise NotImplementedError(
            "fused_head=True needs a dict output from a plain nn.Linear head, with no adapter, hook or sharding of its "
            "own, whose logits the model only scales or soft-caps. fused_head=None computes them whole in other cases."
        )
    columns = step.batch.columns
    if step.filters and columns is not None and logits.shape == (shape[0], len(columns), vocab_size):
        device = source.x.device
        places = (torch.arange(shape[0], device=device)[:, None] * shape[1] + columns.to(device)).flatten()
        if source.packing is None or not source.packing.saves:  # or all are kept
            source = source._replace(x=source.x.flatten(0, 1)[None], packing=Packing(shape, device, places))
        return step.mean_loss(
            source, _widened(targets, columns, shape[1], ignore_index), num_items_in_batch, ignore_index
        )
    if logits.shape != (*shape, vocab_size) or is_sharded(source.x):
        if not step.filters:
            return None
        raise NotImplementedError(
            f"To select tokens, Centrifuge needs unsharded logits of shape {[*shape, vocab_size]}; got "
            f"{list(logits.shape)}. Cut the labels as logits_to_keep does and gather the head's output, or leave out "
            "labels and compute the loss from the logits."
        )
    if targets.shape not in (shape, (shape[0] * shape[1],)):
        raise ValueError(f"labels must have shape {list(shape)}, as the input; got {list(targets.shape)}")
    if targets.dim() == 1:
        targets = targets.reshape(shape)
    return step.mean_loss(source, targets, num_items_in_batch, ignore_index)


class CausalLMPatch(CachingPatch):
    head: HeadWrapper | None = None
    rows_for_head: TokenRows | None = None  # of a caller that reads only some rows' logits

    def __init__(self, model: PreTrainedModel, settings: Settings, layers: LayerClasses | None) -> None:
        if model.config.is_encoder_decoder or model.get_output_embeddings() is None or not model.can_generate():
            raise TypeError(
                f"{type(model).__name__} is not a causal language model or a classifier; load one with "
                "AutoModelForCausalLM."
            )
        super().__init__(model, settings, layers)
        self._wrap_head()
        model.loss_function = _LossWrapper(model, self.latest)

    def for_head(self, hidden: Tensor) -> Tensor:
        rows = _head_rows.get() or self.rows_for_head
        return hidden if rows is None else rows.gathered(hidden, self.latest.packer)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Any) -> Any:
        self._wrap_head()
        return super().run(args, kwargs, compiler)

    def _wrap_head(self) -> None:
        """PEFT and others may have replaced the head since the last pass."""
        head = self.model.get_output_embeddings()
        if self.head is None or self.head.module is not head:
            if self.head is not None:
                self.head.remove()
            self.head = HeadWrapper(head, self.latest)
        self.head.restore()

    def _before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.trains:
            return args, self._read_batch(args, dict(kwargs))
        if kwargs.get("fused_lm_head") or (self.settings.compact and kwargs.get("labels") is not None):
            return args, self._read_labels(dict(kwargs))
        return None

    @torch.compiler.disable
    def _read_labels(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Reads the labels of a pass that does not train."""
        if self.settings.compact is not False and isinstance(kwargs.get("labels"), Tensor):
            self.latest.is_scoring = True
            if self.can_compact((), kwargs | {"use_cache": False} if kwargs.get("fused_lm_head") else kwargs):
                arriving.set(Arriving(Batch(scored=_targets(**kwargs) != kwargs.get("ignore_index", -100))))
                self._narrow_trls_head(kwargs)
            else:
                self.latest.is_scoring = False
        return kwargs

    def _narrow_trls_head(self, kwargs: dict[str, Any]) -> None:
        if (
            kwargs.get("fused_lm_head")
            and self.settings.compact is not False
            and self.model.base_model is self.backbone.module
        ):
            _head_rows.set(trl_head.HeadRows.of(kwargs, _targets(**kwargs)))

    @torch.compiler.disable
    def _read_batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        batch = take_batch(kwargs)
        defers_logits = False
        if isinstance(kwargs.get("labels"), Tensor):
            targets = _targets(**kwargs)
            reference = self.settings.reference
            if cut := _columns(args, kwargs, targets):
                batch.columns = cut[0]
                targets = _widened(targets, *cut, kwargs.get("ignore_index", -100))
            if reference is not None and self.settings.filters and batch.reference_loss is None and batch.keep is None:
                ids = args[0] if args else kwargs.get("input_ids")
                batch.reference_loss = scoring.losses(reference, ids, targets, kwargs, self.settings.backend)
            batch.scored = targets != kwargs.get("ignore_index", -100)
            self._narrow_trls_head(kwargs)
            batch.masks_side_losses = bool(kwargs.get("fused_lm_head"))
            if not kwargs.get("fused_lm_head"):  # TRL's loss is not known before the backward
                batch.labelled = batch.scored
                source = _source(**kwargs) if batch.columns is None else None
                batch.targets = Targets(targets, kwargs.get("ignore_index", -100), source)
                as_tuple = kwargs.get("return_dict", self.model.config.return_dict) is False
                defers_logits = self.settings.fused_head is not False and not as_tuple
        arriving.set(Arriving(batch, defers_logits))
        return kwargs

    def _after(self, _: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        if self.latest.is_scoring:  # the pass failed before the backbone
            self.latest.is_scoring = False
        if kwargs.get("fused_lm_head") and (rows := _head_rows.get()):
            _head_rows.set(None)
            rows.restore(output, kwargs.get("num_items_in_batch"))
        if self.latest.packer is not None:
            self.latest.packer = None  # a later pass may be compiled whole, and could not let go of it
            if isinstance(output, dict):
                for name in [name for name, x in output.items() if type(x) is LazyBatch]:
                    output[name] = output[name].materialize()
        return self._finish(kwargs, output) if torch.is_grad_enabled() and output is not None else None

    @torch.compiler.disable
    def _finish(self, kwargs: dict[str, Any], output: Any) -> Any:
        """Prepares the output. It also catches the two ways in which a patched model would silently save nothing."""
        step = self.latest.step
        loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
        loss = loss if isinstance(loss, Tensor) and loss.requires_grad and loss.dim() == 0 else None
        if not self.trains or step is None:
            if loss is not None and not self.is_bypassed:
                loss.register_hook(warn_of_eval_mode)
            return None
        self.latest.defer_logits = False
        if trl_head.has_log_probs(output):
            trl_head.hand_to_step(output, step, kwargs.get("num_items_in_batch"))
            return output
        if step.filters and loss is not None and step.report().token_loss is None and kwargs.get("labels") is not None:
            is_ligers = getattr(inspect.unwrap(self.model.forward), "__module__", "").startswith("liger_kernel")
            way = "Leave out labels, and compute a masked loss from the logits."
            raise NotImplementedError(
                f"{type(self.model).__name__} computed its loss without the loss_function that centrifuge.patch set, "
                f"so no tokens were selected. {'Give Liger fused_linear_cross_entropy=False.' if is_ligers else way}"
            )
        return resolving_output(output)

    def remove(self) -> None:
        super().remove()
        if self.head is not None:
            self.head.remove()
        if isinstance(loss := self.model.loss_function, _LossWrapper):
            self.model.loss_function = loss.stock
            if not loss.had_own:
                delattr(self.model, private.OWN_LOSS)
