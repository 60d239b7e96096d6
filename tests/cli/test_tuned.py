"""What a command loads of an adapter is what the user had in memory when training ended."""

import json

import pytest
import torch
import transformers
from backends import relative_error
from models import VOCAB, build, tokens, words
from tiny import tiny
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
)
from tuning import NEW_TEMPLATE, chats, loaded, lora, peft, save_base, texts, tuned, tuned_by_trainer

from centrifuge.cli._main import main
from centrifuge.cli._shared.loading import Source

pytestmark = pytest.mark.filterwarnings("ignore")
on_both_bases = pytest.mark.parametrize("has_4_bits", [False, True], ids=["dense", "4 bits"])
NEW = [VOCAB, VOCAB + 1]
WAYS = {
    "modules_to_save": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "the embedding alone": {"modules_to_save": ["embed_tokens"]},
    "the head alone": {"modules_to_save": ["lm_head"]},
    "tied modules_to_save": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "trainable tokens": {"trainable_token_indices": NEW},
    "tokens and head": {"trainable_token_indices": {"embed_tokens": NEW}, "modules_to_save": ["lm_head"]},
    "LoRA on both": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "tied LoRA": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "not trained": {},
}


def exported(adapter, auto=AutoModelForCausalLM):
    out = adapter.folder.with_name("out")
    assert main(["export", str(adapter.folder), str(out)]) == 0
    return auto.from_pretrained(out), AutoTokenizer.from_pretrained(out)


def ends(config):
    return {config.eos_token_id} if isinstance(config.eos_token_id, int) else set(config.eos_token_id or ())


@torch.no_grad()
def assert_as_tuned(model, tokenizer, adapter):
    wanted = getattr(adapter.tokenizer, "tokenizer", adapter.tokenizer)
    for name in ("special_tokens_map", "chat_template"):
        assert getattr(tokenizer, name) == getattr(wanted, name)
    assert tokenizer.get_vocab() == wanted.get_vocab()
    ids = torch.cat([tokens(2, 8), torch.full((2, 1), len(wanted) - 1)], 1)
    assert relative_error(model(input_ids=ids).logits, adapter.model(input_ids=ids).logits) < 1e-4
    assert model.config.get_text_config().pad_token_id == adapter.model.config.get_text_config().pad_token_id
    if model.can_generate():
        assert ends(model.generation_config) == ends(adapter.model.generation_config)
        assert model.generation_config.pad_token_id == adapter.model.generation_config.pad_token_id
        texts = [x.generate(input_ids=ids, max_new_tokens=6, do_sample=False) for x in (model, adapter.model)]
        assert torch.equal(*texts)


def assert_everywhere(adapter, auto=AutoModelForCausalLM):
    """In the loader of all commands, and in an export."""
    source = Source(str(adapter.folder))
    assert_as_tuned(source.model(must_generate=False), source.tokenizer, adapter)
    assert_as_tuned(*exported(adapter, auto), adapter)


def with_new_tokens(tmp_path, way, is_tied, has_4_bits):
    model, tokenizer = loaded(save_base(tmp_path / "base", tie_word_embeddings=is_tied), has_4_bits)
    tokenizer.add_special_tokens({"eos_token": "<end>", "pad_token": "<pad>"})
    tokenizer.chat_template = NEW_TEMPLATE
    # With LoRA on the embedding alone, PEFT saves no head. Its new rows must then be the default ones.
    model.resize_token_embeddings(len(tokenizer), mean_resizing=way == "tied LoRA")
    return tuned_by_trainer(tmp_path / "adapter", model, tokenizer, lora(**WAYS[way]))


@on_both_bases
@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.rare(when=lambda way, is_tied, has_4_bits: is_tied != has_4_bits and way != "modules_to_save")
def test_new_tokens(way, is_tied, has_4_bits, tmp_path):
    if way == "tokens and head" and is_tied:
        pytest.skip("PEFT cannot train this")
    assert_everywhere(with_new_tokens(tmp_path, way, is_tied, has_4_bits))
    assert (tmp_path / "out/LICENSE").read_text() == "Free"


