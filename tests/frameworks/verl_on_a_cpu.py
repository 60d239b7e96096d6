"""verl has no platform for a CPU. Importing this gives it one; Ray's workers do so by VERL_USE_EXTERNAL_MODULES."""

import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class CPU(PlatformCUDA):
    device_name, device_module = "cpu", torch.cpu

    def current_device(self):
        return "cpu"

    def empty_cache(self):
        pass


set_platform(CPU())
torch.cpu.empty_cache = lambda: None
for name in ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"):
    setattr(torch.cpu, name, lambda: 0)
_init_utils._check_module_states_for_sync_module_states = lambda *_: None  # FSDP1 expects a GPU for its broadcast

# verl registers its own engine for GPUs alone. Its engines read the platform as they are imported.
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead  # noqa: E402

EngineRegistry.register("language_model", ["fsdp", "fsdp2"], "cpu")(FSDPEngineWithLMHead)
