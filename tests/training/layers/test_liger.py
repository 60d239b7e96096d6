"""Liger's kernels on packed rows and inside the replay: on a GPU, or else in Triton's interpreter."""

import copy
import importlib

import numpy
import pytest
import torch
from backends import ON_GPU, TRITON, device_of, relative_error
from models import build, checkpointed, grouped, step_error, tokens

import centrifuge
from centrifuge._training.ops.passes import Attention


def complete_the_interpreter(rms_norm, monkeypatch):
    """It lacks libdevice, and leaves float arguments as Python's."""
    from triton import language as tl
    from triton.runtime import interpreter

    def convert(x, stock=interpreter._implicit_cvt):
        handle = interpreter.TensorHandle(numpy.array([x], numpy.float32), tl.float32) if type(x) is float else None
        return stock(x) if handle is None else tl.tensor(handle, tl.float32)

    monkeypatch.setattr(interpreter, "_implicit_cvt", convert)
    monkeypatch.setattr(rms_norm, "rsqrt", lambda x: tl.rsqrt(x))


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("case", ["sample", "random", "checkpointing"])
@pytest.mark.rare(when=lambda family, case: (family, case) != ("llama", "sample"))
def test_liger_layers(backend, family, case, spy, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    from liger_kernel.ops import rms_norm, rope, swiglu

    if not ON_GPU:
        complete_the_interpreter(rms_norm, monkeypatch)
    stock, ids = build(family).to(device_of(backend)), tokens(2, 10).to(device_of(backend))
    model = centrifuge.patch(
        copy.deepcopy(stock), 0.5, select="random" if case == "random" else "sample", compact=False
    )
    if case == "checkpointing":
        checkpointed(model)
    # Liger replaces names in transformers' module, which the oracle must not see.
    home = vars(importlib.import_module(type(stock).__module__))
    before = dict(home)
    try:
        getattr(liger, f"apply_liger_kernel_to_{family}")(model=model, fused_linear_cross_entropy=False)
        ligers = dict(home)
    finally:
        home.update(before)
    stock.register_forward_pre_hook(lambda *_: home.update(before))
    model.register_forward_pre_hook(lambda *_: home.update(ligers))
    kernels = [spy(m, f"{name}_backward") for m, name in ((rms_norm, "rms_norm"), (rope, "rope"), (swiglu, "swiglu"))]
    attention = spy(Attention, "backward")
    try:
        for _ in range(2):  # RoPE writes over the projections' outputs, which the first step finds out
            assert step_error(model, stock, ids, input_ids=ids) < 1e-4
    finally:
        home.update(before)
    assert [call[2].count for call in attention] == [10] * 4
    assert kernels[1][-1][0].shape[2] == kernels[2][-1][2].shape[1] == 10
    assert kernels[0]


@pytest.mark.parametrize("backend", [TRITON])
def test_a_trainer_with_use_liger_kernel_as_it_comes(backend, spy, monkeypatch, tmp_path):
    """That includes its fused loss."""
    pytest.importorskip("liger_kernel.transformers")
    from liger_kernel.ops import fused_linear_cross_entropy, rms_norm, swiglu
    from transformers import Trainer, TrainingArguments
    from transformers.models.llama import modeling_llama

    if not ON_GPU:
        complete_the_interpreter(rms_norm, monkeypatch)
    for name, x in list(vars(modeling_llama).items()):  # which Liger replaces
        monkeypatch.setattr(modeling_llama, name, x)
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", modeling_llama.LlamaForCausalLM.forward)
    start, changes = build(num_hidden_layers=1), []
    data = [{name: x[i, :46] for name, x in grouped().items()} for i in range(2)]
    rows, losses = spy(swiglu, "swiglu_backward"), spy(fused_linear_cross_entropy, "fused_linear_cross_entropy_forward")
    for ligers in (False, True):
        model = centrifuge.patch(copy.deepcopy(start)) if ligers else copy.deepcopy(start)
        options = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "use_cpu": not ON_GPU, "save_strategy": "no"}
        Trainer(model, TrainingArguments(tmp_path, **options, use_liger_kernel=ligers), train_dataset=data).train()
        changes.append(
            torch.cat([(a.cpu() - b).flatten() for a, b in zip(model.parameters(), start.parameters(), strict=True)])
        )
    assert relative_error(*changes) < 1e-4
    assert (rows[-1][2].shape[:2], len(losses)) == ((1, 56), 1)
