"""The state of PyTorch's random generators, for code that must tell whether a call drew numbers, or undo that."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class RandomState(NamedTuple):
    """Of the CPU's generator, and of the device's if it has one."""

    device: torch.device
    of_cpu: Tensor
    of_gpu: Tensor | None

    @classmethod
    def of(cls, device: torch.device) -> Self:
        of_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        return cls(device, torch.get_rng_state(), of_gpu)

    def has_moved(self) -> bool:
        """Whether any number has been drawn since."""
        if not torch.equal(self.of_cpu, torch.get_rng_state()):
            return True
        return self.of_gpu is not None and not torch.equal(self.of_gpu, torch.cuda.get_rng_state(self.device))

    def restore(self) -> None:
        torch.set_rng_state(self.of_cpu)
        if self.of_gpu is not None:
            torch.cuda.set_rng_state(self.of_gpu, self.device)

    def as_bytes(self) -> bytes:
        """The state of the generator that the device draws from."""
        state = self.of_cpu if self.of_gpu is None else self.of_gpu
        return state.numpy().tobytes()
