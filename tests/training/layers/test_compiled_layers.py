"""`torch.compile` gets whole layers, with tree attention as one op."""

import copy

import pytest
import torch
from backends import relative_error, results
from micro_batches import completions
from models import build, checkpointed, grouped, step_error, tokens, without_noise
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parameters_to_vector

import centrifuge
from centrifuge import nn, ops

TREE = torch.ops.centrifuge._tree_attention.default


@pytest.fixture
def graphs():
    """A back end that lists the ops of each forward graph."""
    torch.compiler.reset()

    def backend(graph, inputs):
        return aot_autograd(fw_compiler=note, bw_compiler=lambda graph, _: graph)(graph, inputs)

    def note(graph, _):
        backend.seen.append([node.target for node in graph.graph.nodes])
        return graph

    backend.seen = []
    # The stock layers need it too, in a checkpoint: the package `kernels` sets a variable around attention.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        yield backend
    torch.compiler.reset()


def compile_layers(model, way, backend):
    layers = model.get_decoder().layers
    for i, layer in enumerate(layers):
        if way == "in place":
            layer.compile(backend=backend, fullgraph=True)
        elif way != "the model":
            layer = checkpoint_wrapper(layer) if way == "around a checkpoint" else layer
            layers[i] = torch.compile(layer, backend=backend, fullgraph=True)
    return torch.compile(model, backend=backend) if way == "the model" else model


def tree(seed):
    ids = tokens(3 + seed % 3, 44 + 3 * seed, seed)
    ids[:, : 33 + seed] = ids[0, : 33 + seed].clone()
    real = torch.arange(ids.shape[1]) < ids.shape[1] - torch.arange(len(ids))[:, None]
    return {"input_ids": ids, "attention_mask": real, "labels": ids.masked_fill(~real, -100), "use_cache": False}


def assert_stock(compiled, model, stock, inputs):
    for each in (compiled, stock):
        each.zero_grad()
        each(**inputs).loss.backward()
    assert relative_error(*(torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, stock))) < 1e-4
    assert centrifuge.last_step(model).rows["shared"] > 60


@pytest.mark.parametrize("way", ["in place", "wrapped", "around a checkpoint", "the model"])
@pytest.mark.parametrize(("family", "checkpointing"), [("llama", False), ("llama", True), ("gemma2", False)])
@pytest.mark.rare(when=lambda way, family, checkpointing: (family != "llama" or checkpointing) and way != "in place")
def test_other_lengths_and_trees_compile_nothing_new(way, family, checkpointing, graphs):
    stock = build(family, attn_implementation="eager" if family == "gemma2" else "sdpa")
    model = centrifuge.patch(checkpointed(copy.deepcopy(stock)) if checkpointing else copy.deepcopy(stock))
    compiled, counts = compile_layers(model, way, graphs), []
    for seed in range(5):
        assert_stock(compiled, model, stock, tree(seed))
        counts.append(len(graphs.seen))
    assert counts[2] == counts[-1]
    whole = [graph for graph in graphs.seen if TREE in graph]
    assert 1 <= len(whole) <= 4
    assert all(graph.count(torch.ops.aten.mm.default) == 7 for graph in whole)


def test_compiling_before_the_patch_and_filtering_a_compiled_layer(graphs):
    stock = build()
    model = centrifuge.patch(compile_layers(copy.deepcopy(stock), "in place", graphs))
    assert_stock(model, model, stock, tree(0))
    assert step_error(centrifuge.patch(model, 0.5), stock, **grouped()) < 1e-4
    count = len(graphs.seen)
    centrifuge.unpatch(model)(tokens(), use_cache=False)
    assert len(graphs.seen) == count + 1  # it is still compiled


def test_after_a_packed_step_evaluation_still_compiles_whole(graphs):
    model, stock = centrifuge.patch(build()), build().eval()
    model(**grouped()).loss.backward()
    with torch.no_grad():
        got = torch.compile(model.eval(), backend=graphs, fullgraph=True)(tokens(), use_cache=False).logits
        torch.testing.assert_close(got, stock(tokens()).logits)


