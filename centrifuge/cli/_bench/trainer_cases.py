"""The `compact` suite's runs of TRL's trainers, with their defaults, which include gradient checkpointing."""

import copy
import functools
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, TrainerCallback

import centrifuge
from centrifuge._runtime.private import TorchDispatchMode
from centrifuge.cli._shared.cases import Candidate, word_tokenizer
from centrifuge.cli._shared.machine import now, peak_memory

ABOVE, WORK = "peak above gradients", "operations in the layers' GEMMs"
_MICRO_BATCHES, _COUNTED_STEPS = 8, 4
_GRPO, _TURNS, _DPO, _APART = (
    f"{name}, 1 x 8"
    for name in ("GRPOTrainer", "SFTTrainer on turns", "DPOTrainer", "SFTTrainer with nothing to share")
)
# (candidate, metric): the highest ratio to the stock trainer's.
TARGETS = {
    (name, metric): x for name, x in {"DPOTrainer": 0.68, "GRPOTrainer": 0.45}.items() for metric in ("step", ABOVE)
}
TARGETS |= {(name, WORK): x for name, x in {_GRPO: 0.36, _TURNS: 0.40, _DPO: 0.25, _APART: 1.02}.items()}
TARGETS |= {(name, "step"): x for name, x in {_GRPO: 0.38, _TURNS: 0.45, _DPO: 0.32, _APART: 1.03}.items()}


