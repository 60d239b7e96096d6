"""verl's real FSDP engines, batching and PPO loss, on two ranks over gloo, and its workers under a local Ray.

The ranks and Ray's driver run this file.
"""

import functools
import json
import os
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from backends import relative_error
from models import build
from stacks import ROOT, TORCHRUN, needs, prepare, run
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from centrifuge.cli._shared.machine import peak_memory

needs("verl")
PLUGIN = "centrifuge.plugins.verl"
THE_LINE = f"actor_rollout_ref.model.external_lib={PLUGIN}"
TWO_RANKS = "actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size=2"
GROUPS, SIZE, PROMPT, RESPONSE = 4, 8, 96, 16
WIDE = 2**15  # a vocabulary whose logits outweigh all else


def configs(plugin, strategy, lora_rank=0, size=1, is_fused=False, path="model"):
    """Of the model, the engine, the optimizer and the checkpoints. `size` is that of sequence parallelism."""
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig

    model = HFModelConfig(
        path=path,
        external_lib=plugin,
        override_config={"attn_implementation": "sdpa"},
        lora_rank=lora_rank,
        use_fused_kernels=is_fused,
        fused_kernel_options={"impl_backend": "torch"},
    )
    fsdp = FSDPEngineConfig(
        strategy=strategy,
        use_torch_compile=False,
        mixed_precision={"param_dtype": "fp32", "reduce_dtype": "fp32"},
        dtype="float32",
        ulysses_sequence_parallel_size=size,
    )
    optimizer = FSDPOptimizerConfig(lr=0.1, optimizer="SGD", total_training_steps=10)
    return model, fsdp, optimizer, CheckpointConfig(save_contents=["model"])


def engine_of(plugin, strategy, *arguments, **options):
    from verl.workers.engine import EngineRegistry
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

    torch.manual_seed(0)
    given = configs(plugin, strategy, *arguments, **options)
    engine = (EngineRegistry.get_engine_cls("language_model", strategy) if plugin else FSDPEngineWithLMHead)(*given)
    engine.initialize()
    return engine


def samples(seed, ranks=2, prompt=PROMPT, **settings):
    """This rank's, as the driver's `balance_batch` deals them to so many."""
    from verl.utils import tensordict_utils
    from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

    torch.manual_seed(seed)
    prompts = [x for x in torch.randint(256, (GROUPS, prompt)) for _ in range(SIZE)]
    responses = [torch.randint(256, (RESPONSE + i % 5 - 2,)) for i in range(GROUPS * SIZE)]
    ids = list(map(torch.cat, zip(prompts, responses, strict=True)))
    columns = {"input_ids": ids, "position_ids": [torch.arange(len(x)) for x in ids]}
    columns |= {"prompts": prompts, "responses": responses, "response_mask": list(map(torch.ones_like, responses))}
    columns["loss_mask"] = columns["response_mask"]
    columns["old_log_probs"] = [torch.randn(len(x)) / 9 - 5.6 for x in responses]
    idle = settings.pop("idle_groups", 0) * SIZE
    columns["advantages"] = [(torch.randn(()) * (i >= idle)).expand(len(x)) for i, x in enumerate(responses)]
    work = calculate_workload(torch.tensor(list(map(len, ids))))
    own = get_seqlen_balanced_partitions(work.tolist(), ranks, equal_size=True)[dist.get_rank() if ranks > 1 else 0]
    own.sort(key=lambda i: (work[i], i))
    own = own[::2] + own[1::2][::-1]
    nested = {
        name: torch.nested.as_nested_tensor([x[i] for i in own], layout=torch.jagged) for name, x in columns.items()
    }
    common = {"temperature": 1.0, "global_batch_size": GROUPS * SIZE, "use_remove_padding": True}
    if settings.pop("has_temperatures", False):
        nested["temperature"] = 0.5 + torch.tensor(own) % 3 / 4
        del common["temperature"]
    return tensordict_utils.get_tensordict(nested, common | settings)


