"""4-bit weights in modules that accelerate has offloaded."""

from typing import Any

from accelerate.utils import offload_weight
from torch import Tensor, nn

from centrifuge._runtime import private
from centrifuge._runtime.private import parameters_of


def store_of(module: nn.Module) -> tuple[Any, str] | None:
    """Where an offloaded module's tensors wait between calls, and the prefix of their names there."""
    hook = private.device_hook(module)
    hook = next((each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)), None)
    if hook is None:
        return None
    store, prefix = hook.weights_map, ""
    while hasattr(store, "dataset"):
        store, prefix = store.dataset, store.prefix + prefix
    return store, prefix


def keep_dtypes(module: nn.Module) -> None:
    """Older transformers have every tensor on the disk cast to the model's dtype as it is read."""
    store, prefix = store_of(module) or (None, "")
    for name, x in parameters_of(module).items():
        entry = getattr(store, "index", {}).get(prefix + name, {})
        if x is not None and not x.is_floating_point() and "safetensors_file" in entry:
            entry.pop("dtype", None)


def put(module: nn.Module, where: tuple[Any, str], name: str, value: Tensor, like: str) -> None:
    """Offloads a new tensor of a module, to where the one named `like` is."""
    (store, prefix), value = where, value.detach().cpu()
    if prefix + like in getattr(store, "index", ()) and store.save_folder and value.is_floating_point():
        offload_weight(value, prefix + name, store.save_folder, store.index)
        store.state_dict.pop(prefix + name, None)
    else:
        getattr(store, "state_dict", store)[prefix + name] = value
    if prefix + name not in (keys := getattr(store, "all_keys", [prefix + name])):
        keys.append(prefix + name)
    own = parameters_of(module)[name]
    parameters_of(module)[name] = type(own)(own.data.to("meta"), own.requires_grad)
