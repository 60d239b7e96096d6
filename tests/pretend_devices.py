"""CPU tensors that claim to lie on one of several devices, and ops that refuse to mix those, as GPUs do."""

from contextlib import contextmanager

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from centrifuge._runtime import private
from centrifuge._training.prefixes import gradients

DEVICES = torch.device("cpu", 1), torch.device("cpu", 2)
_homes = WeakIdKeyDictionary()  # by storage. What PyTorch's own backward makes from nothing has none, and fits anywhere


def _home(x):
    return _homes.get(x.untyped_storage())


class _Placing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        homes = {_home(x) for x in inputs} - {None}
        if func is torch.ops.aten.copy_.default:
            return func(*args, **kwargs)
        if len(homes) > 1:
            raise AssertionError(f"{func} got tensors on {homes}")  # a RuntimeError might be taken for a layer's fault
        out, given = func(*args, **kwargs), {id(x.untyped_storage()) for x in inputs}
        home = kwargs["device"] if kwargs.get("device") in DEVICES else next(iter(homes), None)
        for x in tree_leaves(out):
            if isinstance(x, torch.Tensor) and id(x.untyped_storage()) not in given:
                _homes[x.untyped_storage()] = home
        return out


def _copied(x, device):
    out = x.detach().clone()
    _homes[out.untyped_storage()] = device
    return out


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, device):
        ctx.home = _home(x)
        return _copied(x, device)

    @staticmethod
    def backward(ctx, gradient):
        return _copied(gradient, ctx.home), None


@contextmanager
def two_devices(monkeypatch):
    to, own = torch.Tensor.to, torch.Tensor.device.__get__

    def device(x):
        with torch._C.DisableTorchFunction():
            return _home(x) or own(x)

    def moved(x, *args, **kwargs):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(moved, (x,), x, *args, **kwargs)
        like = next((y for y in args if isinstance(y, torch.Tensor)), None)
        wanted, dtype, *_ = torch._C._nn._parse_to(*args, **{k: v for k, v in kwargs.items() if k != "copy"})
        wanted, x = wanted if like is None else like.device, to(x, dtype or x.dtype, copy=kwargs.get("copy", False))
        return x if wanted in (None, x.device) else _Move.apply(x, wanted if wanted in DEVICES else None)

    @contextmanager
    def outside_other_modes(leave=private.outside_dispatch_modes):
        with leave(), _Placing():
            yield

    def without_memory(kind, shape, make=private.without_memory, **options):
        """PyTorch compares the real device of what is assigned to `.grad`."""
        return make(kind, shape, **options | ({"device": "cpu"} if kind is gradients._Cover else {}))

    with monkeypatch.context() as patches, _Placing():
        patches.setattr(private, "without_memory", without_memory)
        patches.setattr(torch.Tensor, "device", property(device), raising=False)
        patches.setattr(torch.Tensor, "to", moved, raising=False)
        patches.setattr(private, "outside_dispatch_modes", outside_other_modes)
        yield


def split(model, first=DEVICES[0], second=DEVICES[1]):
    """As `device_map="auto"` does: the embedding, a tied head and layer 0 on one device, the rest on another."""
    decoder = model.get_decoder()
    is_tied = model.lm_head.weight is decoder.embed_tokens.weight
    early = decoder.embed_tokens, decoder.layers[0], *[model.lm_head] * is_tied
    for module in (*(x for x in decoder.children() if x is not decoder.layers), *decoder.layers, model.lm_head):
        device = first if module in early else second
        if device in DEVICES:
            _homes.update({x.untyped_storage(): device for x in (*module.parameters(), *module.buffers())})
        add_hook_to_module(module if device in DEVICES else module.to(device), AlignDevicesHook(device))
    return model
