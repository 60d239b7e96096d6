"""Tiny vision-language models, and micro-batches about images. An image is `(seed, its number of tokens)`."""

import torch
from models import tokens, without_noise
from tiny import tiny
from transformers import AutoModelForImageTextToText

IMAGE = 255


def _pixels(images, shape_of):
    return torch.cat([torch.randn(shape_of(n), generator=torch.Generator().manual_seed(seed)) for seed, n in images])


def _model(kind, **options):
    return without_noise(tiny(kind, AutoModelForImageTextToText, **options))


def _gemma3():
    vision = {"image_size": 16, "patch_size": 4}
    model = _model("gemma3", vision_config=vision, mm_tokens_per_image=4, image_token_index=IMAGE)
    return model, lambda ids, images: {
        "pixel_values": _pixels(images, lambda _: (1, 3, 16, 16)),
        "token_type_ids": (ids == IMAGE).long(),
    }


def _qwen(kind):
    """Its images have any even number of tokens."""
    vision = {"patch_size": 2, "deepstack_visual_indexes": [1]} if kind == "qwen3_vl" else {"patch_size": 2}
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    model = _model(kind, vision_config=vision, text_config=text, image_token_id=IMAGE)
    return model, lambda ids, images: {
        "pixel_values": _pixels(images, lambda n: (4 * n, 24)),
        "image_grid_thw": torch.tensor([[1, 4, n] for _, n in images]),
        "mm_token_type_ids": (ids == IMAGE).int(),
    }


def _got():
    vision = {"image_size": 32, "patch_size": 4, "output_channels": 16, "mlp_dim": 32, "window_size": 4}
    model = _model("got_ocr2", vision_config=vision, image_token_index=IMAGE)
    return model, lambda _, images: {"pixel_values": _pixels(images, lambda _: (1, 3, 32, 32))}


def _idefics3():
    """SmolVLM's type. Each row has one image."""
    model = _model("idefics3", vision_config={"image_size": 16, "patch_size": 4}, image_token_id=IMAGE)
    return model, lambda _, images: {"pixel_values": _pixels(images, lambda _: (1, 1, 3, 16, 16))}


def _paligemma():
    """Its prompt's tokens see each other."""
    model = _model(
        "paligemma",
        vision_config={"image_size": 8, "patch_size": 4, "projection_dim": 64},
        projection_dim=64,
        image_token_index=IMAGE,
    )
    return model, lambda ids, images: {
        "pixel_values": _pixels(images, lambda _: (1, 3, 8, 8)),
        "token_type_ids": torch.zeros_like(ids),
    }


def vision_model(kind):
    """The model, and what gives its inputs for token ids and the images in them."""
    makers = {"gemma3": _gemma3, "got": _got, "idefics3": _idefics3, "paligemma": _paligemma}
    return makers[kind]() if kind in makers else _qwen(kind)


def about_images(describe, images, size, prompt=120, length=140, per_row=1, left_padding=0):
    """Micro-batches of `size` rows. Each row takes the next `per_row` images, and all have one text for a prompt."""
    by_row = [images[start : start + per_row] for start in range(0, len(images), per_row)]
    ids = tokens(len(by_row), length)
    ids[:, :prompt], ids[:, prompt] = ids[0, :prompt].clone(), torch.arange(len(by_row)) + 3
    for row, own in zip(ids, by_row, strict=True):
        for i, (_, count) in enumerate(own):
            row[10 + 20 * i : 10 + 20 * i + count] = IMAGE
    batches = []
    for start in range(0, len(by_row), size):
        x = ids[start : start + size]
        mask = (torch.arange(length) >= left_padding).long().repeat(len(x), 1)
        batch = {"input_ids": x, "attention_mask": mask, "labels": x.masked_fill(torch.arange(length) < prompt, -100)}
        batches.append(batch | describe(x, [image for own in by_row[start : start + size] for image in own]))
    return batches
