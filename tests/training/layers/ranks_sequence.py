"""Sequence parallelism, for `ranks.py`. The ranks form groups of two."""

import copy
import functools
import pickle
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
from micro_batches import completions, own_loss
from models import build, checkpointed, gradients, grouped, token_losses, tokens, without_noise
from peft import LoraConfig, get_peft_model
from tiny import tiny
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from trainers import assert_same_update, trainer_of, turns, update_of

import centrifuge
from centrifuge._training.packing import logits


@functools.cache
def mesh():
    return dist.init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "sp"))


def seed():
    """Each group has other tokens."""
    return 1 + mesh()["dp"].get_local_rank()


def sliced(stock, **options):
    return centrifuge.patch(copy.deepcopy(stock), **{"sequence_parallel": mesh()["sp"]} | options)


def mean_gradient(model):
    found = [g.full_tensor() if isinstance(g, DTensor) else g for g in gradients(model).values()]
    total = torch.cat([g.flatten() for g in found])
    dist.all_reduce(total)
    return total / dist.get_world_size()


def assert_stock(model, stock, batches, loss=own_loss, wrapped=None):
    """Returns the rows that each micro-batch took from the cache."""
    cached = []
    for each in (model, stock):
        each.zero_grad()
    for batch in centrifuge.whole_step(batches, model):
        got, want = loss(wrapped or model, batch), loss(stock, batch)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-6)
        got.backward()
        want.backward()
        cached.append(centrifuge.last_step(model).rows["cached"])
    got, want = mean_gradient(model), mean_gradient(stock)
    assert (got - want).norm() <= 1e-4 * want.norm()
    return cached


def labelled(ids, first=0):
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(ids.shape[1]) < first, -100)}


def layouts():
    """The last three have fewer rows than ranks, one label, and labels in the last rank's rows alone."""
    yield grouped()
    yield labelled(tokens(2, 21, seed()))
    yield labelled(tokens(1, 41, seed())) | {"position_ids": torch.cat((torch.arange(30), torch.arange(11)))[None]}
    yield {"input_ids": tokens(1, 1), "labels": tokens(1, 1), "shift_labels": tokens(1, 1)}
    yield labelled(tokens(1, 33, seed()), first=32)
    yield labelled(tokens(1, 33, seed()), first=25)


def sequence_layouts():
    stock = build()
    for options in ({}, {"fused_head": False, "sequence_parallel": mesh()["sp"].get_group()}):
        model = sliced(stock, **options)
        for batch in layouts():
            assert_stock(model, stock, [batch])
    model.zero_grad()
    centrifuge.patch(model, sequence_parallel=mesh()["sp"], compact=False)
    for each in (model, stock):
        each.zero_grad()
        own_loss(each, grouped()).backward()
    torch.testing.assert_close(mean_gradient(model), mean_gradient(stock), rtol=1e-4, atol=1e-5)
    loss = own_loss(sliced(stock), labelled(tokens(), first=99))
    loss.backward()
    assert loss == 0


def sequence_families():
    """Windows and caps; sinks and experts; latent attention; one KV head, and three for two ranks."""
    three = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}
    capped = {"attn_implementation": "eager"}  # SDPA ignores the cap in transformers 5.10
    for family, shape in (("gemma2", capped), ("gpt_oss", {}), ("deepseek_v3", {}), ("qwen3", three), ("gpt2", {})):
        stock = without_noise(build(family, **shape))
        model = sliced(stock)
        assert_stock(model, stock, [grouped()])
        assert assert_stock(model, stock, completions(4, 41, seed=seed())) == [0, 41, 41, 0]
    stock = build(num_key_value_heads=1)
    assert_stock(sliced(stock), stock, completions(seed=seed()))


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options))


