"""Trainers cut with no option, in their reference passes too, and make the stock update."""

import copy

import pytest
import torch
from cutting import PROMPT, answers, hybrid, joined, watch_calls
from models import gradient_error, is_before, tokens, words
from tiny import tiny
from trainers import SINGLY, assert_same_update, logged, trainer_of, update_of
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification

import centrifuge
from centrifuge.cli._shared.cases import word_tokenizer

trl = pytest.importorskip("trl")


def test_sft_with_verify(tmp_path, monkeypatch, capsys):
    data = [{name: x[0].tolist() for name, x in batch.items()} for batch in (*answers(), *answers(seed=2))]
    stock, calls = hybrid("qwen3_5_text"), watch_calls(monkeypatch)
    parts = {"callbacks": [centrifuge.PatchCallback(verify=True)]}
    ours = trainer_of("SFT", tmp_path, copy.deepcopy(stock), data, parts)
    assert_same_update(update_of(ours), update_of(trainer_of("SFT", tmp_path, stock, data)))
    assert logged(ours, "rows/cached") == pytest.approx([2 * PROMPT / (4 * 140)] * 2, abs=0.01)
    assert "within rounding" in capsys.readouterr().err
    assert calls


def test_a_reward_model(monkeypatch):
    stock, calls = tiny("qwen3_next", AutoModelForSequenceClassification, pad_token_id=0), watch_calls(monkeypatch)
    model, ids = centrifuge.patch(copy.deepcopy(stock)), joined(answers(8))["input_ids"]
    for each in (model, stock):
        each(ids, labels=torch.arange(8) % 2, use_cache=False).loss.backward()
    assert len(calls) == 2
    assert gradient_error(model, stock) < 1e-3


def _processor():
    from transformers import Idefics3ImageProcessorPil, Idefics3Processor

    made = word_tokenizer(200)
    made.pad_token, made.bos_token, made.eos_token = "w0", "w1", "w2"
    sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}, "do_image_splitting": False}
    template = (
        "{% for message in messages %}{% for part in message.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
    )
    return Idefics3Processor(Idefics3ImageProcessorPil(**sizes), made, image_seq_len=4, chat_template=template)


@pytest.mark.skipif(is_before("5.27"), reason="its image processor needs torchvision")
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.rare(when=lambda size: size == 1)
def test_grpo_on_two_images_with_one_question(size, tmp_path, monkeypatch):
    """TRL shuffles the completions, and they are put together again by their images."""
    from datasets import Dataset
    from PIL import Image

    processor, calls = _processor(), watch_calls(monkeypatch)
    vision = {"image_size": 16, "patch_size": 4}
    start = tiny("idefics3", AutoModelForImageTextToText, vision_config=vision, image_token_id=processor.image_token_id)
    start.save_pretrained(tmp_path / "start")
    prompt = [{"role": "user", "content": words(tokens(1, PROMPT)[0])}]
    data = Dataset.from_list([{"prompt": prompt, "image": Image.new("RGB", (16, 16), x)} for x in ("red", "blue")])
    options = SINGLY | {"num_generations": 8, "max_completion_length": 6, "beta": 0.1, "max_steps": 1}
    options |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": 16 // size}
    options["generation_kwargs"] = {"suppress_tokens": list(range(200, 256))}
    updates, rewards = [], []
    for patches in (True, False):
        model = AutoModelForImageTextToText.from_pretrained(tmp_path / "start")
        trainer = trl.GRPOTrainer(
            centrifuge.patch(model) if patches else model,
            lambda completion_ids, **_: [float(sum(x) % 7) for x in completion_ids],
            trl.GRPOConfig(tmp_path, **options),
            data,
            processing_class=processor,
        )
        updates.append(update_of(trainer))
        rewards.append(logged(trainer, "reward"))
    assert rewards[0] == rewards[1]
    assert_same_update(*updates)
    assert [rows for rows, _, has_images in calls if has_images] == [1] * 6  # the reference once, and the policy twice