def ppo(loss):
    from verl.workers.config import ActorConfig, PolicyLossConfig
    from verl.workers.utils.losses import ppo_loss

    config = ActorConfig(
        strategy="fsdp2",
        rollout_n=SIZE,
        use_dynamic_bsz=True,
        policy_loss=PolicyLossConfig(loss_mode=loss.mode),
        loss_agg_mode=loss.aggregation,
        entropy_coeff=loss.entropy,
    )
    return functools.partial(ppo_loss, config=config)


class Gemms(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.mm.default:
            self.operations += out.numel() * len(args[1])
        return out


def results_of(engine, settings, loss, scored_ranks):
    def weights():
        """This rank's shards."""
        shards = [p.to_local() if isinstance(p, DTensor) else p for p in engine.module.parameters()]
        return torch.cat([x.detach().flatten() for x in shards])

    start = weights()
    for step in range(2):
        with engine.eval_mode():
            scores = engine.infer_batch(samples(step, scored_ranks, **settings))["model_output"]["log_probs"]
        with engine.train_mode(), Gemms() as counter:
            data = samples(step, engine.get_data_parallel_size(), **settings)
            metrics = engine.train_batch(data, ppo(loss))["metrics"]
    dist.all_reduce(work := torch.tensor(counter.operations))
    return weights() - start, [x[:-1] for x in scores.unbind()], work.item(), metrics


class Loss(NamedTuple):
    mode: str = "vanilla"
    aggregation: str = "token-mean"
    entropy: float = 0


class Case(NamedTuple):
    settings: dict
    loss: Loss = Loss()
    strategy: str = "fsdp2"
    lora_rank: int = 0
    moves_samples: bool = True
    size: int = 1  # of sequence parallelism
    is_fused: bool = False


def fixed(size):
    return {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": size}


def dynamic(tokens):
    return {"use_dynamic_bsz": True, "max_token_len_per_gpu": tokens}


CASES = {
    "one sample a micro-batch": Case(fixed(1)),
    "four samples": Case(fixed(4)),
    "dynamic": Case(dynamic(16384)),
    "dynamic and small": Case(dynamic(400)),
    "padded": Case(fixed(2) | {"use_remove_padding": False}),
    "a loss by micro-batch": Case(fixed(4), Loss(mode="kl_cov"), moves_samples=False),
    "a loss over the longest": Case(fixed(4), Loss(aggregation="seq-mean-token-sum-norm"), moves_samples=False),
    "groups with no advantage": Case(fixed(2) | {"idle_groups": 2}),
    "FSDP1 with those": Case(fixed(2) | {"idle_groups": 2}, strategy="fsdp"),
    "FSDP1": Case(fixed(1), strategy="fsdp"),
    "FSDP1 with LoRA": Case(dynamic(16384), strategy="fsdp", lora_rank=4),
    "entropy and temperatures": Case(
        fixed(4) | {"calculate_entropy": True, "has_temperatures": True}, Loss(entropy=0.1)
    ),
    "sequence parallel": Case(fixed(1), size=2),
    "sequence parallel and dynamic": Case(dynamic(200) | {"calculate_entropy": True}, Loss(entropy=0.1), size=2),
    "sequence parallel with no advantage": Case(fixed(2) | {"idle_groups": 2}, size=2),
    "sequence parallel, FSDP1 and LoRA": Case(fixed(4), strategy="fsdp", lora_rank=4, size=2),
    # These come last, as verl changes the model's class for them. Under FSDP2 they fail with no plugin too.
    "fused kernels": Case(fixed(4) | {"use_fused_kernels": True}, strategy="fsdp", is_fused=True),
    "sequence parallel with those": Case(
        fixed(4) | {"use_fused_kernels": True}, strategy="fsdp", size=2, is_fused=True
    ),
}


class InPlaceLogProbs(torch.autograd.Function):
    """As flash-attn's cross-entropy, which verl takes on a GPU, it turns the logits into their gradient."""

    @staticmethod
    def forward(ctx, logits, labels):
        lse = torch.stack([row.logsumexp(0) for row in logits])
        ctx.save_for_backward(logits, labels[:, None], lse[:, None])
        return logits.gather(1, labels[:, None])[:, 0] - lse

    @staticmethod
    def backward(ctx, gradient):
        logits, labels, lse = ctx.saved_tensors
        return logits.data.sub_(lse).exp_().neg_().scatter_add_(1, labels, lse.new_ones(lse.shape)).mul_(
            gradient[:, None]
        ), None


def peaks():
    """Of an update, over the logits of all its tokens."""
    from verl.workers.engine.fsdp import transformer_impl

    found = {}
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(
            transformer_impl, "logprobs_from_logits", lambda logits, labels, **_: InPlaceLogProbs.apply(logits, labels)
        )
        for plugin in (None, PLUGIN):
            engine = engine_of(plugin, "fsdp2", path="wide")
            for name, settings in {"groups": {}, "no prompt": {"prompt": 1}, "idle": {"idle_groups": 2}}.items():
                for _ in range(2):
                    data = samples(0, **dynamic(16384), **settings)
                    with engine.train_mode(), peak_memory(torch.device("cpu")) as peak:
                        engine.forward_backward_batch(data, ppo(Loss()))
                found[f"{'ours' if plugin else 'stock'}, {name}"] = peak.bytes / (
                    4 * WIDE * len(data["input_ids"].values())
                )
    return found


@functools.cache
def engines(strategy, lora_rank, size, is_fused):
    """Stock's has no sequence parallelism."""
    return engine_of(None, strategy, lora_rank, 1, is_fused), engine_of(PLUGIN, strategy, lora_rank, size, is_fused)


def compare():
    found = {"peaks": peaks()}
    for name, case in CASES.items():
        stock, ours = engines(case.strategy, case.lora_rank, case.size, case.is_fused)
        want, wanted, theirs, _ = results_of(stock, case.settings, case.loss, 2 // case.size)
        got, scores, work, metrics = results_of(ours, case.settings, case.loss, 2 // case.size)
        torch.testing.assert_close(scores, wanted, rtol=1e-4, atol=1e-4)
        if case.size > 1:  # with SDPA, verl's own sequence parallelism does its GEMMs and gives other results
            ulysses = engine_of(None, case.strategy, case.lora_rank, case.size, case.is_fused)
            theirs = results_of(ulysses, case.settings, case.loss, 1)[2]
        found[name] = {"error": float((got - want).norm() / want.norm()), "work": work / theirs}
        found[name]["computed"] = metrics["rows/computed"][0]
        found[name]["idle"] = metrics["rows/no_gradient"][0]
    engine_of(PLUGIN, "fsdp2").save_checkpoint("checkpoint")
    Path(f"results-{dist.get_rank()}.json").write_text(json.dumps(found))


def actor_config(*overrides):
    """verl's own defaults, as its command line composes them, for a tiny model in fp32."""
    import hydra

    options = {
        "model.path": Path("model").resolve(),
        "model.override_config.attn_implementation": "sdpa",
        "actor.strategy": "fsdp2",
        "actor.use_torch_compile": False,
        "actor.ppo_micro_batch_size_per_gpu": 2,
        "actor.fsdp_config.dtype": "float32",
        "actor.fsdp_config.use_torch_compile": False,
        "actor.fsdp_config.mixed_precision": "{param_dtype:fp32,reduce_dtype:fp32}",
        "actor.optim.optimizer": "SGD",
        "actor.optim.lr": 0.1,
        "actor.optim.total_training_steps": 10,
        "rollout.log_prob_micro_batch_size_per_gpu": 2,
    }
    common = [f"++actor_rollout_ref.{name}={value}" for name, value in options.items()]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", [*common, *overrides]).actor_rollout_ref


def drive_rays_workers():
    """Each group of actors takes two updates. Ours differ from stock's by the manual's line, and then by the size."""
    import ray
    from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
    from verl.utils import tensordict_utils
    from verl.workers.engine_workers import ActorRolloutRefWorker

    class Worker(ActorRolloutRefWorker):
        def __init__(self, config):
            dist.init_process_group("gloo")  # verl would ask for NCCL too
            super().__init__(config, "actor")

    def scores(workers):
        results = workers.compute_log_prob(samples(9, 1, compute_loss=False))
        return torch.cat([x[:-1] for x in results["log_probs"].unbind()])

    assert f"`{THE_LINE}`" in (ROOT / "docs/train.md").read_text()
    ray._private.node.Node.start_api_server = lambda *_, **__: None  # it would ask a cloud's metadata service
    ray.init(num_cpus=8, num_gpus=0, include_dashboard=False, object_store_memory=2**27, _node_ip_address="127.0.0.1")
    found = {}
    for name, overrides in {"stock": [], "ours": [THE_LINE], "sequence parallel": [THE_LINE, TWO_RANKS]}.items():
        pool = RayResourcePool([2], use_gpu=False, max_colocate_count=1)
        actors = RayClassWithInitArgs(ray.remote(Worker), actor_config(*overrides))
        workers = RayWorkerGroup(pool, actors, device_name="cpu")
        workers.init_model()
        before = scores(workers)
        for step in range(2):
            result = workers.update_actor(samples(step, 1, num_mini_batch=1))
        computed = torch.tensor(tensordict_utils.get(result, "metrics").get("rows/computed", [1.0]))
        found[name] = {"change": (scores(workers) - before).tolist(), "computed": float(computed.mean())}
        for worker in workers.workers:
            ray.kill(worker)
    ray.shutdown()
    Path("ray.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    prepare(folder := tmp_path_factory.mktemp("verl"))
    shutil.copytree(folder / "model", folder / "wide")
    build(vocab_size=WIDE, hidden_size=8, num_attention_heads=2).save_pretrained(folder / "wide")
    run(folder, *TORCHRUN, __file__)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_the_update_and_the_log_probabilities_are_stocks(case, folder):
    for rank in range(2):
        result = json.loads((folder / f"results-{rank}.json").read_text())[case]
        assert result["error"] < 1e-4
        assert (max(result["work"], result["computed"]) <= 0.36) == CASES[case].moves_samples


def test_groups_with_no_advantage_have_no_backward_under_fsdp2(folder):
    results = [json.loads((folder / f"results-{rank}.json").read_text()) for rank in range(2)]
    idle = {case: sum(each[case]["idle"] for each in results) / 2 for case in CASES}
    assert idle.pop("groups with no advantage") > 0.08
    assert not any(idle.values())


def test_an_updates_peak_over_its_logits(folder):
    found = json.loads((folder / "results-0.json").read_text())["peaks"]
    print(found)
    assert all(1 < x < 1.3 if name.startswith("stock") else x <= 1.3 for name, x in found.items())
    assert found["ours, groups"] < 0.3


def test_the_training_workers_under_a_local_ray(tmp_path):
    prepare(tmp_path)
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # the second: loopback alone
    variables["HOME"] = str(tmp_path)  # where Ray keeps the token of its instance
    variables["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, ROOT / "tests", Path(__file__).parent)))
    printed = run(tmp_path, "python", __file__, "ray", VERL_USE_EXTERNAL_MODULES="verl_on_a_cpu", **variables)
    assert "centrifuge: patched FSDPLlamaForCausalLM" in printed
    found = json.loads((tmp_path / "ray.json").read_text())
    stock = found.pop("stock")
    assert stock["computed"] == 1
    for ours in found.values():
        assert relative_error(torch.tensor(ours["change"]), torch.tensor(stock["change"])) < 1e-3
        assert ours["computed"] < 0.6


def test_a_checkpoint_has_the_record(folder):
    assert json.loads((folder / "checkpoint/centrifuge.json").read_text())["exact"] is True


if __name__ == "__main__":
    import verl_on_a_cpu  # noqa: F401

    if sys.argv[1:] == ["ray"]:
        drive_rays_workers()
    else:
        dist.init_process_group("gloo")
        compare()
        dist.destroy_process_group()
