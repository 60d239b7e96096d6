"""Data parallelism over two gloo ranks, one of which keeps nothing, and transformers' Trainer."""

import pytest
import torch
import torch.distributed as dist
from models import build, gradients, oracle_forward, token_losses, tokens

import centrifuge
from centrifuge.ops import _cpu


def one_rank(rank, store):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    ids, stock = tokens(), build()
    keeps = [torch.arange(72).view(3, 24) % 5 < 2, torch.zeros(3, 24, dtype=torch.bool)]
    (token_losses(oracle_forward(stock, keeps[0], input_ids=ids).logits, ids)[keeps[0]].sum() / 2).backward()
    mesh = dist.init_device_mesh("cpu", (2,))
    for kind in ("ddp", "fsdp2"):
        model = wrapped = centrifuge.patch(build())
        if kind == "ddp":
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        else:
            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh)
        for _ in range(2):
            model.zero_grad()
            loss = token_losses(wrapped(ids).logits, ids)[keeps[rank]].sum()
            centrifuge.backward_filter(loss, keeps[rank]).backward()
        got = {name: g if kind == "ddp" else g.full_tensor() for name, g in gradients(model).items()}
        torch.testing.assert_close(got, gradients(stock), rtol=1e-4, atol=1e-4)

    model = centrifuge.patch(build())
    parallelize_module(model.model.layers[0].mlp, mesh, {"up_proj": ColwiseParallel()})
    with pytest.raises(NotImplementedError, match="tensor parallelism"):
        model(ids)
    dist.destroy_process_group()


def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)


def test_trainer_with_accumulation_reports_the_stock_loss(tmp_path, spy):
    from transformers import Trainer, TrainingArguments

    data, backward = [{"input_ids": row, "labels": row} for row in tokens(8)], spy(_cpu, "backward")
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "max_steps": 1}
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[], save_strategy="no", **options)
    stock, patched = (Trainer(m, arguments, train_dataset=data).train() for m in (build(), centrifuge.patch(build())))
    assert patched.training_loss == pytest.approx(stock.training_loss)
    assert [len(call[0]) for call in backward] == [24] * 8
