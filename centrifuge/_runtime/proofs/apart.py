"""Runs a function apart from its caller's state."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def run_apart(function: Callable[[], T], device: torch.device) -> T:
    """Calls it in a new thread, on the caller's stream, and waits for it.

    PyTorch keeps for each thread its grad mode, autocast, checkpoints' hooks, function and dispatch modes, default
    device and compiler. So none of the caller's reaches the function, and none of them sees its ops.
    """
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def call() -> T:
        if stream is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        # The caller may be autograd's own thread for this device, which could not serve a backward while it waits.
        with torch.autograd.set_multithreading_enabled(False):
            return function()

    with ThreadPoolExecutor(1, "centrifuge") as thread:
        return thread.submit(call).result()
