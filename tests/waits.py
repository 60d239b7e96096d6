"""Counts what would make the host wait for a GPU, or copy to it, on a pretended device."""

import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pretend_devices
import torch
from pretend_devices import DEVICES, two_devices
from torch.utils._python_dispatch import TorchDispatchMode

import centrifuge

DEVICE = DEVICES[0]
_PACKAGE = str(Path(centrifuge.__file__).parent)
_WAITING = "_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "isin"


def on_device(x):
    pretend_devices._homes[x.untyped_storage()] = DEVICE
    return x


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.places = Counter()

    def note(self, what):
        """Only for our own code, outside the CPU's kernels."""
        frames = [x for x in traceback.extract_stack() if "/torch/" not in x.filename and "/tests/" not in x.filename]
        caller = Path(frames[-1].filename)
        if str(caller).startswith(_PACKAGE) and not caller.stem.endswith("_cpu"):
            frame = frames[-2] if caller.stem == "transfers" else frames[-1]
            self.places[f"{what} in {Path(frame.filename).stem}.{frame.name}"] += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        indices = [x for x in args[1] if x is not None] if name in ("index", "index_put", "index_put_") else []
        if (name in _WAITING or any(x.dtype == torch.bool for x in indices)) and args[0].device == DEVICE:
            self.note(name)
        if name == "lift_fresh":
            pretend_devices._homes[args[0].untyped_storage()] = torch.device("cpu")  # so that it cannot be mixed in
        return func(*args, **(kwargs or {}))


@contextmanager
def counting(monkeypatch):
    """Yields a `Counter` of the places."""
    with two_devices(monkeypatch), monkeypatch.context() as patches, _Counting() as mode:
        to, tolist, numpy = torch.Tensor.to, torch.Tensor.tolist, torch.Tensor.numpy

        def moved(x, *args, **kwargs):
            y = to(x, *args, **kwargs)
            if y.device != x.device:
                mode.note("upload" if y.device == DEVICE else "download")
            return y

        def listed(x):
            if x.device == DEVICE:
                mode.note("download")
            return tolist(x)

        def as_numpy(x):
            assert x.device != DEVICE
            return numpy(x)

        replaced = {"to": moved, "cpu": lambda x: moved(x, "cpu"), "tolist": listed, "numpy": as_numpy}
        for name, function in replaced.items():
            patches.setattr(torch.Tensor, name, function, raising=False)
        yield mode.places
