"""Our attention. It reaches a layer in the place of its mask, where checkpoints and compiled code see it too."""

import copy
import enum
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from centrifuge._hf.interface import stock_attention, stock_mask_for, stock_name, unknown_tensors
from centrifuge._hf.masks import Attending
from centrifuge._runtime.inputs import autocast_inputs
from centrifuge._runtime.sequence_group import SequenceGroup
from centrifuge._training.layers.unit import Code
from centrifuge._training.ops.attention import check_inputs
from centrifuge._training.ops.passes import Attention
from centrifuge._training.ops.tree import as_rows, tree_attention
from centrifuge._training.ops.visibility import Spans
from centrifuge._training.packing.arguments import NeedsParts, NotRowWise, Unsupported
from centrifuge._training.packing.packer import PackedArguments, Packer
from centrifuge._training.packing.rows import Packing


class Route(enum.Enum):
    """How our attention gets into a model's layers."""

    INTERFACE = enum.auto()  # transformers' `AttentionInterface` hands us the mask
    SDPA = enum.auto()  # we intercept a plain model's calls of `scaled_dot_product_attention`
    NONE = enum.auto()  # the model's attention stays its own


class OwnAttention(Exception):
    """Why the model's attention cannot be ours."""


class OwnMask(NotRowWise):
    def __init__(self) -> None:
        super().__init__("it builds its attention mask itself")


def check_causal(module: Any, mask: object, options: dict[str, Any]) -> None:
    """SDPA reads `is_causal` only where it gets no mask, and flash attention always."""
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if is_causal:
        return
    is_flash = module is not None and "flash" in stock_name(module.config)
    if is_flash or stock_mask_for(mask) is None:
        raise Unsupported("Centrifuge needs causal attention, and this model's attention has is_causal=False.")


def as_stock(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, Any]:
    """The attention that the model was loaded with. A plain model's comes with no `module`."""
    if module is not None:
        return stock_attention(module, q, k, v, stock_mask_for(mask), **options)
    out = F.scaled_dot_product_attention(
        q, k, v, mask, options["dropout"], options["is_causal"], scale=options["scaling"], enable_gqa=True
    )
    return out.transpose(1, 2), None


class OurMask(Attending):
    """Checks what the model asks of attention, and leaves the rest to `compute`.

    `passed` names the caller's own keywords, which reach attention unread.
    """

    def __init__(self, original: object, passed: frozenset[str]) -> None:
        self.original = original
        self.passed = passed

    def to(self, device: Any, **_: Any) -> Self:
        """The mask on another device, for accelerate, which moves a layer's arguments."""
        return self

    def compute(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, scale: float, softcap: float | None) -> Tensor:
        """Attention, from SDPA's layout to [batch, seq, heads, dim]."""
        raise NotImplementedError

    def on_own_rows(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, scale: float, softcap: float | None) -> Tensor:
        """`compute`, for the rows that this rank has."""
        return self.compute(q, k, v, sinks, scale, softcap)

    def check(self, module: Any, query: Tensor, key: Tensor, options: dict[str, Any]) -> None:
        """Raises unless our kernels can do what is asked."""
        check_causal(module, self.original, options)
        if options.get("dropout"):
            raise NeedsParts("its attention has dropout. Set the model's attention dropout to 0")
        if reason := unknown_tensors(options, self.passed):
            raise OwnAttention(reason)
        if key.dim() == 4 and key.shape[2] != query.shape[2]:
            raise NotRowWise("its attention takes keys from another sequence, as cross-attention does")

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Any]:
        self.check(module, query, key, options)
        width = value.shape[-1]
        is_latent = width < query.shape[-1]
        if is_latent:
            value = F.pad(value, (0, query.shape[-1] - width))
        q, k, v = autocast_inputs(query, key, value)
        check_inputs(q, k, v)
        scale = options.get("scaling")
        scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
        out = self.on_own_rows(q, k, v, options.get("s_aux"), scale, options.get("softcap") or None)
        return out[..., :width].contiguous() if is_latent else out, None


class TreeMask(OurMask):
    """Attention among packed rows. With a `group`, the layer has a slice of them, and the spans are those of all."""

    def __init__(
        self, original: object, passed: frozenset[str], spans: Spans, backend: str, group: SequenceGroup | None = None
    ) -> None:
        super().__init__(original, passed)
        self.spans = spans
        self.backend = backend
        self.group = group
        self._elsewhere: dict[Any, Self] = {}

    def to(self, device: Any, **_: Any) -> Self:
        if device not in self._elsewhere:
            moved = copy.copy(self)
            moved.spans = self.spans.to(device)
            moved._elsewhere = {}
            self._elsewhere[device] = moved
        return self._elsewhere[device]

    def kernels(self, q: Tensor, scale: float, softcap: float | None) -> Attention:
        """The same attention, for a caller that runs its forward and its backward itself."""
        return Attention(self.spans, scale, softcap, self.backend)

    def compute(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, scale: float, softcap: float | None) -> Tensor:
        return tree_attention(q, k, v, self.spans, scale, softcap, sinks, self.backend)

    def on_own_rows(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, scale: float, softcap: float | None) -> Tensor:
        """Each rank of a group attends with all rows, for its share of the heads."""
        group = self.group
        if group is None:
            return self.compute(q, k, v, sinks, scale, softcap)
        traded = group.to_heads(as_rows(q), as_rows(k), as_rows(v), self.spans.bounds.shape[1])
        q, k, v = (x.transpose(0, 1)[None] for x in traded)
        out = self.compute(q, k, v, None if sinks is None else group.own_slice(sinks), scale, softcap)
        return group.to_rows(out[0])[None]


