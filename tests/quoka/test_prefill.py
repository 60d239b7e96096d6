"""`patch_prefill` against each model's own eager attention, masked to the keys that the reference keeps."""

import copy
import pickle
import threading

import pytest
import torch
from backends import TRITON, device_of
from models import FAMILIES, build, sparse_oracle, step_error, tokens
from transformers import AttentionInterface, AttentionMaskInterface, AutoModel, DynamicCache, StaticCache
from transformers.masking_utils import flash_attention_mask

import centrifuge
from centrifuge._hf.cache import cache_argument
from centrifuge._quoka import on_cpu

OPTIONS = {"budget": 16, "chunk": 8, "queries": 4, "dense_tail": 4, "rule": "pooled"}
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def kernel(spy):
    return spy(on_cpu, "attention")


def pair(family="llama", options=None, **overrides):
    stock = build(family, **overrides).eval()
    return centrifuge.patch_prefill(copy.deepcopy(stock), **OPTIONS | (options or {})), stock


def oracle(stock, ids, **options):
    return sparse_oracle(stock, ids, **OPTIONS | options)


def generated(model, ids, **options):
    return torch.stack(model.generate(ids, **GREEDY, **options).logits, 1)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"mistral"}))
def test_families(family, kernel):
    (model, stock), ids = pair(family, attn_implementation="eager"), tokens(2, 61)
    got = model(ids).logits
    torch.testing.assert_close(got, oracle(stock, ids), **CLOSE)
    assert (got - stock(ids).logits).abs().max() > 1e-2
    assert len(kernel) == (1 if "layer_types" in FAMILIES[family] else 2)


def test_a_model_may_probe_with_all_queries(kernel):
    options = {"rule": "all", "queries": None}
    (model, stock), ids = pair(options=options), tokens(2, 61)
    torch.testing.assert_close(model(ids).logits, oracle(stock, ids, **options), **CLOSE)
    assert [call[4].rule.name for call in kernel] == ["all"] * 2


@pytest.mark.parametrize("backend", ["reference", TRITON])
def test_other_back_ends_with_attention_sinks(backend, kernel):
    (model, stock), ids = pair("gpt_oss", {"backend": backend, "rule": "paper"}), tokens(1, 40)
    got = model.to(device_of(backend))(ids.to(device_of(backend))).logits
    torch.testing.assert_close(got.cpu(), oracle(stock, ids, rule="paper"), **CLOSE)
    assert not kernel


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("length", [1, 16, 19, 28])  # at 28, the last chunk before the tail starts at 16
def test_prompts_that_lose_no_key_are_bit_for_bit_stock(attention, length, kernel):
    (model, stock), ids = pair(attn_implementation=attention), tokens(2, length)
    assert torch.equal(generated(model, ids), generated(stock, ids))
    assert not kernel


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("piece", [None, 8, 24])
@pytest.mark.parametrize("options", [{}, {"rule": "paper", "dense_tail": 0, "budget": 0.3}])
@pytest.mark.rare(when=lambda family, piece: family != "llama" and piece != 8)
def test_generate_is_a_sparse_prompt_and_exact_decoding(family, cache, piece, options, kernel):
    (model, stock), ids = pair(family, options), tokens(2, 58)
    out = model.generate(ids, **GREEDY, cache_implementation=cache, prefill_chunk_size=piece)
    want = oracle(stock, out.sequences[:, :-1], **options, prompt_length=58)[:, -4:]
    torch.testing.assert_close(torch.stack(out.logits, 1), want, **CLOSE)
    assert min(call[0].shape[2] for call in kernel) > 1


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("piece", "padding"), [(None, [0, 3, 21, 50]), (16, [0, 8, 24, 48])])
def test_a_padded_row_generates_as_it_does_alone(attention, cache, piece, padding):
    model, ids = pair("gemma3_text", attn_implementation=attention)[0], tokens(4, 61)
    mask = (torch.arange(61) >= torch.tensor(padding)[:, None]).long()
    got = generated(model, ids * mask, attention_mask=mask, cache_implementation=cache, prefill_chunk_size=piece)
    for row, start in enumerate(padding):
        torch.testing.assert_close(got[row], generated(model, ids[row : row + 1, start:])[0], **CLOSE)