class _Clock(TrainerCallback):
    """Times the second step, and takes the memory of a third if there is one. Both are without the optimizer."""

    def __init__(self, device: torch.device, watches: bool) -> None:
        self.device, self.watches, self.metrics, self.watching = device, watches, dict[str, float](), ExitStack()

    def restart(self) -> None:
        self.start = now(self.device)

    def on_step_end(self, args: Any, state: Any, *_: Any, model: Any, **__: Any) -> None:
        if state.global_step == 2 and self.watches:
            for p in model.parameters():
                p.grad = torch.zeros_like(p)
            self.peak = self.watching.enter_context(peak_memory(self.device))
        self.restart()

    def on_pre_optimizer_step(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == 1:
            self.metrics["step"] = now(self.device) - self.start
        elif state.global_step == 2 and self.watches:
            self.watching.close()
            self.metrics[ABOVE] = self.peak.bytes


class LayerGemms(TorchDispatchMode):
    """Counts the products that take a matrix in the shape of a layer's weight, or give one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.shapes = {tuple(sorted(p.shape)) for p in model.get_decoder().layers.parameters() if p.dim() == 2}
        self.operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            is_layers = not self.shapes.isdisjoint(tuple(sorted(x.shape)) for x in (args[-1], out))
            self.operations += 2 * out.numel() * len(args[-1]) * is_layers
        return out


def _words(rows: Tensor) -> list[str]:
    return ["".join(f" w{i}" for i in row) for row in rows.tolist()]


def _data(**columns: Any) -> Any:
    from datasets import Dataset

    return Dataset.from_dict(columns)


def _dpo(ids: Tensor, prompt: int, options: dict[str, Any], parts: dict[str, Any]) -> Any:
    import trl

    chosen, rejected = (_words(ids[i::2, prompt:-1]) for i in (0, 1))
    data = _data(prompt=_words(ids[::2, :prompt]), chosen=chosen, rejected=rejected)
    reference = centrifuge.unpatch(copy.deepcopy(parts["model"]))
    arguments = trl.DPOConfig(max_length=ids.shape[1], **options)
    return trl.DPOTrainer(args=arguments, train_dataset=data, ref_model=reference, **parts)


def _grpo(prompts: Tensor, clock: _Clock, options: dict[str, Any], parts: dict[str, Any]) -> Any:
    import trl

    def reward(completions: list[str], **_: Any) -> list[float]:
        clock.restart()  # the update begins
        return torch.rand(len(completions)).tolist()

    data = _data(prompt=_words(prompts))
    return trl.GRPOTrainer(reward_funcs=reward, args=trl.GRPOConfig(**options), train_dataset=data, **parts)


def _sft(samples: list[list[int]], answer: int, options: dict[str, Any], parts: dict[str, Any]) -> Any:
    import trl

    data = _data(input_ids=samples, labels=[[-100] * (len(x) - answer) + x[-answer:] for x in samples])
    arguments = trl.SFTConfig(max_length=None, train_sampling_strategy="sequential", **options)
    return trl.SFTTrainer(args=arguments, train_dataset=data, **parts)


def _trainer(name: str, ids: Tensor, clock: _Clock, options: dict[str, Any], parts: dict[str, Any]) -> Any:
    (count, length), vocabulary = ids.shape, parts["model"].config.vocab_size

    def rollout(prompts: list[str], _: object) -> dict[str, Any]:
        asked = [[int(word[1:]) for word in text.split()] for text in prompts]
        answers = torch.randint(2, vocabulary, (len(prompts), length - len(asked[0])))
        return {"prompt_ids": asked, "completion_ids": answers.tolist(), "logprobs": None}

    if name == "DPOTrainer":
        return _dpo(ids, length * 3 // 4, options | {"per_device_train_batch_size": count // 2}, parts)
    if name == "GRPOTrainer":
        options |= {"per_device_train_batch_size": count // 2, "gradient_accumulation_steps": 2}
        options |= {"num_generations": 4, "max_completion_length": length}
        return _grpo(ids[:, : length * 5 // 6], clock, options, parts | {"rollout_func": rollout})
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": _MICRO_BATCHES}
    samples, turn = _MICRO_BATCHES * _COUNTED_STEPS, max(length // _MICRO_BATCHES, 2)
    ids = torch.randint(2, vocabulary, (2 * samples, length), generator=torch.Generator().manual_seed(0))
    if name == _GRPO:
        options |= {"num_generations": _MICRO_BATCHES, "max_completion_length": -(-length // 7)}
        return _grpo(ids[:, : length * 6 // 7], clock, options, parts)
    if name == _DPO:
        ids[:, : length * 9 // 10] = ids[0, : length * 9 // 10].clone()
        return _dpo(ids, length * 9 // 10 + length // 50, options, parts)
    turns = [x[: turn * (i + 1)] for x in ids[:_COUNTED_STEPS].tolist() for i in range(_MICRO_BATCHES)]
    return _sft(turns if name == _TURNS else ids[:samples].tolist(), turn // 2, options, parts)


def _trained(name: str, stock: Any, ids: Tensor, drop: float | None, steps: int) -> dict[str, float]:
    """Four steps count the work of the whole run. Fewer are timed."""
    model, tokenizer = copy.deepcopy(stock), word_tokenizer(stock.config.vocab_size)
    tokenizer.pad_token, tokenizer.eos_token = "w0", "w1"
    for config in (model.config, model.generation_config):
        config.pad_token_id, config.eos_token_id, config.bos_token_id = 0, 1, None
    clock, counter = _Clock(ids.device, steps == 3), LayerGemms(model)
    parts = {"model": model if drop is None else centrifuge.patch(model, drop), "processing_class": tokenizer}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using 'rollout_func'")
        options = {"output_dir": folder, "max_steps": steps, "use_cpu": ids.is_cpu, "bf16": False, "report_to": []}
        trainer = _trainer(name, ids, clock, options | {"save_strategy": "no", "disable_tqdm": True}, parts)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock)
        with counter if steps == _COUNTED_STEPS else nullcontext():
            trainer.train()
    return {WORK: counter.operations} if steps == _COUNTED_STEPS else clock.metrics


def _run(name: str, stock: Any, ids: Tensor, drop: float | None, first: Iterator[bool]) -> dict[str, float]:
    """The memory and the work are taken in the first round alone."""
    if not next(first, False):
        return _trained(name, stock, ids, drop, 2)
    work = _trained(name, stock, ids, drop, _COUNTED_STEPS) if (name, WORK) in TARGETS else {}
    return work | _trained(name, stock, ids, drop, 3)


def trainers(stock: Any, ids: Tensor, drops: tuple[float, ...]) -> Iterator[Candidate]:
    for name in dict.fromkeys(name for name, _ in TARGETS):
        yield (baseline := Candidate(f"stock, {name}", functools.partial(_run, name, stock, ids, None, iter([True]))))
        for drop in drops:
            yield Candidate(name, functools.partial(_run, name, stock, ids, drop, iter([True])), drop, (baseline,))
