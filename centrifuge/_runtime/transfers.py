"""Moves several small tensors between the host and a device at once. Each separate move makes the host wait."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

HOST = torch.device("cpu")


def _as_bytes(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the host, after one wait for each device."""
    found = list(tensors)
    for device in {x.device for x in tensors} - {HOST}:
        places = [i for i, x in enumerate(tensors) if x.device == device]
        arrived = torch.cat([_as_bytes(tensors[i]) for i in places]).cpu()
        for i, part in zip(places, arrived.split([tensors[i].nbytes for i in places]), strict=True):
            found[i] = part.clone().view(tensors[i].dtype).view(tensors[i].shape)
    return found


def upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Arrays of whole numbers on the device, as int64, after one copy."""
    joined = numpy.concatenate([numpy.arange(0), *(x.ravel() for x in arrays)])
    parts = torch.from_numpy(joined).to(device).split([x.size for x in arrays])
    return [part.view(x.shape) for part, x in zip(parts, arrays, strict=True)]


class Numbers:
    """Results on a device that the host will need. `read` waits for them, unless `fetch` has brought them over."""

    def __init__(self, *scalars: Tensor) -> None:
        self.tensor = torch.stack([x.to(scalars[0].device) for x in scalars])

    def read(self) -> list[Any]:
        fetch(self)
        return self.tensor.tolist()


def fetch(*wanted: Numbers | None) -> None:
    """Brings them all over in one wait."""
    given = [each for each in wanted if each is not None]
    for each, arrived in zip(given, download([each.tensor for each in given]), strict=True):
        each.tensor = arrived
