"""`centrifuge compare` on models. Its figures are checked against plain forward passes."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from models import tokens, words
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaForCausalLM

pytest.importorskip("scipy")
pytest.importorskip("tabulate")

import centrifuge
from centrifuge._bof4 import on_cpu
from centrifuge._hf.cache import cache_argument
from centrifuge._quoka import on_cpu as quoka_on_cpu
from centrifuge.cli._compare import command as compare_command
from centrifuge.cli._compare import models, samples
from centrifuge.cli._main import main
from centrifuge.cli._shared.cases import word_tokenizer

SAMPLE = Path(__file__).parents[1] / "samples/compare-v1.json"


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def greedy(model, ids, new):
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_PROBE_TOKENS", 3)

    def run(*arguments, status=None):
        code = main(["compare", *map(str, arguments), "--device", "cpu", "--out", str(tmp_path / "out.json")])
        assert code != 2
        result = json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)
        assert (code == 1, code != 3) == (result["verdict"]["significant"], result["verdict"]["could_fail"])
        assert status in (None, code)
        return result

    return run


@pytest.fixture(scope="module")
def own_words(saved_llama):
    """Eight prompts of six tokens, each with the model's own continuation, which it must like best."""
    return greedy(load(saved_llama), tokens(8, 6), 24)


@pytest.fixture(scope="module")
def damaged(saved_llama, tmp_path_factory):
    """Saved without a tokenizer."""
    model, folder = load(saved_llama), tmp_path_factory.mktemp("damaged")
    torch.manual_seed(1)
    model.lm_head.weight.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def pairs(own_words, tmp_path):
    return lines(tmp_path / "pairs.jsonl", [{"prompt": words(x[:6]), "answer": words(x[6:8])} for x in own_words])


@pytest.fixture
def texts(own_words, tmp_path):
    return lines(tmp_path / "texts.jsonl", [{"text": words(x)} for x in own_words])


@torch.no_grad()
def figures(baseline, candidate, ids, prompt=1, **options):
    p, q = (
        model(ids[:, :-1], **more).logits[:, prompt - 1 :].double().log_softmax(-1)
        for model, more in ((baseline, {}), (candidate, options))
    )
    losses = [math.exp(-x.gather(2, ids[:, prompt:, None]).mean()) for x in (p, q)]
    return pytest.approx([*losses, (p.exp() * (p - q)).sum(-1).mean().item()], rel=1e-3)


def reported(task):
    return [*task["perplexity"].values(), task["kl"]]


def test_a_worse_model_fails_and_a_better_one_passes(compare, saved_llama, damaged, pairs, own_words, capsys):
    result = compare(saved_llama, damaged, "--data", pairs, status=1)
    (task,) = result["tasks"]
    assert (task["samples"], task["worse"], task["better"], task["p_value"]) == (8, 8, 0, pytest.approx(2**-8))
    assert task["accuracy"] == {"baseline": 1, "candidate": 0}
    assert reported(task) == figures(load(saved_llama), load(damaged), own_words[:, :8], prompt=6)
    assert task["changed"][2]["sample"] == f"{pairs}, line 3"
    assert task["changed"][2]["reply"]["baseline"] == words(own_words[2, 6:16])
    assert "SIGNIFICANT LOSS" in capsys.readouterr().out

    other = shutil.copytree(damaged, pairs.parent / "with-tokenizer")
    AutoTokenizer.from_pretrained(saved_llama).save_pretrained(other)
    verdict = compare(other, saved_llama, "--data", pairs, status=3)["verdict"]
    assert (verdict["worse"], verdict["better"], verdict["could_fail"]) == (0, 8, False)
    assert "NO LOSS COULD HAVE SHOWN" in capsys.readouterr().out


