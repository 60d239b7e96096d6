"""Where a benchmark's time goes: to each kernel, and to the host."""

import statistics
from collections import Counter, defaultdict

import torch
from torch.profiler import ProfilerActivity

from centrifuge.cli._bench import command as bench_command
from centrifuge.cli._shared.cases import Candidate, Case
from centrifuge.cli._shared.machine import now


def _seconds(candidate: Candidate, device: torch.device) -> float:
    start = now(device)
    candidate.run()
    return now(device) - start


def _kernels(candidate: Candidate, device: torch.device) -> list[tuple[str, float]]:
    """Each launch and its seconds. A rehearsal takes the CPU's ops for them."""
    on_gpu = device.type == "cuda"
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profile:
        _seconds(candidate, device)
    events = [event for event in profile.events() if event.device_type.name.lower() == device.type]
    if not events:
        raise RuntimeError("the profiler saw no kernel, as on a machine that does not allow CUPTI")
    return [(e.name, (e.time_range.elapsed_us() if on_gpu else e.self_cpu_time_total) / 1e6) for e in events]


def show(suite: str, case: Case) -> None:
    """The host's share is the part of a round, timed without the profiler, in which no kernel runs."""
    for candidate in bench_command._warmed_up(suite, case, print):
        whole = statistics.median(_seconds(candidate, case.device) for _ in range(3))
        launches, times = _kernels(candidate, case.device), defaultdict[str, float](float)
        for name, seconds in launches:
            times[name] += seconds
        counts, busy = Counter(name for name, _ in launches), sum(times.values())
        print(
            f"{candidate.name}: a round takes {whole * 1e3:.2f} ms, and its {len(launches)} launches "
            f"{busy * 1e3:.2f} ms. The host's share is {max(0, 1 - busy / whole):.0%}."
        )
        for name, seconds in sorted(times.items(), key=lambda x: -x[1]):
            print(f"{seconds * 1e3:10.3f} ms {counts[name]:6} x {seconds / counts[name] * 1e6:9.1f} us  {name[:120]}")
