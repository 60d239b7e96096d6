"""Where a forward pass's rows lie."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._training.ops.rows import Rows
from centrifuge._training.ops.visibility import Visibility


class Layout:
    """Maps [batch, seq] to the rows that are computed, and back. The first layer gives it its shape."""

    def __init__(self, backend: str, virtual_tokens: int) -> None:
        self.virtual_tokens = virtual_tokens
        self.shape: tuple[int, ...] = ()
        self.device = torch.device("cpu")
        self.visibility = Visibility()
        self._wanted, self._backends = backend, dict[torch.device, str]()

    def padded(self, x: Any) -> Any:
        """The caller's rows, after the virtual tokens that it does not know of."""
        if not isinstance(x, Tensor) or not x.dim():
            return x
        missing = self.virtual_tokens if x.shape[-1] + self.virtual_tokens == self.shape[1] else 0
        return F.pad(x.detach().to(self.device), (missing, 0))

    def positions(self, device: torch.device) -> Tensor:
        return torch.arange(self.shape[1], device=device).expand(self.shape)

    def virtual(self, device: torch.device) -> Tensor:
        return self.positions(device) < self.virtual_tokens

    def real(self, device: torch.device) -> Tensor:
        mask = self.visibility.key_mask
        return torch.ones(self.shape, dtype=torch.bool, device=device) if mask is None else mask.to(device)

    def starts(self, device: torch.device) -> Tensor:
        """The rows that see no earlier one."""
        first = self.visibility.first
        return self.positions(device) == (0 if first is None else first.to(device))

    def backend(self, device: torch.device) -> str:
        """That moves the rows."""
        if device not in self._backends:
            self._backends[device] = backends.choose(self._wanted, device, torch.float32)
        return self._backends[device]

    def rows(self, keep: Tensor, count: int) -> Rows:
        return Rows(keep, self.backend(keep.device), count)
