"""Attention under `Spans` by FlexAttention, with its Triton kernel or FlashAttention-4's.

Arguments are as in `spans_reference`. FlexAttention's backward is reached only through autograd, from a forward of its
own. So the backward here runs the forward again. That time counts when the candidates are timed.
"""

import functools
import importlib.metadata
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from centrifuge._runtime.proofs.apart import run_apart
from centrifuge._training.ops.visibility import Spans
from centrifuge.kernels._derived import derived
from centrifuge.kernels.training._tile_masks import tile_masks

_TILE = 128


@functools.cache
def flash_version() -> str | None:
    """FlashAttention-4's, if it is installed."""
    try:
        return importlib.metadata.version("flash-attn-4")
    except importlib.metadata.PackageNotFoundError:
        return None


def can_compile() -> bool:
    return "1" not in (os.environ.get("TORCHDYNAMO_DISABLE"), os.environ.get("TORCH_COMPILE_DISABLE"))


def _listed(mask: Tensor) -> tuple[Tensor, Tensor]:
    """How many tiles each row has, and which those are, for a batch of one with one mask for all heads."""
    order = mask.byte().argsort(dim=1, descending=True, stable=True)
    return mask.sum(1).int()[None, None], order.int()[None, None]


def block_mask(spans: Spans, queries_in_a_tile: int) -> BlockMask:
    some, whole = tile_masks(spans, queries_in_a_tile, _TILE)
    # A kernel may ask about the rows that fill up its last tile.
    first, stop, ends = (F.pad(x, (0, -len(x) % queries_in_a_tile)) for x in (*spans.bounds, spans.ends))

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (first[query] <= key) & (key < stop[query]) & (query < ends[key])

    return BlockMask.from_kv_blocks(
        *_listed(some & ~whole),
        *_listed(whole),
        BLOCK_SIZE=(queries_in_a_tile, _TILE),
        mask_mod=sees,
        seq_lengths=(spans.bounds.shape[1], len(spans.ends)),
    )


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: str, softcap: str | None, kernel: Any
) -> tuple[Tensor, Tensor]:
    """The two numbers come as text. The compiler would make a float a variable, and FlexAttention needs constants."""
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile is turned off, and FlexAttention would then hold all the scores")

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        assert softcap is not None
        return float(softcap) * torch.tanh(score / float(softcap))

    out, extras = flex_attention(
        q.transpose(0, 1)[None],
        k.transpose(0, 1)[None],
        v.transpose(0, 1)[None],
        score_mod=None if softcap is None else capped,
        block_mask=mask,
        scale=float(scale),
        enable_gqa=True,
        kernel_options={"BACKEND": kernel},
        return_aux=AuxRequest(lse=True),
    )
    assert extras.lse is not None
    return out[0].transpose(0, 1), extras.lse[0].T


@functools.cache
def compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_attend, fullgraph=True, dynamic=True)


@dataclass(frozen=True)
class Flex:
    """It runs apart from its caller, whose modes and hooks the compiler would trace, or refuse."""

    kernel: str  # FlexAttention's name for it: "TRITON" or "FLASH"
    has_sinks: bool  # which the backward's `out` and `lse` include

    def _with_graph(
        self, inputs: tuple[Tensor, ...], spans: Spans, scale: float, softcap: float | None
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """The leaves, the output and its log-sum-exp. A forward with no graph would be compiled apart."""
        is_blackwell = self.kernel == "FLASH" and torch.cuda.get_device_capability(inputs[0].device)[0] > 9
        queries = 2 * _TILE if is_blackwell else _TILE  # FlashAttention-4 takes two tiles at once there
        mask = derived(spans.bounds, ("block mask", queries), lambda: block_mask(spans, queries))
        leaves = [x.clone() if x.is_inference() else x.detach() for x in inputs]
        numbers = str(scale), None if softcap is None else str(softcap)
        with torch.compiler.set_stance("default"):
            out, lse = compiled()(*(x.requires_grad_() for x in leaves), mask, *numbers, self.kernel)
        return leaves, out, lse

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float, softcap: float | None
    ) -> tuple[Tensor, Tensor]:
        _, out, lse = run_apart(lambda: self._with_graph((q, k, v), spans, scale, softcap), q.device)
        return out.detach().contiguous(), lse.detach().contiguous()

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        spans: Spans,
        scale: float,
        softcap: float | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        def gradients() -> tuple[Tensor, ...]:
            leaves, own_out, own_lse = self._with_graph((q, k, v), spans, scale, softcap)
            if not self.has_sinks:
                return torch.autograd.grad(own_out, leaves, dout)
            with torch.no_grad():
                share = (own_lse - lse).exp()  # of the softmax, that the sinks leave to the keys
                dlse = (dout.float() * out).sum(-1) * (1 - share)
                own_dout = (dout * share[..., None]).to(dout.dtype)
            return torch.autograd.grad((own_out, own_lse), leaves, (own_dout, dlse))

        dq, dk, dv = run_apart(gradients, q.device)
        return dq.contiguous(), dk.contiguous(), dv.contiguous()
