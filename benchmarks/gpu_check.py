"""Runs the GPU tests and benchmarks offline, most important first, in under eight minutes.

Usage: python benchmarks/gpu_check.py FOLDER [STAGE ...]. Each stage writes its log and results there as it goes.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
BUDGET_SECONDS = 460


def stages(folder: Path) -> list[tuple[str, int, list[str]]]:
    """A name, the most seconds that the stage may take, and its arguments to Python."""
    bench = ["-m", "centrifuge", "bench", "--device", "cuda", "--suite"]
    return [
        ("doctor", 90, ["-m", "centrifuge", "doctor", "--device", "cuda"]),
        ("train", 100, [*bench, "train", "--out", str(folder / "train.json")]),
        ("prefill", 90, [*bench, "prefill", "first-token", "--out", str(folder / "prefill.json")]),
        ("bof4", 90, [*bench, "bof4", "--out", str(folder / "bof4.json")]),
        ("tests", 400, ["-m", "pytest", "-m", "gpu", "-v", "--tb=short"]),
        ("attention", 60, [*bench, "attention", "--out", str(folder / "attention.json")]),
        ("generate", 90, [*bench, "generate", "quantize", "--out", str(folder / "generate.json")]),
        ("peers", 300, [*bench, "peers", "--out", str(folder / "peers.json")]),
        ("stacks", 100, [*bench, "checkpointing", "memory", "lora", "--out", str(folder / "stacks.json")]),
    ]


def main(folder: Path, wanted: list[str]) -> int:
    chosen = [stage for stage in stages(folder) if not wanted or stage[0] in wanted]
    if len(chosen) < len(set(wanted)):
        print(f"The stages are {', '.join(name for name, *_ in stages(folder))}.", file=sys.stderr)
        return 2
    deadline = time.monotonic() + BUDGET_SECONDS
    probe = subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"], check=False)
    if probe.returncode:
        print(f"{sys.executable} sees no GPU. Set PYTHON to one with a CUDA build of torch.", file=sys.stderr)
        return 2
    folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "TQDM_DISABLE": "1"}
    environment.pop("TRITON_INTERPRET", None)
    failed = False
    for name, limit, arguments in chosen:
        log, start = folder / f"{name}.log", time.monotonic()
        with log.open("w") as output:
            try:
                code = subprocess.run(
                    [sys.executable, *arguments],
                    cwd=ROOT,
                    env=environment,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    timeout=max(1, min(limit, deadline - start)),
                    check=False,
                ).returncode
                verdict = "failed" if code else "passed"
            except subprocess.TimeoutExpired:
                verdict = f"ran out of time (run it alone with STAGES={name})"
        failed |= verdict != "passed"
        tail = log.read_text().splitlines()[-25:]
        print(f"== {name} {verdict} after {time.monotonic() - start:.0f} s", *tail, sep="\n", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