def is_left_to_stock(query: Tensor, key: Tensor, shape: tuple[int, ...], options: dict[str, Any]) -> bool:
    """In a layer that runs on a batch of this shape: whether attention has dropout, or other rows than the batch's."""
    return bool(options.get("dropout")) or not query.shape[:3:2] == key.shape[:3:2] == shape


class BatchMask(TreeMask):
    """For a layer that runs on the batch: attention alone runs on the packed rows, or else is the stock one."""

    def __init__(self, tree: TreeMask, packing: Packing) -> None:
        super().__init__(tree.original, tree.passed, tree.spans, tree.backend)
        self.packing = packing

    def compute(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, scale: float, softcap: float | None) -> Tensor:
        if not self.packing.saves:
            return super().compute(q, k, v, sinks, scale, softcap)
        q, k, v = (self.packing.take(x.transpose(1, 2)).transpose(1, 2) for x in (q, k, v))
        return self.packing.expand(super().compute(q, k, v, sinks, scale, softcap))

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Any]:
        if is_left_to_stock(query, key, self.packing.shape, options):
            return as_stock(module, query, key, value, self.original, **options)
        return super().attend(module, query, key, value, **options)


class InPlaceOfSDPA(TorchFunctionMode):
    """Calls `attend` in the place of SDPA, for a plain model, as transformers calls an attention."""

    def __init__(self, attend: Code) -> None:
        super().__init__()
        self.attend = attend

    def _sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if query.dim() != 4:
            raise Unsupported(f"Centrifuge needs [batch, heads, seq, dim] in attention; got {list(query.shape)}.")
        if attn_mask is not None and is_causal:
            raise Unsupported("Centrifuge takes attn_mask or is_causal in attention; merge them into one mask.")
        out, _ = self.attend(None, query, key, value, attn_mask, dropout=dropout_p, is_causal=is_causal, scaling=scale)
        return out.transpose(1, 2)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            func = self._sdpa
        return func(*args, **(kwargs or {}))


class _PackedSDPA(InPlaceOfSDPA):
    """SDPA takes only a tensor as its mask. So a packed layer gets an empty one, and our `mask` comes from here."""

    def __init__(self, mask: OurMask | None, refuse: Callable[[object], NoReturn]) -> None:
        TorchFunctionMode.__init__(self)
        self.mask = mask
        self.refuse = refuse

    def attend(self, module: None, q: Tensor, k: Tensor, v: Tensor, given: Tensor | None, **options: Any) -> Any:
        if self.mask is None:
            self.refuse(given)
        is_what_we_passed = self.mask.original is None if given is None else self.mask.original is not None
        if not is_what_we_passed or (given is not None and given.numel()):
            self.refuse(given)
        return self.mask.attend(module, q, k, v, **options)


# Makes our mask from the model's, and from what that shows among the packed rows.
MakeMask = Callable[[object, Spans], OurMask]


class BoundCall(NamedTuple):
    code: Code
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class MaskBinder:
    """Puts our masks into the packed calls of one pass."""

    def __init__(self, packer: Packer, route: Route) -> None:
        self.packer = packer
        self.route = route

    def refuse(self, mask: object) -> NoReturn:
        """For attention in a packed call that comes without our mask. It may be one that we could not read."""
        failure = self.packer.masks.first_failure()
        raise OwnMask() if mask is None or failure is None else failure

    def bind(self, code: Code, arguments: PackedArguments, make_mask: MakeMask) -> BoundCall:
        if self.route is Route.NONE:
            return BoundCall(code, *arguments.rebuilt({}))
        ours: dict[int, Any] = {}
        for place, spans in arguments.masks.items():
            given = arguments.leaves[place]
            ours[place] = make_mask(given.original if isinstance(given, Attending) else given, spans)
        if self.route is Route.INTERFACE:
            return BoundCall(code, *arguments.rebuilt(ours))
        return self._bind_sdpa(code, arguments, ours, make_mask)

    def _bind_sdpa(
        self, code: Code, arguments: PackedArguments, ours: dict[int, OurMask], make_mask: MakeMask
    ) -> BoundCall:
        mask = None
        if len(ours) == 1:
            (mask,) = ours.values()
        elif not ours and self.packer.layout.visibility.is_plain:
            mask = make_mask(None, self.packer.spans(None, arguments.packing))
        refuse = self.refuse

        def with_our_sdpa(*args: Any, **kwargs: Any) -> Any:
            with _PackedSDPA(mask, refuse):
                return code(*args, **kwargs)

        empty: dict[int, object] = {place: _empty_like(arguments.leaves[place]) for place in ours}
        return BoundCall(with_our_sdpa, *arguments.rebuilt(empty))


def _empty_like(mask: Tensor) -> Tensor:
    return torch.empty((0,) * mask.dim(), dtype=mask.dtype, device=mask.device)