def test_an_equal_model_passes_and_the_missed_loss_is_stated(compare, saved_llama, pairs, texts, capsys):
    result = compare(saved_llama, saved_llama, "--data", pairs, texts, status=0)
    assert [(x["worse"], x["better"], x["kl"]) for x in result["tasks"]] == [(0, 0, 0)] * 2
    assert result["verdict"]["could_fail"]
    bound = centrifuge.degradation_test([1] * 8, [1] * 8).loss_bound
    said = " ".join(capsys.readouterr().out.split())
    assert f"could have missed, at 95% confidence, a loss of up to {100 * bound:.2f} points" in said
    assert "a rise of up to 0.00% in the perplexity" in said


def test_a_text_is_one_sample_however_long(compare, saved_llama, damaged, texts, own_words):
    (task,) = compare(saved_llama, damaged, "--data", texts, "--tokens", 15, "--limit", 4, status=3)["tasks"]
    assert (task["samples"], task["tokens"], task["worse"], task["p_value"]) == (4, 4 * 28, 4, 1 / 16)
    assert task["median_rise"]["bound"] is None
    assert reported(task) == figures(load(saved_llama), load(damaged), own_words[:4].reshape(8, 15))


def test_tolerance_and_alpha(compare, saved_llama, texts, tmp_path):
    blunt = load(saved_llama)
    blunt.lm_head.weight.data *= 0.95
    blunt.save_pretrained(tmp_path / "blunt")
    arguments = saved_llama, tmp_path / "blunt", "--data", texts
    assert 0.03 < compare(*arguments, status=1)["tasks"][0]["median_rise"]["seen"] < 0.15
    compare(*arguments, "--tolerance", 0.03, status=1)
    compare(*arguments, "--tolerance", 0.15, status=0)
    compare(*arguments, "--alpha", 0.001, status=3)


def test_tasks_are_combined(compare, saved_llama, damaged, pairs, texts):
    arguments = saved_llama, damaged, "--data", pairs, "--data", texts, "--limit", 3
    assert compare(*arguments, status=1)["verdict"]["p_value"] == pytest.approx(1 / 64)
    fisher = compare(*arguments, "--combine", "fisher", status=3)["verdict"]["p_value"]
    assert fisher == pytest.approx((1 + math.log(64)) / 64)


@pytest.mark.parametrize("prompt", [0, 1000, 1025, 1300])
@pytest.mark.rare(when=lambda prompt: prompt in (1000, 1300))
def test_the_methods_run_and_pieces_change_nothing(compare, saved_llama, tmp_path, spy, prompt):
    ids = tokens(1, 1400 if not prompt else prompt + 30)
    record = {"prompt": words(ids[0, :prompt]), "answer": words(ids[0, prompt:])} if prompt else words(ids[0])
    sparse, packed = spy(quoka_on_cpu, "attention"), spy(on_cpu.Product, "__call__")
    arguments = "--quoka", "--budget", 64, "--bof4", *["--new-tokens", 1] * bool(prompt)
    result = compare(saved_llama, "--data", lines(tmp_path / "long.jsonl", [record]), *arguments)
    assert sparse
    assert packed
    candidate = centrifuge.patch_prefill(load(saved_llama, quantization_config=centrifuge.BOF4Config()), 64)
    want = figures(load(saved_llama), candidate, ids, prompt or 1, prompt_length=prompt or 1399)
    assert reported(result["tasks"][0]) == want
    used = result["resources"]
    assert used["prompt_tokens"] == (prompt or 1399)
    dense = sum(p.nbytes for p in load(saved_llama).parameters())
    assert used["weight_bytes"]["baseline"] == pytest.approx(dense, rel=0.01)
    assert used["weight_bytes"]["candidate"] < dense / 2
    for side in ("baseline", "candidate"):
        assert used["peak_bytes"][side] > used["weight_bytes"][side] + 1000 * 64 * 4
        assert min(used["first_token_seconds"][side], used["tokens_per_second"][side]) > 0


