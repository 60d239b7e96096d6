"""Classifiers, reward models, and models with images in the batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import FAMILIES, SHAPE, gradient_error, grouped, is_before, oracle_forward, step_error, tokens
from tiny import tiny
from transformers import (
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    LlamaConfig,
)

import centrifuge

IMAGE = 255


def classifier(auto, labels):
    torch.manual_seed(0)
    config = LlamaConfig(**SHAPE, **FAMILIES["llama"], num_labels=labels, classifier_dropout=0.0)
    return auto.from_config(config).train()


@pytest.mark.parametrize("drop", [0, 0.5])
def test_a_sequence_classifier(drop):
    stock, inputs, labels = classifier(AutoModelForSequenceClassification, 3), grouped(), torch.tensor([0, 2, 1, 1])
    inputs = {"input_ids": inputs["input_ids"] * inputs["attention_mask"], "attention_mask": inputs["attention_mask"]}
    model = centrifuge.patch(copy.deepcopy(stock), drop)
    (loss := model(**inputs, labels=labels).loss).backward()
    step = centrifuge.last_step(model)
    (want := oracle_forward(stock, step.keep, **inputs, labels=labels).loss).backward()
    torch.testing.assert_close(loss, want)
    assert gradient_error(model, stock) < 1e-4
    assert step.keep[range(4), [47, 43, 47, 40]].all()
    assert (step.rows["padding"], step.rows["shared"], step.rows["dropped"] > 20) == (11, 106, bool(drop))


@pytest.mark.parametrize("drop", [0, 0.5])
def test_a_token_classifier(drop):
    stock, labels = classifier(AutoModelForTokenClassification, 5), tokens(seed=3) % 5
    model = centrifuge.patch(copy.deepcopy(stock), drop, "random")
    model(tokens(), labels=labels).loss.backward()
    keep = centrifuge.last_step(model).keep
    logits = oracle_forward(stock, keep, input_ids=tokens()).logits
    F.cross_entropy(logits[keep], labels[keep]).backward()
    assert keep.sum() == 72 * (1 - drop)
    assert gradient_error(model, stock) < 1e-4


def _gemma3():
    vision = {"image_size": 16, "patch_size": 4}
    model = tiny(
        "gemma3", AutoModelForImageTextToText, vision_config=vision, mm_tokens_per_image=4, image_token_index=IMAGE
    )
    return (
        model,
        4,
        lambda ids: {"pixel_values": torch.randn(len(ids), 3, 16, 16), "token_type_ids": (ids == IMAGE).long()},
    )


def _qwen(kind):
    vision = {"patch_size": 2, "deepstack_visual_indexes": [1]} if kind == "qwen3_vl" else {"patch_size": 2}
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    model = tiny(kind, AutoModelForImageTextToText, vision_config=vision, text_config=text, image_token_id=IMAGE)
    return (
        model,
        4,
        lambda ids: {
            "pixel_values": torch.randn(16 * len(ids), 24),
            "image_grid_thw": torch.tensor([[1, 4, 4]] * len(ids)),
            "mm_token_type_ids": (ids == IMAGE).int(),
        },
    )


def _got():
    vision = {"image_size": 32, "patch_size": 4, "output_channels": 16, "mlp_dim": 32, "window_size": 4}
    model = tiny("got_ocr2", AutoModelForImageTextToText, vision_config=vision, image_token_index=IMAGE)
    return model, 4, lambda ids: {"pixel_values": torch.randn(len(ids), 3, 32, 32)}


VISION = {
    "gemma3": _gemma3,
    "qwen2_5_vl": lambda: _qwen("qwen2_5_vl"),
    "qwen3_vl": lambda: _qwen("qwen3_vl"),
    "got": _got,
}


def with_images(kind):
    stock, count, images = VISION[kind]()
    inputs = grouped()
    inputs["input_ids"][:, 5 : 5 + count], inputs["labels"][:, :12] = IMAGE, -100
    return stock, inputs | images(inputs["input_ids"])


@pytest.mark.parametrize("kind", VISION)
@pytest.mark.filterwarnings("ignore:Centrifuge computes .*(every copy|the embedding)")
def test_images_in_the_batch(kind):
    stock, inputs = with_images(kind)
    model = centrifuge.patch(copy.deepcopy(stock), 0)
    losses = [each(**inputs, use_cache=False).loss for each in (model, stock)]
    torch.autograd.backward(losses)
    torch.testing.assert_close(*losses)
    assert gradient_error(model, stock) < 1e-3
    assert centrifuge.last_step(model).rows["padding"] == 11
    if kind == "gemma3" and is_before("5.17"):
        pytest.skip("it has a loss of its own, so filtering is refused")
    assert step_error(centrifuge.patch(model, 0.5), stock, **inputs) < 1e-3
    assert centrifuge.last_step(model).rows["dropped"] > 20


@pytest.mark.parametrize("same", [False, True])
@pytest.mark.filterwarnings("ignore:Centrifuge computes .*the embedding")
def test_with_a_frozen_encoder_one_image_is_computed_once(same):
    stock, inputs = with_images("gemma3")
    stock.requires_grad_(False).get_decoder().layers.requires_grad_(True)
    inputs["pixel_values"][1:] = inputs["pixel_values"][0] if same else inputs["pixel_values"][1:]
    model = centrifuge.patch(copy.deepcopy(stock), 0)
    for each in (model, stock):
        each(**inputs, use_cache=False).loss.backward()
    assert gradient_error(model, stock) < 1e-3
    assert centrifuge.last_step(model).rows["shared"] == (106 if same else 0)