@pytest.mark.parametrize("form", ["2-D", "bool", "additive"])
def test_right_padding(form):
    model, ids = pair()[0], tokens(2, 61)
    mask = torch.arange(61) < torch.tensor([[61], [43]])
    square = (torch.ones(61, 61).tril().bool() & mask[:, None] & mask[..., None])[:, None]
    mask = {"2-D": mask, "bool": square, "additive": torch.where(square, 0.0, -1e9)}[form]
    torch.testing.assert_close(model(ids, attention_mask=mask).logits[1, :43], model(ids[1:, :43]).logits[0], **CLOSE)


@pytest.mark.parametrize("static", [False, True])
def test_a_prompt_fed_by_hand_pays_for_one_tail(static):
    (model, stock), ids = pair("gemma3_text"), tokens(1, 66)
    cache = StaticCache(config=model.config, max_cache_len=100) if static else DynamicCache(config=model.config)
    pieces = [model(piece, **cache_argument(model, cache), prompt_length=66).logits for piece in ids.split(16, 1)]
    torch.testing.assert_close(torch.cat(pieces, 1), oracle(stock, ids), **CLOSE)


def test_later_turns_of_a_padded_batch_and_no_state_between_requests(kernel):
    model, first, second = pair()[0], tokens(2, 40), tokens(2, 30, seed=2)
    masks = [(torch.arange(n) >= torch.tensor([[0], [pad]])).long() for n, pad in ((40, 5), (30, 3))]

    def conversation(turns, masks):
        cache = DynamicCache(config=model.config)
        positions = (masks[0].cumsum(1) - 1).clamp(min=0)
        model(turns[0], attention_mask=masks[0], position_ids=positions, **cache_argument(model, cache))
        model.generate(tokens(3, 77, seed=3), max_new_tokens=1)  # another request comes between
        return generated(model, torch.cat(turns, 1), attention_mask=torch.cat(masks, 1), **cache_argument(model, cache))

    got = conversation([first, second], masks)
    assert [(q.shape[2], k.shape[2]) for q, k, *_ in kernel[-2:]] == [(30, 70)] * 2
    alone = [first[1:, 5:], second[1:, 3:]]
    torch.testing.assert_close(got[1], conversation(alone, list(map(torch.ones_like, alone)))[0], **CLOSE)


@pytest.mark.parametrize("way", [{"use_cache": False}, {"prompt_lookup_num_tokens": 3}])
def test_other_ways_to_decode_stay_exact(way):
    model, ids = pair(options={"rule": "paper", "dense_tail": 0})[0], torch.arange(3, 97).repeat(2)[None, :150]
    torch.testing.assert_close(generated(model, ids, **way), generated(model, ids), **CLOSE)


def test_embeddings_and_beams(kernel):
    model, ids = pair()[0], tokens(1, 50)
    embedded = generated(model, None, inputs_embeds=model.get_input_embeddings()(ids))
    torch.testing.assert_close(embedded, generated(model, ids), **CLOSE)
    torch.testing.assert_close(generated(model, ids, num_beams=2)[0, 0], embedded[0, 0], **CLOSE)
    assert len(kernel) == 6


@pytest.mark.parametrize("length", [39, 40, 41])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_sliding_windows_stay_exact_around_their_length_and_say_so(length, cache, kernel):
    (model, stock), ids = pair("mistral", sliding_window=40), tokens(2, length)
    with pytest.warns(UserWarning, match="no full-attention layer"):
        got = generated(model, ids, cache_implementation=cache)
    assert torch.equal(got, generated(stock, ids, cache_implementation=cache))
    assert not kernel


def test_a_window_longer_than_the_context_is_none():
    (model, stock), ids = pair("phi3", sliding_window=512), tokens(2, 50)
    torch.testing.assert_close(model(ids).logits, oracle(stock, ids), **CLOSE)


def test_exact_layers_see_the_name_that_the_model_was_loaded_with():
    """Flash attention picks its kernel by that name."""
    names = []

    def attention(module, q, k, v, attention_mask, **_):
        names.append(module.config._attn_implementation)
        return q.transpose(1, 2), None

    AttentionInterface.register("like flash", attention)
    AttentionMaskInterface.register("like flash", flash_attention_mask)
    model = pair("gemma3_text")[0]
    model.config._attn_implementation_internal = "like flash"
    model(tokens(1, 50))
    assert names == ["like flash"]