def test_sparse_decoding_is_scored_a_token_at_a_time(compare, saved_llama, tmp_path, spy):
    ids, steps = tokens(1, 100), spy(quoka_on_cpu, "index_keys")
    model, cache = centrifuge.patch_prefill(load(saved_llama), 1.0, decode_budget=64), DynamicCache()
    result = compare(saved_llama, "--data", lines(tmp_path / "a.jsonl", [words(ids[0])]), "--decode-budget", 64)
    assert len(steps) >= 2 * (99 - 64)
    logits = torch.cat([model(x, **cache_argument(model, cache)).logits[0].detach() for x in ids[:, :-1].split(1, 1)])
    want = torch.nn.functional.cross_entropy(logits, ids[0, 1:]).exp().item()
    assert result["tasks"][0]["perplexity"]["candidate"] == pytest.approx(want, rel=1e-4)
    assert result["tasks"][0]["kl"] > 1e-5


def test_quoka_alone_leaves_the_baseline_dense(compare, saved_llama, tmp_path):
    ids = tokens(2, 400)
    (tmp_path / "book.txt").write_text(words(ids.flatten()) + " w5 w6")
    result = compare(
        saved_llama, "--data", tmp_path / "book.txt", "--quoka", "--budget", 8, "--tokens", 400, "--limit", 2
    )
    assert reported(result["tasks"][0]) == figures(
        load(saved_llama), centrifuge.patch_prefill(load(saved_llama), 8), ids
    )
    assert result["tasks"][0]["kl"] > 0.01
    assert "passages count as independent" in result["notes"][0]


def test_samples_that_quoka_leaves_exact_are_no_evidence(compare, saved_llama, texts, tmp_path):
    """With the eight short texts, the one long text would pass."""
    long = lines(tmp_path / "long.jsonl", [words(tokens(1, 400)[0]), "w5 w6 w7"])
    result = compare(saved_llama, "--data", texts, long, "--quoka", "--budget", 8, status=3)
    assert [(task["name"], task["samples"]) for task in result["tasks"]] == [(str(long), 1)]
    assert "9 of 10 samples are too short for QuoKA to leave a key out, and are left out" in result["notes"][0]


def test_a_candidate_that_gives_nan_is_worse(compare, saved_llama, texts, tmp_path, capsys):
    broken = load(saved_llama)
    broken.model.norm.weight.data[0] = math.nan
    broken.save_pretrained(tmp_path / "broken")
    (task,) = compare(saved_llama, tmp_path / "broken", "--data", texts, status=1)["tasks"]
    assert (task["perplexity"]["candidate"], task["kl"], task["worse"]) == (None, None, 8)
    assert "infinite" in capsys.readouterr().out


def test_each_shape_of_record_gives_the_same_sample(saved_llama, tmp_path):
    user, assistant = {"role": "user", "content": "w3 w4"}, {"role": "assistant", "content": "w5"}
    encoder = samples.Encoder(AutoTokenizer.from_pretrained(saved_llama), 2048, 2048, False, "start", None)
    for record in (
        {"prompt": "w3 w4", "answer": "w5"},
        {"question": "w3 w4 ", "answer": ["w5", "w6"]},
        {"prompt": [user], "completion": [assistant]},
        {"messages": [user, assistant]},
    ):
        notes, path = [], lines(tmp_path / "a.jsonl", [record | {"context": "w9"}, record])
        (sample,) = encoder.samples(path, samples.read(path, None, None, notes.append), None)
        assert ([*map(list, sample.windows)], sample.prompt, sample.answers[0]) == ([[3, 4, 5]], 2, "w5")
        assert "left out 1 that repeat" in notes[0]
        assert "not read: context" in notes[1]


