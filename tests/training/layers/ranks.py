"""What each of two ranks runs under torchrun. Usage: ranks.py FOLDER CASE...; a case that passes leaves a file."""

import contextlib
import copy
import inspect
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import ranks_sequence
import torch
import torch.distributed as dist
from faults import Flip
from meddling import BetweenMicroBatches, ClampingByHooks, acting_after_each_backward, clip
from micro_batches import HAS_SHORTCUT, accumulate, completions, own_loss, shortcuts
from models import build, checkpointed, gradients, grouped, oracle_forward, replaying_all, token_losses, tokens
from ranks_cuts import cuts_ddp, cuts_fsdp2, images_ddp, images_fsdp2  # noqa: F401
from ranks_fsdp1 import lora_fsdp1, verifying_fsdp1, whole_step_fsdp1  # noqa: F401
from tiny import tiny
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from trainers import assert_same_update, logged, trainer_of, turns, update_of
from transformers import Trainer

import centrifuge

FOLDER = Path(sys.argv[1])
POSITION = torch.arange(24).expand(3, -1)


def whole(g):
    """torch 2.11's `full_tensor` fails on a strided shard, as of the experts' packed gate and up weights."""
    (placement,) = g.placements
    if not hasattr(placement, "split_factor"):
        return g.full_tensor()
    shards = [torch.empty_like(g.to_local()) for _ in range(2)]
    dist.all_gather(shards, g.to_local().contiguous())
    pieces = zip(*(shard.chunk(placement.split_factor, placement.dim) for shard in shards), strict=True)
    return torch.cat([piece for pair in pieces for piece in pair], placement.dim)


def assert_oracle(model, stock, step, labels, average, ids=None):
    stock.zero_grad()
    logits = oracle_forward(stock, step.keep, input_ids=tokens() if ids is None else ids).logits
    (token_losses(logits, labels) * step.weight).sum().backward()
    want = list(gradients(stock).values())
    for g in want if average else ():
        dist.all_reduce(g.div_(2))
    got = [whole(g) if isinstance(g, DTensor) else g for g in gradients(model).values()]
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def data_parallel(model, wrapped, backward=torch.Tensor.backward):
    """Rank 1 keeps fewer rows than rank 0, then none."""
    stock, rank = build(), dist.get_rank()
    torch.manual_seed(rank)
    for length, select in ((9, "sample"), (0, "sample"), (9, "random"), (0, "random")):
        real = (24, length)[rank] > POSITION
        labels = tokens().masked_fill(~real, -100)
        centrifuge.patch(model, 0.5, select=select).zero_grad()
        backward(wrapped(input_ids=tokens(), attention_mask=real.long(), labels=labels).loss)
        step = centrifuge.last_step(model)
        assert abs(step.keep.sum() - real.sum() / 2) <= 1.5
        assert_oracle(model, stock, step, labels, average=True)


def assert_exact_savings(model, wrapped, stock, average):
    """Under data parallelism, only rank 0 has copies."""
    inputs = grouped()
    if has_none := average and dist.get_rank():
        inputs["input_ids"][:, 0] = torch.arange(3, 7)
    for drop in (0, 0.5):
        centrifuge.patch(model, drop).zero_grad()
        wrapped(**inputs).loss.backward()
        step = centrifuge.last_step(model)
        assert (step.rows["padding"], step.rows["shared"]) == (11, 0 if has_none else 106)
        assert_oracle(model, stock, step, inputs["labels"], average, inputs["input_ids"])


def ddp():
    for options in ({}, {"find_unused_parameters": True}):
        model = centrifuge.patch(build(), 0.5, fused_head=True)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, **options)
        data_parallel(model, wrapped)
        assert_exact_savings(model, wrapped, build(), average=True)