def sequence_cache():
    """With checkpointing, LoRA and a router's loss; and for turns, where a micro-batch has no rows of its own."""
    chat = tokens(1, 90, seed())
    for stock in (checkpointed(build()), with_lora(checkpointed(build()))):
        model = sliced(stock)
        assert assert_stock(model, stock, completions(seed=seed())) == [0, 40, 40, 0]
        assert sum(assert_stock(model, stock, [labelled(chat[:, :n], n - 5) for n in (35, 64, 90)])) >= 35
    stock = checkpointed(build(), reentrant=True)
    assert_stock(sliced(stock), stock, [grouped()])
    stock = without_noise(build("mixtral", output_router_logits=True, router_aux_loss_coef=1.0))
    assert_stock(sliced(stock), stock, [labelled(tokens(2, 21, seed()))])
    assert assert_stock(sliced(stock), stock, completions(seed=seed())) == [0, 40, 40, 0]


def sequence_dropout():
    """The loss's slope along the gradient is its squared norm, if each prefix drew the same in both of its passes."""
    model = sliced(with_lora(build(), lora_dropout=0.3))

    def step():
        model.zero_grad()
        torch.manual_seed(dist.get_rank())
        total = 0
        for batch in centrifuge.whole_step(completions(3, 41), model):
            loss = own_loss(model, batch)
            loss.backward()
            total += loss.detach() / dist.get_world_size()
        dist.all_reduce(total)
        return total

    step()
    gradient, losses = mean_gradient(model), []
    trained = [p for p in model.parameters() if p.requires_grad]
    start = torch.nn.utils.parameters_to_vector(trained)
    for sign in (1, -1):
        torch.nn.utils.vector_to_parameters(start + sign * 3e-3 * gradient / gradient.norm(), trained)
        losses.append(step())
    assert float(losses[0] - losses[1]) / 6e-3 == pytest.approx(float(gradient.norm()), rel=1e-2)


def sequence_own_loss():
    """On the logits, small and large, and on hidden states. And scores with no gradient."""

    def from_logits(model, batch):
        inputs = {name: x for name, x in batch.items() if name != "labels"}
        return token_losses(model(**inputs, use_cache=False).logits, batch["labels"]).square().mean()

    def from_hidden_states(model, batch):
        return model(batch["input_ids"], output_hidden_states=True, use_cache=False).hidden_states[1].square().mean()

    stock = build()
    model = sliced(stock, compact=True)
    with pytest.MonkeyPatch.context() as patches:
        for least in (2**30, 0):
            patches.setattr(logits, "_LEAST_LOGITS", least)
            for batches in ([grouped()], [labelled(tokens(2, 21))], completions(seed=seed())):
                assert_stock(model, stock, batches, from_logits)
    assert_stock(model, stock, [grouped()], from_hidden_states)
    with torch.no_grad():
        torch.testing.assert_close(from_logits(model.eval(), grouped()), from_logits(stock, grouped()))
        if not dist.get_rank():  # generation is each rank's own
            ids = grouped()["input_ids"]
            assert torch.equal(*(each.generate(ids, max_new_tokens=2, do_sample=False) for each in (model, stock)))
    model = sliced(stock)
    output = model(**labelled(tokens()))
    if not dist.get_rank():  # and so are the logits of a pass with labels
        torch.testing.assert_close(output.logits, stock(tokens()).logits, rtol=1e-4, atol=1e-4)


def sequence_ddp_and_fsdp2():
    stock = checkpointed(build())
    model = sliced(stock)
    assert_stock(model, stock, completions(seed=seed()), wrapped=DistributedDataParallel(model))
    model = sliced(stock)
    everyone = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=everyone)
    for prompt in (40, 40 * (seed() == 1)):  # and then only the first group has a prefix to share
        assert_stock(model, stock, completions(4, prompt, seed=seed()))


def sequence_compiled():
    stock = build()
    model = sliced(stock)
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    for batches in ([grouped()], [labelled(tokens(1, 33))], completions(seed=seed())):
        assert_stock(model, stock, batches)


class Peak(TorchDispatchMode):
    """The most bytes that new tensors held at once. The profiler would miss those that gloo's threads free."""

    def __init__(self):
        super().__init__()
        self.held, self.bytes = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = {
            id(x.untyped_storage())
            for x in tree_leaves((args, kwargs))
            if type(x) in (torch.Tensor, torch.nn.Parameter)
        }
        out = func(*args, **(kwargs or {}))
        for memory in (x.untyped_storage() for x in tree_leaves(out) if type(x) is torch.Tensor):
            if id(memory) not in given:
                self.held[id(memory)] = memory.nbytes()
                weakref.finalize(memory, self.held.pop, id(memory), None)
        self.bytes = max(self.bytes, sum(list(self.held.values())))
        return out