def test_the_chat_template_and_the_first_token(tmp_path):
    tokenizer = word_tokenizer(20)
    tokenizer.bos_token, tokenizer.add_bos_token = "w19", True
    tokenizer.chat_template = "w19 w7 {{ messages[0].content }}{% if add_generation_prompt %} w8 {% endif %}"

    def windows(entry, chat=False):
        encoder = samples.Encoder(tokenizer, 64, 3, chat, "start", None)
        return [*map(list, next(encoder.samples(Path("a.jsonl"), [samples.Entry("", *entry)], None)).windows)]

    assert windows(("w3", ("w5",))) == [[19, 3, 5]]
    assert windows(("w3", ("w5",)), chat=True) == [[19, 7, 3, 8, 5]]
    assert windows(("w3 w4 w5",)) == [[19, 3, 4], [19, 5]]


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (" PARIS,  of course", "Paris", "start contains"),
        ("It is New\nYork.", "new york", "contains"),
        ("Parisian", "Paris", ""),
        ("12", "1", ""),
        ("1.5", "1", ""),
        ("4.0", "4", "start contains number"),
        ("4.05", "4", ""),
        ("0.5", "5", ""),
        ("-3", "3", ""),
        ("18. Or 19", "18", "start contains"),
        ("so $1,200.00.", "3 x 400 = 1200\n#### 1200", "number"),
        ("5-3", "3", "number"),
        ("北京是首都", "北京", "start contains"),
        ("(a) is right", "(a)", "start contains"),
    ],
)
def test_what_counts_as_right(reply, answer, right):
    assert [x for x in ("start", "contains", "number") if samples.is_right(reply, (answer,), x)] == right.split()


def test_the_median_bound_holds_and_is_tight():
    assert compare_command.median_bound([5.0, 1, 4, 2, 3], 0.05) == 5
    draws = np.random.default_rng(0).standard_exponential((2000, 30)) - math.log(2)
    assert 0.025 < np.mean([compare_command.median_bound(list(x), 0.05) < 0 for x in draws]) <= 0.06


@pytest.mark.parametrize("suffix", [".jsonl", ".jl", ".jsonl.txt", ".json", ".md"])
def test_a_bom_crlf_and_blank_lines_change_nothing(tmp_path, suffix):
    clean = '{"prompt": "café", "answer": 4}\n{"prompt": "b\u2028c", "answer": "d"}\n'
    clean = clean.replace("{", "") if suffix == ".md" else clean
    found = []
    for text in (clean, "\ufeff\r\n" + clean.replace("\n", "\r\n \r\n"), clean.rstrip()):
        (path := tmp_path / f"a{suffix}").write_bytes(text.encode())
        found.append([entry[1:] for entry in samples.read(path, None, None, pytest.fail)])
    assert found[0] == found[1] == found[2]
    assert found[0] == ([("café", ("4",)), ("b\u2028c", ("d",))] if suffix != ".md" else [(clean.rstrip(), ())])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{oops", "not JSON"),
        (b'{"prompt": "caf\xe9", "answer": "w1"}', "not UTF-8"),
        (b'{"prompt": "w1"}', "expected {"),
        (b"[1]", "expected {"),
        (b'{"prompt": "w1", "answer": null}', "answer is empty"),
        (b'{"prompt": "w1", "answer": NaN}', "answer is empty"),
        (b'{"prompt": "w1", "answer": [Infinity]}', "answer must be a string"),
        (b'{"prompt": "w1", "answer": []}', "answer is empty"),
        (b'{"prompt": "\\ud83d", "answer": "w1"}', "surrogate"),
        (b'{"text": "w1 w2"}', "both texts and prompts"),
        (b'{"messages": [{"role": "user", "content": "w1"}]}', "then the assistant's answer"),
        (b'{"prompt": "' + b"w1 " * 2048 + b'", "answer": "w1"}', "the model takes 2,048"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_line_is_named_before_any_weights_load(saved_llama, tmp_path, capsys, spy, line, cause):
    (path := tmp_path / "a.jsonl").write_bytes(b'{"prompt": "w2", "answer": "w3"}\r\n\r\n' + line)
    loads = spy(models.Pair, "load")
    assert main(["compare", str(saved_llama), "--bof4", "--data", str(path)]) == 2
    said = capsys.readouterr().err
    assert "line 3" in said
    assert cause in said
    assert not loads


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{model} --data {texts}", "nothing to compare"),
        ("{model} --bof4", "add --data FILE"),
        ("{model} {model}", "add --data FILE"),
        ("{model} --quoka --data {texts}", "8 of 8 samples are too short"),
        ("{model} --bof4 --budget 8 --data {texts}", "settings of --quoka"),
        ("{model} --bof4 --data {texts} {texts}", "twice"),
        ("{model} --bof4 --data {texts} --match number", "--match applies to prompts"),
        ("{model} --bof4 --data {pairs} --tolerance 0.1", "--tolerance applies to texts"),
        ("{model} --bof4 --data {pairs} {texts} --tolerance 0.1", "--combine fisher"),
        ("{model} --bof4 --data {texts} --metric acc", "--metric applies to"),
        ("{model} --bof4 --data {texts} --tokens 4096", "from 2 to 2048"),
        ("{model} --bof4 --data {texts} --alpha 0", "--alpha must"),
        ("{model} --bof4 --data {texts} --out {texts}", "is an input"),
        ("{model} --bof4 --data table.xlsx", "save it as text"),
        ("{model} --bof4 --data absent.jsonl", "absent.jsonl"),
        ("{model} {gpt2} --data {texts}", "different vocabularies"),
        ("{gpt2} --bof4 --chat --data {pairs}", "no chat template"),
        ("{damaged} {model} --data {texts}", "tokenizer"),
    ],
)
def test_refusals(saved_llama, saved_model, damaged, texts, pairs, capsys, arguments, cause):
    names = {"model": saved_llama, "gpt2": saved_model, "damaged": damaged, "texts": texts, "pairs": pairs}
    assert main(["compare", *arguments.format(**names).split()]) == 2
    said = capsys.readouterr().err
    assert cause in said
    assert "Traceback" not in said


