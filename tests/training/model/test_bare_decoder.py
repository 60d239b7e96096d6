"""A decoder with no head, as `AutoModel` gives it."""

import copy
import pickle

import pytest
from models import build, gradient_error, grouped, tokens, words
from tiny import tiny
from transformers import AutoModel, BertConfig, BertModel

import centrifuge
from centrifuge.cli._shared.cases import word_tokenizer


def pooled(model, ids, mask):
    hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
    return (hidden * mask[..., None]).sum(1).sin().sum()


@pytest.mark.parametrize(("kind", "compact"), [("qwen3", None), ("qwen3", True), ("lfm2", None), ("gemma3", None)])
def test_its_gradient(kind, compact):
    stock, (ids, mask, _) = tiny(kind, AutoModel), grouped().values()
    model = pickle.loads(pickle.dumps(centrifuge.patch(copy.deepcopy(stock), compact=compact)))
    for each in (model, stock):
        pooled(each, ids, mask).backward()
    assert gradient_error(model, stock) < 1e-4
    rows = centrifuge.last_step(model).rows
    assert (rows["shared"], rows["padding"]) == (106, 11 if compact else 0)
    assert "forward" not in vars(centrifuge.unpatch(model))


def test_an_encoder_is_refused():
    with pytest.raises(TypeError, match="not a causal language model"):
        centrifuge.patch(BertModel(BertConfig(hidden_size=8, num_attention_heads=2, num_hidden_layers=1)))


def test_under_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    tokenizer = word_tokenizer(97)
    tokenizer.pad_token, tokenizer.chat_template = "w0", None
    for part in (tokenizer, build().model):
        part.save_pretrained(tmp_path)
    stock = library.SentenceTransformer(str(tmp_path), device="cpu").train()
    model = centrifuge.patch(copy.deepcopy(stock))
    texts = [f"{words(tokens(1, 40)[0])} w{i} {words(x[:i])}" for i, x in enumerate(tokens(6, 8, 2))]
    for each in (model, stock):
        features = getattr(each, "preprocess", each.tokenize)(texts)
        each(features)["sentence_embedding"].sin().sum().backward()
    assert gradient_error(model, stock) < 1e-4
    assert centrifuge.last_step(model).rows["shared"] == 5 * 40
