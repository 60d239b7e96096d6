"""GRPO on a vision-language model whose tower trains: each step's time and rewards, with Centrifuge and without.

Each step has one picture of coloured discs, and eight completions, one to a micro-batch. They are rewarded for naming
the colours. The two trainers take turns, and get the same seeds.
"""

import argparse
import random
import statistics
import tempfile
from contextlib import ExitStack
from typing import Any

import jobs
import torch
import trl
from datasets import Dataset
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import centrifuge
from centrifuge.cli._bench import harness

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = "red", "green", "blue", "yellow", "purple", "orange"
QUESTION = "This picture shows some discs on a white ground. Name the colour of each disc, from left to right."
SIDE, GROUP = 512, 8  # the picture is one tile of the model's


def _record(seed: int) -> dict[str, Any]:
    colours = random.Random(seed).sample(COLOURS, 3)
    image = Image.new("RGB", (SIDE, SIDE), "white")
    for i, colour in enumerate(colours):
        ImageDraw.Draw(image).circle((SIDE * (2 * i + 1) // 6, SIDE // 2), SIDE // 8, colour)
    return {"prompt": [{"role": "user", "content": QUESTION}], "image": image, "colours": colours}


def _trainer(options: argparse.Namespace, folder: str, rewards: list[list[float]], patches: bool) -> Any:
    def reward(completions: list[Any], colours: list[list[str]], **_: Any) -> list[float]:
        texts = [completion[0]["content"].lower() for completion in completions]
        rewards.append([sum(x in text for x in own) / len(own) for text, own in zip(texts, colours, strict=True)])
        return rewards[-1]

    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(options.model, do_image_splitting=False, size={"longest_edge": SIDE})
    arguments = trl.GRPOConfig(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=GROUP,
        num_generations=GROUP,
        max_completion_length=24,
        max_steps=1000,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    data = Dataset.from_list([_record(seed) for seed in range(16)])
    model = centrifuge.patch(model) if patches else model
    return trl.GRPOTrainer(model, reward, arguments, data, processing_class=processor)


def main(options: argparse.Namespace) -> None:
    harness.keep_freed_memory()
    setup = jobs.Setup(harness.pick_device(None), None, options.steps)
    rewards: dict[str, list[list[float]]] = {jobs.STOCK: [], jobs.OURS: []}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        trainers = {name: _trainer(options, folder, own, name == jobs.OURS) for name, own in rewards.items()}
        seconds = setup.in_turns({name: jobs.stepping(setup, each, stack) for name, each in trainers.items()})
    print(harness.describe(harness.hardware(setup.device)))
    for name, own in rewards.items():
        print(f"{name}: mean rewards {', '.join(f'{statistics.mean(step):.3f}' for step in own)}")
        print(f"{name}: seconds after the first step {', '.join(f'{x:.1f}' for x in seconds[name])}")
    ratios = [ours / stock for ours, stock in zip(seconds[jobs.OURS], seconds[jobs.STOCK], strict=True)]
    print(f"a step takes {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) of stock's time")
    print(f"every completion has stock's reward: {rewards[jobs.OURS] == rewards[jobs.STOCK]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=3, help="that are timed, after a first one")
    main(parser.parse_args())