def test_a_model_without_a_cache_is_not_read_in_pieces(saved_llama, texts, capsys, monkeypatch):
    def forgetful(self, input_ids, **_):
        return forward(self, input_ids)

    forward = LlamaForCausalLM.forward
    monkeypatch.setattr(LlamaForCausalLM, "forward", forgetful)
    monkeypatch.setattr(models, "_PIECE", 8)
    assert main(["compare", *[str(saved_llama)] * 2, "--data", str(texts)]) == 2
    assert "at most 8 tokens" in capsys.readouterr().err


def test_a_crash_is_no_verdict_and_leaves_the_old_file(saved_llama, texts, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(models.Pair, "score", lambda *_: 1 / 0)
    (out := tmp_path / "old.json").write_text("old")
    assert main(["compare", str(saved_llama), "--bof4", "--data", str(texts), "--out", str(out)]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert out.read_text() == "old"


def test_report_prints_what_compare_printed(compare, saved_llama, damaged, texts, pairs, tmp_path, capsys):
    result = compare(saved_llama, damaged, "--data", pairs, texts, "--limit", 2)
    printed = capsys.readouterr().out
    assert main(["report", str(tmp_path / "out.json")]) == 0
    assert capsys.readouterr().out == printed
    frozen = json.loads(SAMPLE.read_text())
    for old, new in zip((frozen, *frozen["tasks"]), (result, *result["tasks"]), strict=True):
        assert old.keys() <= new.keys()


def test_the_frozen_sample_opens(tmp_path, capsys):
    assert main(["report", str(SAMPLE)]) == 0
    said = " ".join(capsys.readouterr().out.split())
    for figure in ("30.0% -> 15.0%", "2.2259 -> 2.9474", "p = 0.188", "37.84 points"):
        assert figure in said
    (newer := tmp_path / "newer.json").write_text(SAMPLE.read_text().replace('"version": 1', '"version": 2'))
    assert main(["report", str(newer)]) == 2
    assert "upgrade Centrifuge" in capsys.readouterr().err
