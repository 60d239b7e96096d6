"""verl's real FSDP engines, batching and PPO loss, on two ranks over gloo with no Ray. The ranks run this file."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from stacks import TORCHRUN, needs, prepare, run
from torch.distributed.fsdp import _init_utils
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

needs("verl")
PLUGIN = "centrifuge.plugins.verl"
GROUPS, SIZE, PROMPT, RESPONSE = 4, 8, 96, 16


def use_the_cpu():
    from verl.plugin.platform import set_platform
    from verl.plugin.platform.platform_cuda import PlatformCUDA

    class CPU(PlatformCUDA):
        device_name, device_module = "cpu", torch.cpu

        def current_device(self):
            return "cpu"

        def empty_cache(self):
            pass

    set_platform(CPU())
    torch.cpu.empty_cache = lambda: None
    _init_utils._check_module_states_for_sync_module_states = lambda *_: None  # FSDP1 expects a GPU for its broadcast


def engine_of(plugin, strategy, lora_rank):
    from verl.trainer.config import CheckpointConfig
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.engine import EngineRegistry
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

    torch.manual_seed(0)
    attention = {"attn_implementation": "sdpa"}
    model = HFModelConfig(path="model", external_lib=plugin, override_config=attention, lora_rank=lora_rank)
    precision = {"param_dtype": "fp32", "reduce_dtype": "fp32"}
    fsdp = FSDPEngineConfig(strategy=strategy, use_torch_compile=False, mixed_precision=precision, dtype="float32")
    optimizer = FSDPOptimizerConfig(lr=0.1, optimizer="SGD", total_training_steps=10)
    kind = EngineRegistry.get_engine_cls("language_model", strategy) if plugin else FSDPEngineWithLMHead
    engine = kind(model, fsdp, optimizer, CheckpointConfig(save_contents=["model"]))
    engine.initialize()
    return engine


def samples(seed, **settings):
    """This rank's, as the driver's `balance_batch` deals them."""
    from verl.utils import tensordict_utils
    from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

    torch.manual_seed(seed)
    prompts = [x for x in torch.randint(256, (GROUPS, PROMPT)) for _ in range(SIZE)]
    responses = [torch.randint(256, (RESPONSE + i % 5 - 2,)) for i in range(GROUPS * SIZE)]
    ids = list(map(torch.cat, zip(prompts, responses, strict=True)))
    columns = {"input_ids": ids, "position_ids": [torch.arange(len(x)) for x in ids]}
    columns |= {"prompts": prompts, "responses": responses, "response_mask": list(map(torch.ones_like, responses))}
    columns["loss_mask"] = columns["response_mask"]
    columns["old_log_probs"] = [torch.randn(len(x)) / 9 - 5.6 for x in responses]
    idle = settings.pop("idle_groups", 0) * SIZE
    columns["advantages"] = [(torch.randn(()) * (i >= idle)).expand(len(x)) for i, x in enumerate(responses)]
    work = calculate_workload(torch.tensor(list(map(len, ids))))
    own = get_seqlen_balanced_partitions(work.tolist(), 2, equal_size=True)[dist.get_rank()]
    own.sort(key=lambda i: (work[i], i))
    own = own[::2] + own[1::2][::-1]
    nested = {
        name: torch.nested.as_nested_tensor([x[i] for i in own], layout=torch.jagged) for name, x in columns.items()
    }
    common = {"temperature": 1.0, "global_batch_size": GROUPS * SIZE, "use_remove_padding": True}
    return tensordict_utils.get_tensordict(nested, common | settings)


class Gemms(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.mm.default:
            self.operations += out.numel() * len(args[1])
        return out


def results_of(engine, settings, loss):
    from verl.workers.config import ActorConfig, PolicyLossConfig
    from verl.workers.utils.losses import ppo_loss

    def weights():
        """This rank's shards."""
        shards = [p.to_local() if isinstance(p, DTensor) else p for p in engine.module.parameters()]
        return torch.cat([x.detach().flatten() for x in shards])

    policy_loss = PolicyLossConfig(loss_mode=loss.mode)
    config = ActorConfig(
        strategy="fsdp2", rollout_n=SIZE, use_dynamic_bsz=True, policy_loss=policy_loss, loss_agg_mode=loss.aggregation
    )
    start = weights()
    for step in range(2):
        with engine.eval_mode():
            scores = engine.infer_batch(samples(step, **settings))["model_output"]["log_probs"]
        with engine.train_mode(), Gemms() as counter:
            metrics = engine.train_batch(samples(step, **settings), functools.partial(ppo_loss, config=config))[
                "metrics"
            ]
    dist.all_reduce(work := torch.tensor(counter.operations))
    return weights() - start, [x[:-1] for x in scores.unbind()], work.item(), metrics


class Loss(NamedTuple):
    mode: str = "vanilla"
    aggregation: str = "token-mean"


class Case(NamedTuple):
    settings: dict
    loss: Loss = Loss()
    strategy: str = "fsdp2"
    lora_rank: int = 0
    moves_samples: bool = True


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
}


def compare():
    found, engines = {}, functools.cache(engine_of)
    for name, case in CASES.items():
        stock, ours = (engines(plugin, case.strategy, case.lora_rank) for plugin in (None, PLUGIN))
        want, wanted, theirs, _ = results_of(stock, case.settings, case.loss)
        got, scores, work, metrics = results_of(ours, case.settings, case.loss)
        torch.testing.assert_close(scores, wanted, rtol=1e-4, atol=1e-4)
        found[name] = {"error": float((got - want).norm() / want.norm()), "work": work / theirs}
        found[name]["computed"] = metrics["rows/computed"][0]
        found[name]["idle"] = metrics["rows/no_gradient"][0]
    engines(PLUGIN, "fsdp2", 0).save_checkpoint("checkpoint")
    Path(f"results-{dist.get_rank()}.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    prepare(folder := tmp_path_factory.mktemp("verl"))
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


def test_a_checkpoint_has_the_record(folder):
    assert json.loads((folder / "checkpoint/centrifuge.json").read_text())["exact"] is True


if __name__ == "__main__":
    use_the_cpu()
    dist.init_process_group("gloo")
    compare()
    dist.destroy_process_group()
