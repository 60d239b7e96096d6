"""`make gpu-check`, rehearsed on the CPU."""

import importlib.metadata
import math
import os
import re
import subprocess
import sys
import tarfile
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from centrifuge.cli._shared.results import Results
from centrifuge.kernels import _tuning
from gpu.pool import FAILED, HUNG, LEFT_OUT, PASSED, Job, Pool

pytest.importorskip("triton")

from centrifuge.cli._bench.gpu import tune
from gpu import run, stages

ROOT = Path(__file__).parents[2]
ENOUGH = "torch", "triton", "transformers", "accelerate", "numpy", "pytest"


def optional_modules():
    """All that is installed, except those six and what they depend on."""
    needed, pending = set(), list(ENOUGH)
    while pending:
        if (name := canonicalize_name(pending.pop())) not in needed:
            needed.add(name)
            requirements = map(Requirement, importlib.metadata.requires(name) or ())
            pending += [x.name for x in requirements if not x.marker or x.marker.evaluate({"extra": ""})]
    owners = importlib.metadata.packages_distributions()
    hidden = {module for module, names in owners.items() if needed.isdisjoint(map(canonicalize_name, names))}
    return sorted(hidden - {"centrifuge", "nvidia", "cuda", "__pycache__"} - sys.stdlib_module_names)


@pytest.mark.parametrize("tuning", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_rehearsal_runs_every_stage_with_every_optional_package_hidden(tmp_path, tuning):
    chosen = [name for name in stages.STAGES if tuning or name != "tune"]
    hidden, out = optional_modules(), tmp_path / "results"
    assert {"datasets", "scipy", "tabulate"} <= set(hidden) or not importlib.util.find_spec("datasets")
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = ["make", "gpu-check", "DEVICE=cpu", f"PYTHON={sys.executable}", f"RESULTS={out}"]
    subprocess.run([*command, f"STAGES={' '.join(chosen)}"], cwd=ROOT, env=environment, check=True)

    with tarfile.open(out / "all.tar.gz") as archive:
        files = {member.name: archive.extractfile(member).read().decode() for member in archive}
    assert re.findall(r"== (\w+):.* [1-9]\d* passed", files["summary.log"]) == chosen
    assert re.search("== tests:.* 1 skipped", files["summary.log"])
    assert '"kernel": "logits_gradient"' in files["compile.log"]
    assert "test_top_k_is_a_stable_sort" in files["tests.log"]
    assert re.search(r"filtered: a round takes .* The host's share is \d+%", files["profile.log"])
    assert [row.suite for row in Results.read(out / "kernels.json").rows if row.metric != "peak memory"] == [
        *("train", "train", "prefill", "prefill", "prefill", "prefill", "bof4")
    ]
    whole = Results.read(out / "headline.json")
    assert {row.suite for row in whole.rows} == {"long prompt", "4-bit generation", "sharing"}
    assert "GRPO: not measured, as it needs trl and datasets and greenlet" in whole.notes
    exact = Results.read(out / "exact.json")
    assert all(row.baseline.startswith("padding-free flash attention") for row in exact.rows)
    assert len(Results.read(out / "steps.json").rows) == 3
    assert files["ranks.log"].count("works on gloo") == len(stages.kernels.one_rank.CASES)
    assert (len(exact.rows) > 1, "Liger: not measured, as its kernels need a GPU" in exact.notes) == (True, True)
    assert "bitsandbytes: not measured, as it is not installed" in Results.read(out / "bof4.json").notes
    if tuning:
        assert {"quoka.crossover", "bof4.fused_rows"} <= _tuning.read(out / "tuned/cpu.json")[1].keys()
        assert "with the tuning table of this run" in Results.read(out / "train.json").notes


def test_the_stages_fit_the_budget_with_the_headline_cases_first():
    import gpu_check

    assert sum(stage.seconds for stage in stages.STAGES.values()) <= gpu_check.BUDGET_SECONDS < 8 * 60
    assert list(stages.STAGES)[:5] == ["exact", "compile", "doctor", "steps", "ranks"]
    assert [case.split()[0] for case in stages.KERNELS[:3]] == ["train", "prefill", "bof4"]


@pytest.mark.parametrize(("taken", "want"), [(20, [40, 100]), (80, [85, 100])])
def test_the_main_result_may_take_all_the_time_and_the_others_share_the_rest(taken, want, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    limits = run.deadlines([stages.STAGES["exact"], run.Stage(10, None), run.Stage(30, None)], 100)
    assert next(limits) == 100
    monkeypatch.setattr(time, "monotonic", lambda: taken)
    assert list(limits) == want


def test_a_case_that_fails_dies_or_hangs_costs_that_case_alone():
    calls = {
        "fails": partial(math.sqrt, -1),
        "dies": os.abort,
        "hangs": partial(time.sleep, 1000),
        "speaks": partial(print, "hello"),
        "answers": partial(os.getenv, "WORD"),
    }
    pool = Pool(1, {"WORD": "yes"}, int)
    try:
        jobs = [Job(name, call, 0.5 if name == "hangs" else 60) for name, call in calls.items()]
        outcomes = list(pool.run(jobs, time.monotonic() + 120))
        late = list(pool.run(jobs, time.monotonic()))
    finally:
        pool.close()
    assert [x.verdict for x in outcomes] == [FAILED, FAILED, HUNG, PASSED, PASSED]
    assert [word in x.output for x, word in zip(outcomes, ("ValueError", "Aborted", "in _work"), strict=False)] == [
        True
    ] * 3
    assert (outcomes[3].output, outcomes[4].value) == ("hello\n", "yes")
    assert [x.verdict for x in late] == [LEFT_OUT] * 5


def test_a_worker_that_cannot_start_says_why():
    pool = Pool(1, {}, partial(importlib.import_module, "absent"))
    try:
        (outcome,) = pool.run([Job("any", int, 60)], time.monotonic() + 120)
    finally:
        pool.close()
    assert outcome.verdict == FAILED
    assert "No module named 'absent'" in outcome.output


def test_tuning_takes_only_what_is_right_and_clearly_faster():
    knob, cpu = tune.Knob("any", (2, 4, 8, 16), None, None), torch.device("cpu")
    assert tune.fastest(knob, {2: 0.9, 4: 0.8, 8: math.inf}) == 4
    assert tune.fastest(knob, {2: 0.99}) is None
    assert tune.last_slower(knob, {2: 0.9, 4: 1.2, 8: 0.9, 16: 0.5}) == 6
    assert tune.last_faster(knob, {2: 0.5, 4: 0.9, 8: 1.2, 16: 0.9}) == 4
    assert tune.last_slower(knob, {2: 0.9}) is tune.last_faster(knob, {2: 0.9}) is None
    assert [tune.always_faster(knob, dict.fromkeys(knob.values[i:], 0.5)) for i in (0, 1)] == [True, False]
    for wrong in (1.1, math.nan):
        with pytest.raises(AssertionError, match="differs"):
            tune._checked_ratio(cpu, partial(torch.full, (3,), wrong), partial(torch.ones, 3))
