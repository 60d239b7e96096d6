"""What the frameworks' tests share. Each runs in an environment of its own: see `make test-frameworks`."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import build
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

ROOT = Path(__file__).parents[2]
SYSTEM = "You answer every question in a few plain words, and you never guess. Be kind."
TORCHRUN = "python", "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
TORCHRUN += "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
CHATML += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def needs(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}: run `make test-frameworks`", allow_module_level=True)


def prepare(folder):
    """`model`, a tiny Llama on bytes, and `chats.jsonl`, whose chats have one system prompt and uneven lengths."""
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    fast = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHATML, **special)
    fast.save_pretrained(folder / "model")
    ids = {f"{name}_id": fast.convert_tokens_to_ids(token) for name, token in special.items()}
    build(vocab_size=len(fast), max_position_embeddings=1024, **ids).save_pretrained(folder / "model")
    turns = [
        {"system": SYSTEM, "user": f"{i} and {i * i}?", "assistant": "so " * (1 + i % 5) + str(i)} for i in range(48)
    ]
    chats = [{"messages": [{"role": role, "content": text} for role, text in x.items()]} for x in turns]
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def run(folder, *command, status=0, **variables):
    """What it printed. Nothing may leave this machine."""
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "hub"),
        "OMP_NUM_THREADS": "1",
    }
    environment |= {"PATH": os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))}
    environment |= {"PYTHONPATH": os.pathsep.join((str(ROOT), str(ROOT / "tests")))} | variables
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=os.environ | environment, text=True, timeout=900, check=False,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip
    assert bool(done.returncode) == bool(status), done.stdout[-5000:]
    return done.stdout


def assert_stock_update(folder, ours, stock):
    """Of the weights in two folders. An adapter's second matrices start at zero, and so are its update."""
    (name,) = (path.name for path in (folder / stock).glob("*model.safetensors"))
    got, want = (load_file(folder / each / name) for each in (ours, stock))
    start = load_file(folder / "model/model.safetensors")
    names = [key for key in want if key in start or "lora_B" in key]
    update = torch.cat([(want[key] - start.get(key, 0)).flatten() for key in names]).norm()
    assert torch.cat([(got[key] - want[key]).flatten() for key in names]).norm() < 1e-3 * update


def skipped(printed):
    """The shares in a run's summary, after checking its verification."""
    assert "within rounding" in printed, printed[-5000:]
    line = re.search(r"centrifuge: Skipped: (.*)\.", printed)[1]
    return {kind: float(share) / 100 for share, kind in re.findall(r"([\d.]+)% ([^,]+)", line)}