@on_both_bases
def test_another_end_token_stops_generation(has_4_bits, tmp_path):
    model, tokenizer = loaded(save_base(tmp_path / "base"), has_4_bits)
    config = lora(modules_to_save=["lm_head"])
    data = [{"text": "w8 w9 "}] * 4
    adapter = tuned(
        tmp_path / "adapter", model, tokenizer, config, data, eos_token="w7", max_steps=20, learning_rate=0.05
    )
    assert_everywhere(adapter)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.generate(torch.tensor([[8]]), max_new_tokens=9).tolist() == [[8, 9, 7]]


def test_the_end_of_a_turn_stops_generation(tmp_path):
    """The template's end of a turn is not the tokenizer's end token."""
    model, tokenizer = loaded(save_base(tmp_path / "base"), False)
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = NEW_TEMPLATE
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model, _ = exported(tuned(tmp_path / "adapter", model, tokenizer, lora(), chats()))
    assert ends(model.generation_config) == {2, VOCAB}


@on_both_bases
def test_generation_settings(has_4_bits, tmp_path):
    """A 4-bit model saves them with its adapter. transformers would refuse to save these, with no sampling."""
    model, tokenizer = loaded(save_base(tmp_path / "base"), has_4_bits)
    model.generation_config.temperature, model.generation_config.repetition_penalty = 0.6, 1.3
    adapter = tuned(tmp_path / "adapter", model, tokenizer, lora(), texts())
    if not has_4_bits:
        model.generation_config.to_json_file(adapter.folder / "generation_config.json")
    assert_everywhere(adapter)
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["temperature"] == 0.6


def test_new_tokens_that_were_saved_without_the_embedding(tmp_path, capsys):
    adapter = with_new_tokens(tmp_path, "trainable tokens", is_tied=True, has_4_bits=False)
    adapter.model.save_pretrained(adapter.folder, save_embedding_layers=False)
    assert_everywhere(adapter)
    assert "has 2 more tokens than its base" in capsys.readouterr().err


def test_the_other_commands_take_new_tokens(tmp_path):
    adapter = with_new_tokens(tmp_path, "modules_to_save", is_tied=True, has_4_bits=False)
    exported(adapter)
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": [5, VOCAB + 1, VOCAB]}))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, texts(" <end>"))))
    commands = {
        "score {0}/ids.jsonl --model {0}/adapter --out {0}/scored.jsonl --device cpu": (0,),
        "compare {0}/adapter {0}/out --data {0}/a.jsonl --device cpu": (0, 3),
        "quantize {0}/adapter {0}/small": (0,),
    }
    for command, statuses in commands.items():
        assert main(command.format(tmp_path).split()) in statuses
    assert AutoTokenizer.from_pretrained(tmp_path / "small").eos_token == "<end>"
    assert VOCAB in ends(transformers.GenerationConfig.from_pretrained(tmp_path / "small"))


