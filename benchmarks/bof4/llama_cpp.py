"""QLoRA for a few steps, and then the way to llama.cpp's Q8_0: what each part of it changes.

    python benchmarks/bof4/llama_cpp.py TEXT

llama.cpp's programs and its convert_hf_to_gguf.py must be on the PATH, and the gguf package installed.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import centrifuge

LENGTH, CHUNKS, STEPS = 512, 8, 12


def call(*command: object) -> str:
    done = subprocess.run(
        [*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-3000:]}")
    return done.stdout


@torch.no_grad()
def log_probs(model: Any, rows: Tensor) -> Tensor:
    """llama.cpp scores the second half of each chunk."""
    return torch.cat([model.eval()(row[None]).logits[0, LENGTH // 2 : -1].log_softmax(-1) for row in rows])


def tuned(name: str, rows: Tensor) -> Any:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, quantization_config=centrifuge.BOF4Config())
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4)
    for row in rows:
        model(row[None], labels=row[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def measure(name: str, text: Path, folder: Path) -> dict[str, float]:
    ids = AutoTokenizer.from_pretrained(name).encode(text.read_text(encoding="utf-8")[: 2**17], verbose=False)
    rows, training = torch.tensor(ids[: (CHUNKS + STEPS) * LENGTH]).view(-1, LENGTH).split([CHUNKS, STEPS])
    (model := tuned(name, training)).save_pretrained(folder / "adapter")
    wanted = log_probs(model, rows)

    def divergence(other: Any) -> float:
        return float(torch.kl_div(log_probs(other, rows), wanted, 0, log_target=True).sum(-1).mean())

    with model.disable_adapter():
        found = {"KL without the adapter": divergence(model)}
    for dtype in ("bfloat16", "float32"):
        call(sys.executable, "-m", "centrifuge", "export", folder / "adapter", folder / dtype, "--dtype", dtype)
        plain = AutoModelForCausalLM.from_pretrained(folder / dtype, dtype=torch.float32)
        found[f"KL of the export in {dtype}"] = divergence(plain)
    found["KL if it is rounded to BOF4 again"] = divergence(centrifuge.quantize(plain))
    found["perplexity, tuned"] = float((-wanted.gather(1, rows[:, LENGTH // 2 + 1 :].reshape(-1, 1)).mean()).exp())
    converter = sys.executable, shutil.which("convert_hf_to_gguf.py"), folder / "float32"
    scoring = (
        "llama-perplexity",
        "-f",
        text,
        "-c",
        LENGTH,
        "--chunks",
        CHUNKS,
        "--kl-divergence-base",
        folder / "logits",
    )
    for kind, options, label, pattern in (
        ("f32", (), "perplexity, llama.cpp in F32", r"Final estimate: PPL = ([\d.]+)"),
        ("q8_0", ("--kl-divergence",), "KL of Q8_0, from F32", r"Mean +KLD: +([\d.]+)"),
    ):
        call(*converter, "--outtype", kind, "--outfile", folder / f"{kind}.gguf")
        found[label] = float(re.findall(pattern, call(*scoring, "-m", folder / f"{kind}.gguf", *options))[0])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help=f"UTF-8, of at least {(CHUNKS + STEPS) * LENGTH:,} tokens")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    for program in (x for x in ("convert_hf_to_gguf.py", "llama-perplexity") if not shutil.which(x)):
        sys.exit(f"llama.cpp's {program} is not on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        found = measure(options.model, options.text, Path(folder))
    for label, value in found.items():
        print(f"{label}: {value:.5g}")
    if abs(found["perplexity, llama.cpp in F32"] / found["perplexity, tuned"] - 1) > 2e-3:
        sys.exit("llama.cpp does not compute the tuned model")


if __name__ == "__main__":
    main()
