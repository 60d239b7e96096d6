"""The size below which a step does not gain from dropping rows, as the host's share of it is too large."""

import statistics

import torch

from centrifuge.kernels import _tuning

# Tokens times a layer's weights at which a step with half of its rows dropped takes as long as the stock one. A CPU
# thread's is measured, in fp32. A GPU's is estimated, until it has a tuning table: on an H100, a stock layer does this
# much work in the 2 ms that the host needs for a patched one.
_WORK_PER_THREAD = 8e7
_WORK_PER_MULTIPROCESSOR = 1e9
TOO_SMALL = "size"  # the topic of the warning


def least_work(device: torch.device) -> float:
    if device.type != "cuda":
        return _WORK_PER_THREAD * torch.get_num_threads()
    gpu = torch.cuda.get_device_properties(device)
    estimate = _WORK_PER_MULTIPROCESSOR * gpu.multi_processor_count / (1 if gpu.major in (9, 10) else 2.5)
    return _tuning.setting(device, "training.least_work", estimate)


def too_small(device: torch.device, tokens: int, kept: int, weights: list[int]) -> str | None:
    """The warning for a step that is so. `weights` has each layer's, for one token."""
    if kept == tokens or not any(weights):
        return None
    least = least_work(device) / statistics.fmean(weights)
    if device.type == "cpu":  # there the host's time adds to the kernels', and does not hide behind it
        least *= 0.5 / (1 - kept / tokens)
    if tokens >= least:
        return None
    least = max(int(float(f"{least:.2g}")), tokens + 1)
    return (
        f"Centrifuge expects no gain from a step this small: at {tokens:,} tokens, its Python code takes more time "
        f"than skipping tokens saves. This model should gain from about {least:,} tokens in a forward pass, so use a "
        "larger batch, or train it unpatched."
    )