def fsdp2():
    mesh = dist.init_device_mesh("cpu", (2,))
    for own_head, reshard in ((False, False), (False, True), (True, True)):
        model = centrifuge.patch(build(), 0.5)
        if own_head:
            checkpointed(model)
        for module in (*model.model.layers, *[model.lm_head] * own_head, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
        data_parallel(model, model)
        assert_exact_savings(model, model, build(), average=True)
        if not own_head:
            out = model(tokens(), labels=tokens())
            out.loss.backward()
            with pytest.raises(RuntimeError, match="fused_head=False"):
                out.logits.sum()


def hybrid_fsdp2():
    """Both ranks have the same batch, so the mean of their exact gradients is the stock one."""
    stock, inputs = tiny("qwen3_5_text"), grouped()
    model, mesh = centrifuge.patch(copy.deepcopy(stock), 0), dist.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    for each in (model, stock, model, stock):
        each(**inputs, use_cache=False).loss.backward()
    assert centrifuge.last_step(model).rows["shared"] > 100
    got = [whole(g) for g in gradients(model).values()]
    torch.testing.assert_close(got, list(gradients(stock).values()), rtol=1e-3, atol=1e-5)


def probing_fsdp2():
    """At the second step only rank 1's batch is larger than any before. Rank 0 must probe with it, or they hang."""
    stock = build()
    model = sharded_layers(centrifuge.patch(copy.deepcopy(stock)))
    for length in (16, (16, 70)[dist.get_rank()], 16):
        ids = tokens(2, length)
        model.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        assert_oracle(model, stock, centrifuge.last_step(model), ids, average=True, ids=ids)


def qlora(wrap):
    """Against LoRA on the dequantized weights, with all rows and then with the kept ones."""
    from bof4_pairs import qlora_pair

    model, stock = qlora_pair()
    wrapped, labels = wrap(model), tokens().masked_fill(9 + 9 * dist.get_rank() < POSITION, -100)
    wrapped(input_ids=tokens(), labels=labels).loss.backward()
    labelled = torch.nn.functional.pad(labels[:, 1:] >= 0, (0, 1))
    assert_oracle(model, stock, SimpleNamespace(keep=POSITION >= 0, weight=labelled / labelled.sum()), labels, True)
    centrifuge.patch(model, 0.5).zero_grad()
    wrapped(input_ids=tokens(), labels=labels).loss.backward()
    assert_oracle(model, stock, centrifuge.last_step(model), labels, average=True)
    return model


def qlora_ddp():
    qlora(torch.nn.parallel.DistributedDataParallel)


def qlora_fsdp2():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    def shard(model):
        before.update(copy.deepcopy(model.state_dict()))
        frozen = {p for p in model.parameters() if not p.is_floating_point()}
        for module in (*model.get_base_model().model.layers, model):
            fully_shard(module, mesh=mesh, ignored_params=None if shards_integers else frozen)
        return model

    before, mesh, shards_integers = {}, dist.init_device_mesh("cpu", (2,)), torch.__version__ >= "2.13"
    model = qlora(shard)
    torch.testing.assert_close(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), before)
    if shards_integers:
        layer = model.get_base_model().model.layers[0].mlp.up_proj.base_layer
        assert len(layer.codes.to_local()) == layer.out_features // 2
        with pytest.raises(NotImplementedError, match="merge them in one process"):
            model.merge_and_unload()


def experts_fsdp2():
    from bof4_experts import adapted, mixture

    model, mesh = adapted(centrifuge.quantize(mixture("gpt_oss"))), dist.init_device_mesh("cpu", (2,))
    stock, frozen = copy.deepcopy(model), {p for p in model.parameters() if not p.is_floating_point()}
    for module in (*model.get_base_model().model.layers, model):
        fully_shard(module, mesh=mesh, ignored_params=None if torch.__version__ >= "2.13" else frozen)
    for each in (centrifuge.patch(model, 0), stock):
        each(input_ids=tokens(), labels=tokens()).loss.backward()
    got = [whole(g) for g in gradients(model).values()]
    torch.testing.assert_close(got, list(gradients(stock).values()), rtol=1e-3, atol=1e-5)


def in_parallel(folder):
    """Loads a model for tensor parallelism. Early releases of transformers 5 ask for it by `tp_plan`."""
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    if "tp_size" in inspect.signature(DistributedConfig).parameters:
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    return AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")


def quantized_tp():
    folder = FOLDER / "bof4"
    centrifuge.quantize(build()).save_pretrained(folder)
    dist.barrier()
    with pytest.raises(NotImplementedError, match="device_map"):
        in_parallel(folder)


def accelerate_ddp():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), centrifuge.patch(build(), 0.5)
    wrapped = accelerator.prepare(model)
    assert isinstance(wrapped, torch.nn.parallel.DistributedDataParallel)
    data_parallel(model, wrapped, accelerator.backward)


