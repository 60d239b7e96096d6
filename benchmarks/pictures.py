"""The headline's job with images: a model is rewarded for naming the colours of three discs."""

import random
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = "red", "green", "blue", "yellow", "purple", "orange"
QUESTION = "This picture shows some discs on a white ground. Name the colour of each disc, from left to right."
SIDE = 512  # the picture is one tile of the model's


def model_and_processor(device: torch.device) -> tuple[Any, Any]:
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype, device_map=device)
    return model, AutoProcessor.from_pretrained(MODEL, do_image_splitting=False, size={"longest_edge": SIDE})


def record(seed: int) -> dict[str, Any]:
    colours = random.Random(seed).sample(COLOURS, 3)
    image = Image.new("RGB", (SIDE, SIDE), "white")
    for i, colour in enumerate(colours):
        ImageDraw.Draw(image).circle((SIDE * (2 * i + 1) // 6, SIDE // 2), SIDE // 8, colour)
    return {"prompt": [{"role": "user", "content": QUESTION}], "image": image, "colours": colours}


def colours_named(completions: list[Any], colours: list[list[str]], **_: Any) -> list[float]:
    texts = [completion[0]["content"].lower() for completion in completions]
    return [sum(x in text for x in own) / len(own) for text, own in zip(texts, colours, strict=True)]
