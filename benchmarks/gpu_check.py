"""Runs the GPU tests and benchmarks offline, most important first, in under eight minutes.

Each stage writes its log and results to FOLDER as it goes. docs/benchmarks.md describes them.
"""

import argparse
import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUDGET_SECONDS = 460


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("stages", metavar="STAGE", nargs="*")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses, at tiny sizes")
    options = parser.parse_args()
    folder = options.folder.resolve()
    os.chdir(ROOT)
    sys.path.insert(1, str(ROOT))  # this checkout, whether or not it is installed
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.update(HF_HUB_OFFLINE="1", TQDM_DISABLE="1", KINETO_LOG_LEVEL="6")
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    import torch

    from gpu.run import Run
    from gpu.stages import STAGES

    if not set(options.stages) <= STAGES.keys():
        parser.error(f"the stages are {', '.join(STAGES)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"{sys.executable} sees no GPU. Set PYTHON to a CUDA build of torch, or rehearse with DEVICE=cpu")
    chosen = {name: stage for name, stage in STAGES.items() if name in (options.stages or STAGES)}
    return int(not Run(folder, torch.device(options.device)).all(chosen, start + BUDGET_SECONDS))


if __name__ == "__main__":
    sys.exit(main())