def accelerate_fsdp2():
    """Accelerator picks FSDP on GPUs alone, so this calls the two functions that its `prepare` would."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils.fsdp_utils import fsdp2_apply_ac, fsdp2_prepare_model

    accelerator = Accelerator(cpu=True)
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )
    model = centrifuge.patch(build(), 0.5)
    accelerator.state.fsdp_plugin.set_auto_wrap_policy(model)
    model = fsdp2_prepare_model(accelerator, fsdp2_apply_ac(accelerator, model))
    assert all(isinstance(p, DTensor) for p in model.parameters())
    data_parallel(model, model, accelerator.backward)
    assert_exact_savings(model, model, build(), average=True)


class Traffic(TorchDispatchMode):
    """Counts the elements that go into all-reduces and all-gathers."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if func.namespace == "_c10d_functional" and func.__name__.startswith("all_"):
            self.elements += args[0].numel()
        return func(*args, **(kwargs or {}))


def backward_traffic(model):
    model.zero_grad()
    loss = model(tokens(), labels=tokens()).loss
    with Traffic() as traffic:
        loss.backward()
    return traffic.elements


def tensor_parallel(model, stock):
    dense = backward_traffic(centrifuge.unpatch(model))
    torch.manual_seed(dist.get_rank())
    for select, checkpointing in (("sample", False), ("random", False), ("sample", True)):
        if checkpointing:
            checkpointed(model)
        centrifuge.patch(model, 0.5, select=select)
        for _ in range(2):
            filtered, step = backward_traffic(model), centrifuge.last_step(model)
            assert checkpointing or 0.4 * dense < filtered < 0.53 * dense, (filtered, dense)
            assert_oracle(model, stock, step, tokens(), average=False)
        if select == "sample":
            assert_exact_savings(model, model, stock, average=False)


def parallelize(model, **row_options):
    plan = {f"*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"*.{name}_proj": RowwiseParallel(**row_options) for name in ("o", "down")}
    mesh = dist.init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        for path, style in plan.items():
            owner = layer.self_attn if hasattr(layer.self_attn, path[2:]) else layer.mlp
            parallelize_module(owner, mesh, {path[2:]: style})
    return mesh


def torch_tp():
    stock = build(attention_bias=True)
    model = copy.deepcopy(stock)
    parallelize(model)
    tensor_parallel(model, stock)
    model = centrifuge.patch(copy.deepcopy(stock), 0.5)
    parallelize_module(model, parallelize(model), {"lm_head": ColwiseParallel(output_layouts=Replicate())})
    backward_traffic(model)
    assert_oracle(model, stock, centrifuge.last_step(model), tokens(), average=False)


def split_by_hooks(model, stock):
    """Each rank has plain tensors for its part of the weights, and hooks inside the layers exchange the results."""
    for each in (stock, centrifuge.patch(model)):
        each(**grouped()).loss.backward()
    torch.testing.assert_close(gradients(model), gradients(stock), rtol=1e-4, atol=1e-5)
    assert centrifuge.last_step(model).rows["shared"] == 106
    with pytest.raises(NotImplementedError, match=r"exchanges rows with other ranks|upgrade transformers"):
        centrifuge.patch(model, 0.5)(tokens(), labels=tokens())


def transformers_tp():
    for family in ("llama", "qwen3", "mixtral"):  # Qwen3 hooks the gradients of its norms
        stock = build(family, vocab_size=98, **({"router_jitter_noise": 0.0} if family == "mixtral" else {}))
        stock.save_pretrained(FOLDER / family)
        dist.barrier()
        model = in_parallel(FOLDER / family)
        if not isinstance(model.model.layers[0].self_attn.q_proj.weight, DTensor):  # as transformers 5.10 does it
            split_by_hooks(model.train(), in_parallel(FOLDER / family).train())
        elif any(module._backward_hooks for module in model.modules()):  # as transformers 5.17 does it
            with pytest.raises(NotImplementedError, match=r"q_norm has a module backward hook.*upgrade transformers"):
                centrifuge.patch(model.train(), 0.5)(tokens())
        else:
            tensor_parallel(model.train(), stock)


def own_collectives():
    """As tensor parallelism without DTensor has them. Ranks with other seeds would add up rows of other tokens."""

    class RowParallel(torch.nn.Linear):
        def forward(self, x):
            dist.all_reduce((output := super().forward(x)).detach())
            return output

    model = build()
    model.model.layers[1].mlp.down_proj.__class__ = RowParallel
    centrifuge.patch(model, 0.5)
    with pytest.raises(NotImplementedError, match=r"layers\.1 .*exchanges rows with other ranks"):
        model(tokens(), labels=tokens())


def sequence_parallel():
    model = centrifuge.patch(build(), 0.5)
    parallelize(model, output_layouts=Shard(1))
    with pytest.raises(NotImplementedError, match="sends them to other ranks"):
        model(tokens())


def fsdp1():
    """Exact, with a wrapper for each layer, and also one for each linear, as PEFT's policy has for its adapters."""
    stock, inputs = build(), grouped()
    inputs["input_ids"][:, 0] = torch.arange(3, 7) if dist.get_rank() else 3
    stock(**inputs).loss.backward()
    for p in stock.parameters():
        dist.all_reduce(p.grad.div_(2))
        p.data -= p.grad
    for original, kinds in ((False, ()), (True, ()), (True, (torch.nn.Linear,))):
        model = checkpointed(build()) if original else build()
        policy = ModuleWrapPolicy({type(model.model.layers[0]), *kinds})
        wrapped = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=original
        )
        centrifuge.patch(wrapped)(**inputs).loss.backward()
        torch.optim.SGD(wrapped.parameters(), 1).step()
        rows = centrifuge.last_step(wrapped).rows
        assert (rows["padding"], rows["shared"]) == (11, 0 if dist.get_rank() else 106)
        with FullyShardedDataParallel.summon_full_params(wrapped):
            torch.testing.assert_close(list(model.parameters()), list(stock.parameters()), rtol=1e-4, atol=1e-5)
        for attempt in (lambda m: centrifuge.patch(m, 0.5), lambda m: m(tokens(), keep=POSITION > 3)):
            with pytest.raises(NotImplementedError, match=r"FSDP1.*drop at 0.*fully_shard"):
                attempt(wrapped)


