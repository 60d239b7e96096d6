from __future__ import annotations

import torch
from torch import Tensor, nn

from centrifuge._runtime import backends
from centrifuge._runtime.inputs import check_options
from centrifuge._training.ops.attention import filtered_attention
from centrifuge._training.ops.linear import filtered_linear


class FilteredLinear(nn.Linear):
    """An `nn.Linear` whose backward runs on the rows in `keep`; without `keep`, on all."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        backends.check_name(backend)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.backend = backend

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, backend: str = "auto") -> FilteredLinear:
        """A module that shares the parameters of `linear`."""
        module = cls(linear.in_features, linear.out_features, bias=False, device="meta", backend=backend)
        module.weight = linear.weight
        module.bias = linear.bias
        return module.train(linear.training)

    def forward(self, input: Tensor, keep: Tensor | None = None) -> Tensor:
        if keep is None:
            return super().forward(input)
        return filtered_linear(input, self.weight, self.bias, keep, backend=self.backend)


class FilteredAttention(nn.Module):
    """`ops.filtered_attention` with its options fixed. It has no parameters. Without `keep`, all rows are kept."""

    def __init__(
        self,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        backend: str = "auto",
    ) -> None:
        check_options(scale, window, softcap)
        backends.check_name(backend)
        super().__init__()
        self.scale = scale
        self.window = window
        self.softcap = softcap
        self.backend = backend

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        keep: Tensor | None = None,
        *,
        key_mask: Tensor | None = None,
        documents: Tensor | None = None,
    ) -> Tensor:
        return filtered_attention(
            q,
            k,
            v,
            q.new_ones(q.shape[0], q.shape[-2], dtype=torch.bool) if keep is None else keep,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            key_mask=key_mask,
            documents=documents,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return f"scale={self.scale}, window={self.window}, softcap={self.softcap}, backend={self.backend!r}"