def sequence_savings():
    def work(model, batches):
        with FlopCounterMode(display=False) as counter:
            for batch in batches:
                own_loss(model, batch).backward()
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    def peak(model):
        for _ in range(3):
            own_loss(model, labelled(tokens(1, 40))).backward()
        with Peak() as found:
            own_loss(model, labelled(tokens(1, 8192))).backward()
        return found.bytes

    stock = build(num_hidden_layers=4, max_position_embeddings=8192)
    model, batches = sliced(stock), completions(8, 192, 224)
    assert_stock(model, stock, batches)
    ratios = work(model, centrifuge.whole_step(batches, model)) / work(stock, batches), peak(model)
    ratios = ratios[0], ratios[1] / peak(centrifuge.patch(stock))
    print(f"a rank's GEMM work and peak: {ratios}")
    assert ratios[0] <= 0.18
    assert ratios[1] <= 0.6


def sequence_refusals():
    """All ranks raise, and can go on."""
    stock, rank = build(), dist.get_rank()
    model, batch = sliced(stock), labelled(tokens())
    for other in (
        labelled(tokens(seed=rank)),
        labelled(tokens(3, 20 + rank)),
        labelled(tokens(), first=2 + rank),
        labelled(tokens().roll(rank, 0)),
        batch | {"attention_mask": torch.arange(24).expand(3, -1) < 20 + rank},
    ):
        with pytest.raises(RuntimeError, match=r"got different micro-batches\. Give all ranks of a group the same"):
            own_loss(model, other)
    with pytest.raises(RuntimeError, match="different micro-batches in this optimizer step"):
        assert_stock(model, stock, completions(2) + completions(1, seed=5 + rank))
    with pytest.raises(RuntimeError, match="call the model in different ways"):
        model(**batch, output_hidden_states=bool(rank % 2))
    with pytest.raises(NotImplementedError, match="Leave out drop and keep, or sequence_parallel"):
        model(**batch, keep=tokens() > 50)
    with pytest.raises(NotImplementedError, match="Leave out drop and keep, or sequence_parallel"):
        centrifuge.patch(model, 0.5, sequence_parallel=mesh()["sp"])
    with pytest.raises(ValueError, match="one dimension"):
        centrifuge.patch(model, sequence_parallel=mesh())
    with pytest.raises(TypeError, match="must be a process group"):
        centrifuge.patch(model, sequence_parallel=2)
    assert_stock(model, stock, [batch])
    assert_stock(copy.deepcopy(model), stock, [batch])
    own_loss(pickle.loads(pickle.dumps(model)), labelled(tokens(seed=rank)))  # which has no group

    three_heads = build(hidden_size=48, num_attention_heads=3, num_key_value_heads=1)
    for other, cause in (
        (tiny("lfm2"), "Lfm2ForCausalLM over ranks, as it is a hybrid"),
        (three_heads, "this model has 3. Use a group whose size divides that"),
        (build(attention_dropout=0.1), "must see the whole batch"),
    ):
        with pytest.raises(NotImplementedError, match=cause):
            own_loss(sliced(other), batch)


def sequence_trainer():
    """Each sample comes once for each rank, so that all get it."""
    updates, folder = [], sys.argv[1]
    data = [x for x in turns(8) for _ in range(dist.get_world_size())]
    options = {"ddp_backend": "gloo", "per_device_train_batch_size": 1, "max_steps": 2}
    for callbacks in ([], [centrifuge.PatchCallback(sequence_parallel=dist.group.WORLD, verify=True)]):
        trainer = trainer_of("Trainer", folder, build(), data, {"callbacks": callbacks}, **options)
        updates.append(update_of(trainer))
    assert_same_update(*updates[::-1])