@pytest.mark.parametrize("order", [1, -1])
def test_both_patches_each_in_its_mode(order, kernel):
    stock, ids = build(), tokens(2, 50)
    model = copy.deepcopy(stock)
    for patch in [centrifuge.patch, lambda model: centrifuge.patch_prefill(model, **OPTIONS)][::order]:
        assert patch(model) is model
    with torch.enable_grad():
        assert step_error(model, stock, ids, input_ids=ids) < 1e-5
    assert torch.equal(model(ids).logits, stock(ids).logits)
    assert not kernel
    torch.testing.assert_close(model.eval()(ids).logits, oracle(stock.eval(), ids), **CLOSE)
    assert centrifuge.unpatch(model) is model
    assert torch.equal(model(ids).logits, stock(ids).logits)
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()


@pytest.mark.parametrize("length", [5, 50])
def test_eval_mode_refuses_gradients(length):
    model, ids = pair()[0], tokens(1, length)
    with torch.enable_grad():
        loss = model(ids, labels=ids).loss
        with pytest.raises(RuntimeError, match=r"no gradient.*model\.train\(\)"):
            loss.backward()
    assert loss == model(ids, labels=ids).loss


def test_copies_saves_and_new_settings(tmp_path):
    (model, stock), ids = pair(), tokens(1, 50)
    want, copies = generated(model, ids), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.save_pretrained(tmp_path)
    assert "centrifuge" not in (tmp_path / "config.json").read_text()
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert torch.equal(generated(centrifuge.patch_prefill(model, budget=64), ids), generated(stock, ids))
    model.lm_head.weight.zero_()
    for each in copies:
        assert torch.equal(generated(each, ids), want)


def test_peft_autocast_and_compile(kernel):
    peft = pytest.importorskip("peft")
    (model, stock), ids = pair(), tokens(1, 50)
    adapted = centrifuge.patch_prefill(peft.get_peft_model(stock, peft.LoraConfig(task_type="CAUSAL_LM")), **OPTIONS)
    torch.testing.assert_close(generated(adapted.eval(), ids, prefill_chunk_size=8), generated(model, ids), **CLOSE)
    cache = DynamicCache(config=model.config)
    want = model(ids, **cache_argument(model, cache)).logits
    assert torch.equal(torch.compile(model, backend="eager")(ids).logits, want)
    torch.compiler.reset()
    torch.compile(model, backend="eager", fullgraph=True)(ids[:, :1], **cache_argument(model, cache))
    with torch.autocast("cpu"):
        model(ids)
    assert kernel[-1][0].dtype == torch.bfloat16


def test_a_twin_with_the_same_config_stays_dense_in_another_thread():
    (model, stock), ids, got = pair(), tokens(1, 50), []
    twin = copy.deepcopy(stock, {id(stock.config): model.config})

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: got.append(twin(ids).logits))
        thread.start()
        thread.join()

    model.model.layers[1].register_forward_pre_hook(meanwhile)
    torch.testing.assert_close(model(ids).logits, oracle(stock, ids), **CLOSE)
    assert torch.equal(got[0], stock(ids).logits)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"position_ids": torch.arange(50)[None] % 20, "use_cache": False}, "packed sequences"),
        ({"attention_mask": torch.ones(1, 1, 50, 50, dtype=torch.bool)}, "look ahead"),
        ({"attention_mask": torch.full((1, 1, 50, 50), -1e9).triu(1) - 0.5}, "a bias"),
        ({"cu_seq_lens_q": torch.tensor([0, 20, 50])}, "packed into one row"),
        ({"output_attentions": True}, "output_attentions"),
    ],
)
def test_unsupported_calls_name_the_cause_and_leave_the_model_whole(inputs, message):
    (model, stock), ids = pair(), tokens(1, 50)
    with pytest.raises(NotImplementedError, match=f"{message}.*unpatch"):
        model(ids, **inputs)
    assert model.config._attn_implementation == "sdpa"
    torch.testing.assert_close(model(ids).logits, oracle(stock, ids), **CLOSE)


def test_a_failed_patch_changes_nothing():
    for model, options, error in (
        (build(), {"budget": -1}, ValueError),
        (build(), {"backend": "fast"}, ValueError),
        (build("bloom"), {}, NotImplementedError),
        (AutoModel.from_config(build().config), {}, TypeError),
        (torch.nn.Linear(2, 2), {}, TypeError),
    ):
        before = [set(vars(module)) for module in model.modules()]
        with pytest.raises(error):
            centrifuge.patch_prefill(model, **options)
        assert [set(vars(module)) for module in model.modules()] == before