def test_a_trainer_compiles_the_layers(graphs, tmp_path):
    from transformers import Trainer, TrainingArguments

    torch._dynamo.register_backend(graphs, name := f"noting{id(graphs)}")
    stock, data = build(), [{name: x[i] for name, x in grouped().items()} for i in range(4)]
    model = centrifuge.patch(copy.deepcopy(stock))
    for each in (model, stock):
        options = {"max_steps": 2, "use_cpu": True, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no"}
        trainer = Trainer(each, TrainingArguments(tmp_path, **options, torch_compile=each is model), train_dataset=data)
        if each is model:
            plugin = trainer.accelerator.state.dynamo_plugin
            plugin.to_kwargs = lambda: {"backend": name}  # accelerate knows only PyTorch's own names
        trainer.train()
    assert any(TREE in graph for graph in graphs.seen)
    assert relative_error(*(parameters_to_vector(each.parameters()) for each in (model, stock))) < 1e-5


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_fifty_steps_in_bf16_stay_as_near_to_fp32_as_stock_does(backend, graphs):
    start = without_noise(build(num_hidden_layers=1))
    model = centrifuge.patch(copy.deepcopy(start))
    models, losses = (
        [compile_layers(model, "in place", backend) if backend else model, *map(copy.deepcopy, [start] * 2)],
        [],
    )
    for each in models:
        optimizer = torch.optim.SGD(each.parameters(), 0.01, momentum=0.9)
        for seed in range(50):
            with torch.autocast("cpu", enabled=each is not models[2]):
                losses.append(each(**tree(seed % 2)).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    moves = [parameters_to_vector(each.parameters()) - parameters_to_vector(start.parameters()) for each in models]
    for ours, stock, exact in (moves, torch.stack(losses).view(3, 50)):
        assert relative_error(ours, exact) < 2 * relative_error(stock, exact) < 0.1


def test_the_op_passes_pytorchs_checks():
    q, k = (torch.randn(5, heads, 8, requires_grad=True) for heads in (2, 1))
    bounds, ends = torch.tensor([[0] * 5, [1, 2, 3, 4, 5]]).int(), torch.tensor([5, 5, 4, 4, 5]).int()
    assert set(torch.library.opcheck(TREE, (q, k, k, None, bounds, ends, 0.3, 2.0, "auto")).values()) == {"SUCCESS"}


def test_the_filtered_ops_and_modules_compile_whole(graphs):
    linear, attention, keep = nn.FilteredLinear(8, 8), nn.FilteredAttention(window=5), torch.rand(2, 12) < 0.5

    def block(x):
        q = linear(ops.filtered_linear(x, linear.weight, None, keep=keep), keep=keep)[:, None]
        return attention(q, q, q, keep=keep) + ops.filtered_attention(q, q, q, keep)

    x, dout = torch.randn(2, 12, 8), torch.randn(2, 1, 12, 8)
    compiled = torch.compile(block, backend=graphs, fullgraph=True)
    torch.testing.assert_close(results(compiled, [x], dout), results(block, [x], dout))
    assert len(graphs.seen) == 1


@pytest.mark.parametrize("way", ["in place", "around a checkpoint", "the model"])
@pytest.mark.rare(when=lambda way: way == "the model")
def test_cached_prefixes_compile_nothing_after_two_steps(way, graphs):
    stock = build()
    model = centrifuge.patch(copy.deepcopy(stock))
    compiled, counts = compile_layers(model, way, graphs), []
    for step in range(4):
        batches = completions(3, 35 + step, 44 + 3 * step, step)
        for each in (model, stock):
            each.zero_grad()
        for batch in centrifuge.whole_step(batches, compiled):
            for each in (compiled, stock):
                each(**batch, use_cache=False).loss.backward()
            counts.append((len(graphs.seen), centrifuge.last_step(model).rows["cached"]))
        assert relative_error(*(torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, stock))) < 1e-4
    assert counts[-3:] == [(counts[5][0], rows) for rows in (0, 38, 0)]
    assert 1 <= sum(TREE in graph for graph in graphs.seen) <= 4
