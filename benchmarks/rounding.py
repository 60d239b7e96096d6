"""What bf16's rounding does to a pretrained model's step: to GSPO's clipping, and to the verdicts of `--verify`.

rounding.py gspo DATA
rounding.py verify DATA
"""

import argparse
import contextlib
import functools
import io
import itertools
import re
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from jobs import Setup
from transformers import PrinterCallback, Trainer, TrainingArguments

import centrifuge
from centrifuge.cli._bench import harness

GROUP, RIGHT_RUNS, WRONG_RUNS = 8, 20, 5
ANSWER = 20  # tokens
QUIET = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
QUIET |= {"optim": "sgd", "activation_checkpointing": False}


def _with_fp32_products() -> torch.library.Library:
    """Multiplies bf16 matrices in fp32 and rounds the result, as a GPU does. Many CPUs take far longer over bf16.

    This lasts as long as the result lives.
    """

    def product(op: Any, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
        dtype = tensors[0].dtype
        wide = [x.float() if dtype == torch.bfloat16 else x for x in tensors]
        return op.out(*wide, **options, out=wide[0].new_empty(0)).to(dtype)

    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "addmm", "bmm"):
        library.impl(name, functools.partial(product, getattr(torch.ops.aten, name)), "CPU")
    return library


def _question(setup: Setup, number: int) -> list[dict[str, str]]:
    return setup.prompt(number)[1:]


def _train(
    setup: Setup, kind: Any, config: Any, model: Any, data: list[Any], options: dict[str, Any], **parts: Any
) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        use_cpu = setup.device.type == "cpu"
        arguments = config(folder, use_cpu=use_cpu, bf16=False, **QUIET, **options)
        trainer = kind(
            model, args=arguments, train_dataset=Dataset.from_list(data), processing_class=setup.tokenizer, **parts
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer.state.log_history[0]


def gspo(setup: Setup) -> None:
    """The first of two steps on one generation is on-policy, so a ratio that is not 1 comes from rounding alone."""
    options = {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 3e-4, "epsilon_high": 4e-4}
    options |= {"num_generations": GROUP, "max_completion_length": 32, "beta": 0.0}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 16, "steps_per_generation": 32}
    data = [{"prompt": _question(setup, number)} for number in range(16)]

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [float(sum(ids) % 97) for ids in completion_ids]

    for name in ("stock", "Centrifuge"):
        model = setup.model(narrow=True)
        model = model if name == "stock" else centrifuge.patch(model)
        log = _train(setup, trl.GRPOTrainer, trl.GRPOConfig, model, data, options, reward_funcs=reward)
        print(f"{name}: GSPO clips {log['clip_ratio/region_mean']:.1%} of the first step's 32 sequences", flush=True)


@contextlib.contextmanager
def _losing_a_quarter() -> Iterator[None]:
    """Of the gradient that earlier micro-batches have left on a cached prefix."""

    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (gradient + 0.75 * ctx.pending_grad.index_select(0, ctx.slots)).to(gradient.dtype), None, None

    stock, harness.AddPendingGrad.backward = harness.AddPendingGrad.backward, staticmethod(backward)
    try:
        yield
    finally:
        harness.AddPendingGrad.backward = staticmethod(stock)


def _verified(setup: Setup, run: int) -> tuple[bool, float, float]:
    """Whether a step of four answers to one prompt passes; its difference; and stock's noise."""
    prompt = setup.tokenizer.apply_chat_template(_question(setup, run), add_generation_prompt=True)["input_ids"]
    answers = [setup.tokenizer.encode(setup.problems[run + i][1])[:ANSWER] for i in range(4)]
    data = [{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer} for answer in answers]
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    has_passed, callback = True, centrifuge.PatchCallback(verify=True)
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        try:
            _train(setup, Trainer, TrainingArguments, setup.model(narrow=True), data, options, callbacks=[callback])
        except RuntimeError as error:
            if "is not the one without it" not in str(error):
                raise
            has_passed = False
    difference, noise = re.findall(r"by (\S+) of the gradient's norm.*moves it by (\S+), ", printed.getvalue())[0]
    return has_passed, float(difference), float(noise)


def verify(setup: Setup) -> None:
    runs = itertools.count()
    cases = {"right": (RIGHT_RUNS, contextlib.nullcontext), "a quarter lost": (WRONG_RUNS, _losing_a_quarter)}
    for name, (count, fault) in cases.items():
        with fault():
            passed, differences, noises = zip(*(_verified(setup, next(runs)) for _ in range(count)), strict=True)
        print(
            f"{name}: {sum(passed)} of {count} runs pass. The difference is {min(differences):.3f} to "
            f"{max(differences):.3f}, and stock's own noise about {statistics.median(noises):.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["gspo", "verify"])
    parser.add_argument("data", type=Path, help="a folder with gsm8k-train.jsonl")
    given = parser.parse_args()
    products = _with_fp32_products()
    {"gspo": gspo, "verify": verify}[given.what](Setup(harness.pick_device(None), given.data))