def assert_whole_step(model, wrapped, waiting=contextlib.nullcontext):
    """Rank 1 has a prefix in its first two micro-batches alone, and then in none."""
    stock, rank = build(), dist.get_rank()
    for step in range(3):
        batches = completions(seed=step) if not rank else completions(2, 40 * (step < 2), seed=5) + completions(2, 0)
        for each in (model, stock):
            each.zero_grad()
        accumulate(stock, batches)
        cached = []
        for turn, batch in enumerate(centrifuge.whole_step(batches, model)):
            with waiting() if turn < 3 else contextlib.nullcontext():
                own_loss(wrapped, batch).backward()
            cached.append(centrifuge.last_step(model).rows["cached"])
        want = list(gradients(stock).values())
        for g in want:
            dist.all_reduce(g.div_(2))
        got = [whole(g) if isinstance(g, DTensor) else g for g in gradients(model).values()]
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert cached == [0, 40 * (not rank), 40 * (not rank), 0]


def whole_step_ddp():
    model = centrifuge.patch(build())
    assert_whole_step(model, torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True))
    for finds_unused in (False, True):
        model = centrifuge.patch(checkpointed(build()))
        wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=finds_unused)
        with shortcuts() as taken:
            assert_whole_step(model, wrapped, wrapped.no_sync)
        assert bool(taken) == HAS_SHORTCUT
    wrapped = torch.nn.parallel.DistributedDataParallel(model := centrifuge.patch(build()))
    for waiting in (wrapped.no_sync, contextlib.nullcontext):
        assert_whole_step(model, wrapped, waiting)
    stock, batches = build(), completions(seed=dist.get_rank())
    model.zero_grad()
    with warnings.catch_warnings(action="ignore"):  # only rank 0's last micro-batch is not the one that was planned
        for turn, batch in enumerate(centrifuge.whole_step(batches, model)):
            batch = completions(seed=7)[0] if (turn, dist.get_rank()) == (3, 0) else batch
            own_loss(stock, batch).backward()
            with wrapped.no_sync() if turn < 3 else contextlib.nullcontext():
                own_loss(wrapped, batch).backward()
    for p, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        dist.all_reduce(theirs.grad.div_(2))
        torch.testing.assert_close(p.grad, theirs.grad, rtol=1e-4, atol=1e-5)


