"""A step that is cut, with flash-linear-attention's kernels. Usage: with_fla.py TYPE DEVICE.

It runs in a process of its own, as transformers takes those kernels for all models once they can be imported.
"""

import copy
import importlib
import inspect
import sys

import torch
from cutting import answers, hybrid
from micro_batches import accumulate
from models import checkpointed, gradients
from triton.runtime.autotuner import Autotuner

import centrifuge
from centrifuge._training.cuts import costs

KERNELS = {
    "qwen3_5_text": ("fla.ops.gated_delta_rule", "chunk_gated_delta_rule", "torch_chunk_gated_delta_rule"),
    "kimi_linear": ("fla.ops.kda", "chunk_kda", "chunk_kimi_delta_attention"),
}
PROMPT = 70  # so the cut is inside a kernel's second chunk


class Index(int):
    """In Triton's interpreter a loop's index is a plain number, and the kernels cast theirs."""

    def to(self, _):
        return self


def fit_for_the_interpreter():
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            module.range = lambda *bounds: [*map(Index, range(*bounds))]


def use_kernel(model, kind):
    """Returns a list that gets, for each of its calls, whether it went on from a state that learns."""
    home, name, fallback = KERNELS[kind]
    kernel, calls = getattr(importlib.import_module(home), name), []
    known = inspect.signature(kernel).parameters

    def call(*args, **kwargs):
        state = kwargs.get("initial_state")
        calls.append(state is not None and state.requires_grad)
        return kernel(*args, **{name: x for name, x in kwargs.items() if name in known})

    setattr(sys.modules[type(model).__module__], fallback, call)
    for module in model.modules():  # where older versions keep it
        if name in vars(module):
            setattr(module, name, call)
    return calls


def main(kind, device):
    Autotuner._bench = lambda *_, **__: [0.0] * 3  # any tile will do, and the interpreter has no timer
    costs.call_cost = lambda *_: 1
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = (
        {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
        if kind == "qwen3_5_text"
        else {"linear_num_heads": 1, "mlp_layer_types": ["dense"] * 2}
    )
    stock = checkpointed(hybrid(kind, **layers, **heads)).to(device)
    for module in stock.modules():  # so that a state lasts, and has a large part in the gradient
        if hasattr(module, "A_log"):
            module.A_log.data.fill_(-4)
    batches = [{name: x.to(device) for name, x in batch.items()} for batch in answers(3, PROMPT, PROMPT + 10)]
    model = centrifuge.patch(copy.deepcopy(stock))
    accumulate(stock, batches)  # on a CPU, with transformers' own PyTorch code
    calls = use_kernel(model, kind)
    if device == "cpu":
        fit_for_the_interpreter()
    steps = accumulate(model, centrifuge.whole_step(batches, model))[1]
    found, wanted = (torch.cat([x.flatten() for x in gradients(each).values()]) for each in (model, stock))
    error = (found - wanted).norm() / wanted.norm()
    print(f"{kind}: the gradient differs by {error:.1e}")
    assert [step.rows["cached"] for step in steps] == [0, PROMPT, 0]
    assert any(calls)
    assert error < (1e-4 if device == "cpu" else 1e-2)


if __name__ == "__main__":
    main(*sys.argv[1:])
