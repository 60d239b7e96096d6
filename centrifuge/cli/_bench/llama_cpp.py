"""llama.cpp as a peer: its programs on the PATH, built for this CPU, and the `gguf` package."""

import importlib.util
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch


def missing() -> str | None:
    absent = [name for name in ("llama-bench", "llama-quantize") if not shutil.which(name)]
    absent += [] if importlib.util.find_spec("gguf") else ["the gguf package"]
    return f"it needs {' and '.join(absent)}" if absent else None


def tensor_names(layers: int) -> Any:
    import gguf

    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)


def quantized(model: Any, folder: Path, *options: str) -> Path:
    """A Llama's weights in IQ4_NL, with no tokenizer. Its heads keep transformers' order, which changes no time."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(folder / "dense.gguf", "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = tensor_names(config.num_hidden_layers)
    for name, p in model.named_parameters():
        writer.add_tensor(names.get_name(name, (".weight",)), p.detach().float().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    command = ["llama-quantize", *options, str(folder / "dense.gguf"), str(folder / "small.gguf"), "IQ4_NL"]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "small.gguf"


def seconds_a_token(path: Path, prompt: int, tokens: int) -> float:
    """llama.cpp's own timing of a prompt and the tokens after it, which leaves out the choice of each token."""
    sizes = "-p", "0", "-n", "0", "-pg", f"{prompt},{tokens}", "-r", "1", "-t", str(torch.get_num_threads())
    done = subprocess.run(["llama-bench", "-m", str(path), *sizes, "-o", "json"], check=True, capture_output=True)
    return float(json.loads(done.stdout)[0]["avg_ns"]) / 1e9 / tokens