@on_both_bases
def test_a_reward_model(has_4_bits, tmp_path, capsys):
    auto, base = AutoModelForSequenceClassification, save_base(tmp_path / "base")
    model, tokenizer = loaded(base, has_4_bits, auto, num_labels=1)
    tokenizer.pad_token = "w9"
    data = [{"chosen": words(x), "rejected": words(x.flip(0))} for x in tokens(4, 8)]
    adapter = tuned(tmp_path / "adapter", model, tokenizer, lora(task_type="SEQ_CLS"), data, "Reward")
    assert_everywhere(adapter, auto)
    (tmp_path / "a.txt").write_text("w3 w4")
    assert main(["score", str(tmp_path / "a.txt"), "--model", str(adapter.folder), "--out", str(tmp_path / "b")]) == 2
    assert "it is an adapter of a LlamaForSequenceClassification" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "auto", "task", "options"),
    [
        ("bert", "AutoModelForTokenClassification", "TOKEN_CLS", {"id2label": dict(enumerate("OBI"))}),
        ("roberta", "AutoModelForSequenceClassification", "SEQ_CLS", {"id2label": dict(enumerate("abc"))}),
        ("bert", "AutoModelForQuestionAnswering", "QUESTION_ANS", {}),
        ("bert", "AutoModelForMaskedLM", None, {}),
        ("t5", "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM", {}),
        ("llama", "AutoModel", "FEATURE_EXTRACTION", {}),
    ],
)
def test_pefts_other_tasks(kind, auto, task, options, tmp_path):
    auto, ids = getattr(transformers, auto), {"input_ids": tokens(2, 8)}
    ids |= {"decoder_input_ids": tokens(2, 4)} if kind == "t5" else {}
    whole = {"t5": auto, "llama": AutoModelForCausalLM}.get(kind, transformers.AutoModelForMaskedLM)
    model = auto.from_pretrained(save_base(tmp_path / "base", tiny(kind, whole)), **options)
    config = peft.LoraConfig(task_type=task, init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    model.config.save_pretrained(tmp_path / "adapter")
    assert main(["export", str(tmp_path / "adapter"), str(tmp_path / "out")]) == 0
    found = auto.from_pretrained(tmp_path / "out")
    assert relative_error(found(**ids)[0], model(**ids)[0]) < 1e-4
    assert found.config.id2label == model.config.id2label


def save_vision_base(folder):
    sizes = {"vision_config": {"image_size": 28, "patch_size": 14}, "text_config": {"vocab_size": VOCAB + 1}}
    save_base(folder, tiny("llava", AutoModelForImageTextToText, image_token_index=VOCAB, **sizes))
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens={"image_token": "<image>"})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    options = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    transformers.LlavaProcessor(images, tokenizer, chat_template=tokenizer.chat_template, **options).save_pretrained(
        folder
    )
    return folder


@on_both_bases
@pytest.mark.parametrize("saved", ["processor", "tokenizer"])
def test_a_vision_language_model(saved, has_4_bits, tmp_path):
    image = pytest.importorskip("PIL.Image").effect_noise((40, 30), 60).convert("RGB")
    auto, base = AutoModelForImageTextToText, save_vision_base(tmp_path / "base")
    model, processor = loaded(base, has_4_bits, auto)[0], AutoProcessor.from_pretrained(base)
    processor.tokenizer.add_special_tokens({"eos_token": "<end>"})
    processor.chat_template = processor.tokenizer.chat_template = NEW_TEMPLATE
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    config, given = lora(**WAYS["modules_to_save"]), processor if saved == "processor" else processor.tokenizer
    adapter = tuned(tmp_path / "adapter", model, given, config, texts())
    assert_everywhere(adapter, auto)
    found = AutoProcessor.from_pretrained(tmp_path / "out")
    assert found.chat_template == NEW_TEMPLATE
    inputs = [x(images=image, text="w3 <image> <end>", return_tensors="pt") for x in (found, processor)]
    logits = auto.from_pretrained(tmp_path / "out")(**inputs[0]).logits
    assert relative_error(logits, adapter.model(**inputs[1]).logits) < 1e-4


def test_a_dense_base_in_16_bits_is_merged_in_the_dtype_that_is_asked_for(tmp_path):
    base = save_base(tmp_path / "base", build().bfloat16())
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), lora())
    for p in (p for name, p in model.named_parameters() if "lora_B" in name):
        p.data.normal_(0, 1e-4)  # a change that bf16 would round away
    model.save_pretrained(tmp_path / "adapter")
    assert main(["export", str(tmp_path / "adapter"), str(tmp_path / "out"), "--dtype", "float32"]) == 0
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert relative_error(found(tokens()).logits, model(tokens()).logits) < 1e-5
