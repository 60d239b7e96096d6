"""SpareTrain's first part: a checkpointed layer's output must be the same, bit for bit, when it is recomputed.

Checksums are compared on the device, and the verdicts are read once, before the optimizer.
"""

import functools
import weakref
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import set_checkpoint_early_stop

from centrifuge._runtime import private
from centrifuge._runtime.sharding import has_other_ranks, local
from centrifuge._runtime.swapping import all_swapped, swapped
from centrifuge._training.history import History
from centrifuge._training.layers import checkpoints
from centrifuge._training.layers.survey import Structure
from centrifuge._training.layers.unit import Code, Unit
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.lazy import LazyBatch

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@functools.cache
def _weights(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(width)
    return (torch.randint(2**62, (width,), generator=generator, device="cpu") * 2 + 1).to(device)


def checksums(x: Tensor) -> Tensor:
    """For each row, its words times odd weights, summed modulo 2^64.

    A change in one word always shows. Changes in several cancel with a chance below 2^-31.
    """
    x = torch.atleast_1d(local(x.rows if type(x) is LazyBatch else x).detach()).contiguous()
    words = x.view(_WORDS[4 if x.shape[-1] * x.element_size() % 4 == 0 else x.element_size()])
    return (words * _weights(words.shape[-1], x.device)).sum(-1)


class RecomputationCheck:
    """The checksums and verdicts of one model."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.has_passed = False
        self.is_pending = False
        self.names: list[str] = []
        self.differences: dict[str, Tensor] = {}  # by layer, since the last optimizer step
        self.device = torch.device("cpu")
        wait = weakref.WeakMethod(self.wait)
        handle = register_optimizer_step_pre_hook(lambda *_: (wait() or (lambda: None))())
        weakref.finalize(self, handle.remove)

    def comparing(self, name: str, code: Code) -> Code:
        """Each later call of the result is compared with its first."""
        first: list[list[Tensor]] = []

        @torch.compiler.disable
        def compare(result: Any) -> None:
            outputs = list(tensors_in(result))
            sums = [checksums(x) for x in outputs]
            for x, found, then in zip(outputs, sums, first[0] if first else (), strict=False):
                now = found
                # Around a layer's whole call, a reentrant checkpoint's first output is not packed, and its second is.
                if isinstance(x, LazyBatch) and found.shape != then.shape:
                    now = checksums(x.packing.expand(x.rows.detach()))
                self.differences[name] = self.differences.get(name, False) | (now != then).any()
            first.append(first.pop() if first else sums)

        def call(*args: Any, **kwargs: Any) -> Any:
            compare(result := code(*args, **kwargs))
            return result

        return call

    def _checkpoint(self, name: str, stock: Code, code: Code, /, *args: Any, **kwargs: Any) -> Any:
        with set_checkpoint_early_stop(False):  # or the last op, which gives the output, is not recomputed
            return stock(self.comparing(name, code), *args, **kwargs)

    def _around_compiled(self, unit: Unit, checkpoint: Code, off: tuple[dict[str, Any], str, Any]) -> Code:
        """A checkpoint inside compiled code becomes a part of its backward, where no output is made."""

        def code(*args: Any, **kwargs: Any) -> Any:
            with swapped(*off):
                return unit(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            return checkpoint(functools.partial(code, **kwargs), *args)

        return call

    def during_pass(self, structure: Structure, compiles_all: bool) -> ExitStack:
        """Makes the layers' checkpoints compare, until the result is closed."""
        wrappers = {inner: wrapper for wrapper in structure.checkpoints for inner in checkpoints.unwrapped(wrapper)}
        changes: list[tuple[dict[str, Any], str, Any]] = []
        self.names = []
        unchecked = []
        for unit in structure.layers:
            self.names.append(unit.name)
            if wrapper := wrappers.get(unit.module):
                table = vars(wrapper)
                key = "checkpoint_fn"
                is_compiled = wrapper in unit.chain
                off: Any = table, key, checkpoints.just_call
            elif getattr(unit.module, "gradient_checkpointing", False):
                table = vars(unit.module)
                key = private.CHECKPOINT
                is_compiled = unit.is_compiled or compiles_all
                off = table, "gradient_checkpointing", False
            else:
                unchecked.append(unit.name)
                continue
            if "context_fn" in getattr(table[key], "keywords", ()):
                raise NotImplementedError(
                    "check_recomputation needs each layer recomputed whole, and a selective checkpoint keeps some of "
                    "its results. Checkpoint without a context_fn, or leave check_recomputation out."
                )
            checkpoint = functools.partial(self._checkpoint, unit.name, table[key])
            around = vars(unit.chain[0]), private.CALL, self._around_compiled(unit, checkpoint, off)
            changes += (off, around) if is_compiled else [(table, key, checkpoint)]
        if not changes:
            raise NotImplementedError(
                "check_recomputation compares each layer with its checkpoint's recomputation, and no layer has one. "
                "Turn activation checkpointing on, or wrap the layers in PyTorch's checkpoint_wrapper."
            )
        if unchecked:
            self.history.warn_once(
                f"check_recomputation leaves out the layers with no checkpoint, such as {unchecked[0]}. Checkpoint "
                "every layer to check them all."
            )
        self.is_pending = True
        self.device = next(structure.modules[0].parameters()).device
        return all_swapped(changes)

    def _verdicts(self) -> Tensor:
        """[ranks, layers]: 0 for the same output, 1 for another on a CPU, and else 2 more than the device's index."""
        found = self.differences
        self.differences = {}
        zero = torch.zeros((), dtype=torch.long, device=self.device)
        own = torch.stack(
            [(x * (2 + x.get_device())).to(zero) if (x := found.get(name)) is not None else zero for name in self.names]
        )
        if not has_other_ranks():
            return own[None]
        own = own if dist.get_backend() != "nccl" else own.cuda()
        dist.all_gather(ranks := [torch.empty_like(own) for _ in range(dist.get_world_size())], own)
        return torch.stack(ranks)

    def wait(self) -> None:
        """All ranks raise together, as the faulty one's gradient has reached them all."""
        if not self.is_pending:
            return
        self.is_pending = False
        has_compared = bool(self.differences)
        for rank, verdicts in enumerate(self._verdicts().tolist()):
            for name, verdict in ((name, x) for name, x in zip(self.names, verdicts, strict=True) if x):
                device = "cpu" if verdict == 1 else f"{torch.accelerator.current_accelerator()}:{verdict - 2}"
                what = f"On rank {rank}, on {device}, {name} gave another output when it was recomputed"
                if self.has_passed:
                    raise RuntimeError(
                        f"{what}, so the hardware may be at fault. No weight has changed in this step. Test that "
                        "device, and resume on another."
                    )
                raise NotImplementedError(
                    f"{what}, in the first step. Most likely one of its kernels is not deterministic, and "
                    "check_recomputation cannot tell that from a fault. Call torch.use_deterministic_algorithms(True), "
                    "or leave check_recomputation out."
                )
        self.has_passed |= has_compared