def no_backward_alone_under_zero():
    """ZeRO-1 and 2 reduce inside each backward. To make up for a last micro-batch, a rank would run one more."""
    model = centrifuge.patch(build())
    deepspeed = SimpleNamespace(comm=SimpleNamespace(is_initialized=lambda: True))
    with pytest.MonkeyPatch.context() as patches:
        turns = centrifuge.whole_step(completions(2), model)
        own_loss(model, next(turns)).backward()
        next(turns)
        patches.setitem(sys.modules, "deepspeed", deepspeed)
        with pytest.raises(RuntimeError, match="One rank of a sharded model cannot make up for that alone"):
            own_loss(model, completions(seed=7)[0])


def gathering_ahead_fsdp2():
    """While one layer fills the cache, the next one's weights are on their way, and none is gathered twice."""
    model, events = sharded_layers(centrifuge.patch(build())), []
    assert_whole_step(model, model)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            events.extend(x for x in ("allgather", "aten.silu") if x in str(func))
            return func(*args, **(kwargs or {}))

    model.zero_grad()
    for turn, batch in enumerate(centrifuge.whole_step(completions(), model)):
        with nullcontext() if turn else Watching():
            loss = own_loss(model, batch)
        loss.backward()
    assert events[-6:] == ["allgather"] * 2 + ["aten.silu"] * 4, events


def whole_step_fsdp2():
    @contextlib.contextmanager
    def no_sync():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    mesh = dist.init_device_mesh("cpu", (2,))
    for drop, reshard in ((0, True), (0, False), (replaying_all(), True)):
        model = centrifuge.patch(checkpointed(build()) if reshard else build(), drop)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
        with shortcuts() as taken:
            assert_whole_step(model, model, contextlib.nullcontext if reshard else no_sync)
        assert bool(taken) == (HAS_SHORTCUT and reshard and not drop)
    model.zero_grad()
    for batch in centrifuge.whole_step(completions(), model):
        own_loss(model, batch).backward()
        break
    with pytest.raises(RuntimeError, match="gradient is incomplete"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)


def meddling_trainers():
    """Only one rank has the hooks, as with a logger's. No rank may then move a micro-batch, or wait for the other."""
    for way in ("hooks", "callback", "subclass", "nothing"):
        updates = []
        for callbacks in ([], [centrifuge.PatchCallback(verify=True)]):
            callbacks += [ClampingByHooks("before")] * (way == "hooks" and not dist.get_rank())
            callbacks += [BetweenMicroBatches(clip)] * (way == "callback")
            parts = {
                "callbacks": callbacks,
                "kind": acting_after_each_backward(Trainer, clip) if way == "subclass" else Trainer,
            }
            with warnings.catch_warnings(action="ignore"):
                updates.append(
                    update_of(trainer_of("Trainer", FOLDER / way, build(), turns(4), parts, ddp_backend="gloo"))
                )
        assert_same_update(*updates[::-1])


def whole_step_trainers():
    """Accelerate deals each conversation's turns out to both ranks, and they come together again."""
    for kind, options in (("Trainer", {}), ("SFT", {}), ("GRPO", {}), ("KTO", {})):
        trainers, updates = [], []
        for model in (build(), centrifuge.patch(build())):
            trainers.append(trainer_of(kind, FOLDER / kind, model, turns(4), ddp_backend="gloo", **options))
            updates.append(update_of(trainers[-1]))
        assert_same_update(*updates[::-1])
        assert min(logged(trainers[1], "rows/cached")) >= (0.18 if kind == "KTO" else 0.28)


def recomputation():
    """A fault on one rank stops both."""
    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded_layers):
        model = centrifuge.patch(checkpointed(build()), check_recomputation=True)
        wrapped, flip = wrap(model), Flip(model.model.layers[1].mlp.down_proj)
        optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
        for is_faulty in (False, False, True):
            loss = wrapped(**grouped(), use_cache=False).loss
            flip.countdown = 1 if is_faulty and dist.get_rank() == 1 else None
            loss.backward()
            with pytest.raises(RuntimeError, match=r"rank 1, on cpu, model.layers.1 ") if is_faulty else nullcontext():
                optimizer.step()


def sharded_layers(model):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in map((vars(ranks_sequence) | globals()).get, sys.argv[2:]):
        case()
        (FOLDER / f"{case.__name__}.{dist.get_rank()}.passed").touch()
    dist.destroy_process_group()
