"""Data, tensor and sequence parallelism over gloo ranks on loopback. The ranks run `ranks.py`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from models import build, tokens

import centrifuge

ROOT = Path(__file__).parents[3]


def launch(ranks, fixture, tmp_path_factory, request):
    """One launch for all cases, as starting the ranks takes most of the time."""
    cases = [item.callspec.params["case"] for item in request.session.items if fixture in item.fixturenames]
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(f"{ROOT}/{x}" for x in ("", "tests", "tests/bof4")),
        "OMP_NUM_THREADS": "1",
    }
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *torchrun, *rendezvous, ROOT / "tests/training/layers/ranks.py", folder, *cases]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    return {path.name for path in folder.glob("*.passed")}, done.stderr[-6000:]


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory, request):
    return launch(2, "verdicts", tmp_path_factory, request)


@pytest.fixture(scope="module")
def verdicts_of_four(tmp_path_factory, request):
    return launch(4, "verdicts_of_four", tmp_path_factory, request)


@pytest.mark.parametrize(
    "case",
    [
        "ddp",
        "fsdp2",
        "fsdp1",
        "hybrid_fsdp2",
        "probing_fsdp2",
        "torch_tp",
        "transformers_tp",
        "own_collectives",
        "sequence_parallel",
        "accelerate_ddp",
        "accelerate_fsdp2",
        "qlora_ddp",
        "qlora_fsdp2",
        "experts_fsdp2",
        "quantized_tp",
        "whole_step_ddp",
        "whole_step_fsdp2",
        "gathering_ahead_fsdp2",
        "no_backward_alone_under_zero",
        "whole_step_fsdp1",
        "cuts_ddp",
        "cuts_fsdp2",
        "images_ddp",
        "images_fsdp2",
        "lora_fsdp1",
        "verifying_fsdp1",
        "whole_step_trainers",
        "meddling_trainers",
        "recomputation",
        "sequence_layouts",
        "sequence_families",
        "sequence_cache",
        "sequence_dropout",
        "sequence_own_loss",
        "sequence_ddp_and_fsdp2",
        "sequence_compiled",
        "sequence_savings",
        "sequence_refusals",
        "sequence_trainer",
    ],
)
@pytest.mark.rare(when=lambda case: case in ("accelerate_ddp", "qlora_ddp", "transformers_tp", "quantized_tp"))
@pytest.mark.rare(when=lambda case: case in ("sequence_compiled", "sequence_savings", "sequence_trainer"))
def test_on_two_ranks(case, verdicts):
    passed, errors = verdicts
    assert {f"{case}.0.passed", f"{case}.1.passed"} <= passed, errors


@pytest.mark.parametrize("case", ["sequence_ddp_and_fsdp2", "sequence_layouts", "sequence_cache", "sequence_trainer"])
@pytest.mark.exhaustive
def test_on_two_groups_of_two(case, verdicts_of_four):
    passed, errors = verdicts_of_four
    assert {f"{case}.{rank}.passed" for rank in range(4)} <= passed, errors


def test_data_parallel_replicas_are_refused():
    replica = centrifuge.patch(build(), 0.5)._replicate_for_data_parallel()
    with pytest.raises(NotImplementedError, match=r"nn\.DataParallel.*torchrun"):
        replica(tokens())


def test_filtering_under_zero_3_is_refused():
    model = centrifuge.patch(build(), 0.5)
    for number, p in enumerate(model.parameters()):
        p.ds_id = number  # how ZeRO-3 marks the parameters that it has partitioned
    for attempt in (lambda: model(tokens()), lambda: centrifuge.patch(model, 0.5)):
        with pytest.raises(NotImplementedError, match=r"ZeRO-3.*drop at 0"):
            attempt()


def test_context_parallelism_is_refused(monkeypatch):
    from accelerate import ParallelismConfig
    from accelerate.state import AcceleratorState

    monkeypatch.setitem(AcceleratorState._shared_state, "parallelism_config", ParallelismConfig(cp_size=2))
    with pytest.raises(NotImplementedError, match="cp_size"):
        centrifuge.patch(build(), 0.5)(tokens())
