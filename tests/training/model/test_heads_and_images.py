"""Classifiers, reward models, and models with images in the batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from images import IMAGE, vision_model
from models import FAMILIES, SHAPE, gradient_error, grouped, is_before, oracle_forward, step_error, tokens
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    LlamaConfig,
)

import centrifuge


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


def with_images(kind):
    stock, describe = vision_model(kind)
    inputs = grouped()
    inputs["input_ids"][:, 5:9], inputs["labels"][:, :12] = IMAGE, -100
    return stock, inputs | describe(inputs["input_ids"], [(seed, 4) for seed in range(4)])


@pytest.mark.parametrize("kind", ["gemma3", "qwen2_5_vl", "qwen3_vl", "got"])
@pytest.mark.filterwarnings("ignore:Centrifuge (computes|does not share) .*(every copy|embedding)")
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
@pytest.mark.filterwarnings("ignore:Centrifuge does not share .*different embeddings")
def test_with_a_frozen_encoder_one_image_is_computed_once(same):
    stock, inputs = with_images("gemma3")
    stock.requires_grad_(False).get_decoder().layers.requires_grad_(True)
    inputs["pixel_values"][1:] = inputs["pixel_values"][0] if same else inputs["pixel_values"][1:]
    model = centrifuge.patch(copy.deepcopy(stock), 0)
    for each in (model, stock):
        each(**inputs, use_cache=False).loss.backward()
    assert gradient_error(model, stock) < 1e-3
    assert centrifuge.last_step(model).rows["shared"] == (106 if same else 0)
