"""The same records give the same result in every format."""

import bz2
import csv
import gzip
import json
import lzma
import random
import shutil
import tracemalloc

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from centrifuge.cli._compare import samples
from centrifuge.cli._main import main
from centrifuge.cli._shared import layouts, reading, tokenizing
from centrifuge.cli._shared.errors import UsageError

pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))

TEMPLATE = (
    "{% for x in tools or [] %}({{ x.function.name }}){% endfor %}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for x in m.tool_calls or [] %}{{ x.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CALLED = json.dumps(CALL["function"])


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


RECORDS = {
    "texts": [{"id": 1, "text": 'a, b; "c"\nd\té'}, {"id": 2, "text": '["x", {"y": 1}]'}, {"id": 3, "text": "007"}],
    "one column": [{"text": "a, b; c"}, {"text": " "}, {"text": "d\te"}],
    "numbers": [{"question": "2 + 2", "answer": 4.0}, {"question": "1 / 2", "answer": 0.5}],
    "lists": [{"prompt": "Name one", "answer": ["a", "b"]}],
    "chats": [
        {"messages": [turn("system", ""), turn("user", "Hi"), turn("assistant", "It's me")], "tools": None},
        {
            "messages": [turn("user", "1?"), turn("assistant", None, tool_calls=[CALL])],
            "tools": [{"function": {"name": "add"}}],
        },
    ],
}
PACKERS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
PACKERS[".zst"] = lambda content: pyarrow.compress(content, "zstd", asbytes=True)


def table(path, records, cell=json.dumps, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        rows = [[cell(x) if isinstance(x, list) else x for x in record.values()] for record in records]
        csv.writer(file, **dialect).writerows([list(records[0]), *rows, [""] * (len(records[0]) > 1) * len(records[0])])


def quoted(cell):
    text = json.dumps(cell) if isinstance(cell, list) else "" if cell is None else str(cell)
    return '"' + text.replace('"', '""') + '"'


WRITERS = {
    "a.jsonl": lambda path, x: path.write_text("\n".join(map(json.dumps, x))),
    "lines.json": lambda path, x: path.write_text("\n".join(map(json.dumps, x))),
    "a.json": lambda path, x: path.write_text(json.dumps(x)),
    "array.jsonl": lambda path, x: path.write_text(json.dumps(x)),
    "indented.JSON": lambda path, x: path.write_text(json.dumps(x, indent=2)),
    "a.csv": table,
    "pandas.csv": lambda path, x: table(path, [{"": i} | record for i, record in enumerate(x)], repr),
    "excel.csv": lambda path, x: table(path, x, encoding="utf-8-sig", delimiter=";"),
    "capitals.csv": lambda path, x: table(
        path, [{k if k == "tools" else k.title(): v for k, v in r.items()} for r in x]
    ),
    "typed.csv": lambda path, x: path.write_text(
        "\n".join(", ".join(map(quoted, row)) for row in (x[0], *map(dict.values, x)))
    ),
    "a.tsv": lambda path, x: table(path, x, delimiter="\t"),
    "a.parquet": lambda path, x: parquet.write_table(pyarrow.Table.from_pylist(x), path, row_group_size=2),
}


def saved(folder, name, records, packer=""):
    WRITERS[name](path := folder / name, records)
    if packer:
        (folder / (name + packer)).write_bytes(PACKERS[packer](path.read_bytes()))
    return folder / (name + packer)


@pytest.fixture(scope="module")
def tokenizer(saved_model):
    found = AutoTokenizer.from_pretrained(saved_model, chat_template=TEMPLATE)
    found.backend_tokenizer.decoder = decoders.ByteLevel()
    return found


def for_compare(path, tokenizer, fields=None):
    """The prompt or the text, and the answers."""
    encoder = samples.Encoder(tokenizer, 512, 512, False, "start", None)
    found = encoder.samples(path, samples.read(path, None, None, lambda _: None, fields), None)
    return [(tokenizer.decode(list(x.windows[0][: x.prompt or None])), x.answers) for x in found]


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize("name", WRITERS)
def test_every_format(tmp_path, tokenizer, kind, name):
    clean, others = saved(tmp_path, "a.jsonl", RECORDS[kind]), ["", *(PACKERS if name[1] == "." else ())]
    for packer in (x for x in others if (name, x) != ("a.parquet", ".zst")):
        path = saved(tmp_path, name, RECORDS[kind], packer)
        assert layouts.documents(path, None, tokenizer) == layouts.documents(clean, None, tokenizer)
        assert for_compare(path, tokenizer) == for_compare(clean, tokenizer)


def test_what_those_records_are(tmp_path, tokenizer):
    def read(kind):
        path = saved(tmp_path, "a.jsonl", RECORDS[kind])
        return layouts.documents(path, None, tokenizer), for_compare(path, tokenizer)

    assert read("texts")[0] == [record["text"] for record in RECORDS["texts"]]
    assert read("numbers") == (["2 + 2\n4", "1 / 2\n0.5"], [("2 + 2", ("4",)), ("1 / 2", ("0.5",))])
    assert read("lists")[1] == [("Name one", ("a", "b"))]
    prompts = "<system><end><user>Hi<end><assistant>", "(add)<user>1?<end><assistant>"
    texts, questions = read("chats")
    assert texts == [f"{prompts[0]}It's me<end>", f"{prompts[1]}{CALLED}<end>"]
    assert questions == [(prompts[0], ("It's me",)), (prompts[1], (CALLED,))]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "completion": [turn("assistant", "b"), turn("user", "c"), turn("assistant", "d")]},
        {"prompt": [turn("user", "a"), turn("assistant", "b"), turn("user", "c")], "answer": "d"},
        {
            "messages": [
                turn(role, [{"type": "text", "text": x}])
                for role, x in zip(["user", "assistant"] * 2, "abcd", strict=True)
            ]
        },
        {"conversations": [{"from": role, "value": x} for role, x in zip(["human", "gpt"] * 2, "abcd", strict=True)]},
    ],
)
def test_only_the_last_turn_is_the_answer(tmp_path, tokenizer, record):
    path, prompt = saved(tmp_path, "a.jsonl", [record]), "<user>a<end><assistant>b<end><user>c<end><assistant>"
    assert for_compare(path, tokenizer) == [(prompt, ("d",))]
    assert layouts.documents(path, None, tokenizer) == [f"{prompt}d<end>"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_score_has_the_tokens_that_trl_trains_on(tmp_path, tokenizer, saved_model, name):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizer.save_pretrained(model := shutil.copytree(saved_model, tmp_path / "model"))
    chats = [{"messages": [turn("user", "Hi"), turn("assistant", x)]} for x in ("Yes", "No")]
    data, out = saved(tmp_path, name, chats), tmp_path / "out.jsonl"
    assert main(["score", str(data), "--model", str(model), "--out", str(out), "--device", "cpu"]) == 0
    options = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to=[])
    rows = trl.SFTTrainer(str(model), options, train_dataset=datasets.Dataset.from_list(chats)).train_dataset
    (row,) = map(json.loads, out.read_text().splitlines())
    assert [x for x in row["labels"] if x != -100] == [x for ids in rows["input_ids"] for x in ids]
    again = saved(tmp_path, name, [row])
    assert main(["score", str(again), "--model", str(model), "--out", str(out), "--device", "cpu"]) == 0
    assert json.loads(out.read_text()) == row


@pytest.mark.parametrize(
    ("record", "fields", "text", "note"),
    [
        ({"question": "Two and two", "answer": 4}, None, "Two and two\n4", ""),
        ({"completion": "b", "id": "7", "prompt": "a"}, None, "a\nb", "not read: id."),
        ({"text": None, "answer": "b", "question": "a"}, None, "a\nb", ""),
        ({"messages": [turn("user", "a"), turn("assistant", "b")]}, None, "a\nb", "no chat template"),
        ({"messages": [turn("user", [{"type": "image"}, {"type": "text", "text": "a"}])]}, None, "a", "are not text"),
        ({"title": "a", "body": "b", "year": 1}, None, "a\nb", "joined: title, body."),
        ({"title": "a", "body": "b", "year": 1}, ["body", "year"], "b\n1", ""),
        ({"text": float("nan"), "source": "a"}, None, "", "1 of its records have no text"),
    ],
)
def test_layouts(tmp_path, record, fields, text, note):
    texts, notes = layouts.Texts(saved(tmp_path, "a.jsonl", [record]), fields), []
    assert "".join(texts) == text
    texts.report(notes.append)
    assert note in " ".join(notes) if note else not notes


def test_fields_name_a_prompt_and_its_answer(tmp_path):
    path = saved(tmp_path, "a.jsonl", [{"out": 4, "in": "2+2", "text": "no"}])
    assert samples.read(path, None, None, print, ["in", "out"])[0][1:] == ("2+2", ("4",))
    assert samples.read(path, None, None, print, ["in"])[0][1:] == ("2+2", ())
    with pytest.raises(UsageError, match="line 1 has no input, which --fields names; it has out, in, text"):
        layouts.documents(path, ["input"])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '{"text": {"0": "a", "1": "b"}}', "records within text"),
        ("a.json", '{"data": [{"text": "a"}]}', "records within data"),
        ("a.json", '[\n{"text": "a"},\n]', "line [23]: not JSON"),
        ("a.json", "[" * 10**5, "nested too deeply"),
        ("a.jsonl", '[\n{"text": "a"}]', "suffix .json"),
        ("a.jsonl", json.dumps(RECORDS["chats"][1]), "has tool calls, and the model has no chat template"),
        ("a.csv", "My notes\nbody\na", "name yours with --fields"),
        ("a.csv", "id,text\n1,a\n2,b, c", "line 3 has a cell in a column that line 1 gives no name"),
        ("a.csv", 'id,text\n1,"a\n\n2,b', "line 2: unexpected end"),
        ("a.csv", "text,text\na,b", "two columns named text"),
        ("a.jsonl.gz", "a", "cannot read"),
        ("a.txt.zst", "a", "cannot read"),
    ],
    ids=lambda x: x[:20],
)
def test_refusals(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=cause):
        layouts.documents(tmp_path / name)


def test_a_template_that_would_lose_tool_calls_is_refused(tmp_path, saved_llama):
    with pytest.raises(UsageError, match="would leave out a tool call of message 2"):
        layouts.documents(
            saved(tmp_path, "a.jsonl", RECORDS["chats"]), None, AutoTokenizer.from_pretrained(saved_llama)
        )


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
@pytest.mark.parametrize("packer", ["", ".gz"])
def test_the_limit(tmp_path, monkeypatch, name, packer):
    monkeypatch.setattr(reading, "LIMIT", 2**14)
    assert len(layouts.documents(saved(tmp_path, name, [{"text": "é" * 2000}], packer))[0]) == 2000
    path = saved(tmp_path, name, [{"text": "é" * 2**22}], packer)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="would be held whole"):
            layouts.documents(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    many = saved(tmp_path, name, [{"text": f"text {i}"} for i in range(2000)], packer)
    assert name == "a.json" or len(layouts.documents(many)) == 2000
    with pytest.raises(UsageError, match="would be held whole" if name == "a.json" else "pass --limit"):
        samples.read(many, None, None, print)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "words"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(kind, monkeypatch, spy):
    pick = random.Random(0)
    bits = ["the", "then", "in", "ing", " ", " ", "  ", "\n", "\n\n", ",", "12", "北京", "é", "😀"]
    text = "".join(pick.choices(bits, k=6000)) + "".join(pick.choices("北京是首都", k=3000))
    inner = Tokenizer(models.WordPiece(unk_token="?") if kind == "words" else models.BPE())
    if kind == "sentencepiece":
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        inner.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "bytes" else pre_tokenizers.Whitespace()
    inner.normalizer = normalizers.BertNormalizer() if kind == "words" else inner.normalizer
    trainer = trainers.WordPieceTrainer if kind == "words" else trainers.BpeTrainer
    inner.train_from_iterator([text], trainer(vocab_size=90, special_tokens=["?", "<s>"], show_progress=False))
    inner.post_processor = processors.TemplateProcessing("<s> $A <s> <s>", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner)
    whole, calls = tokenizer.encode(text), spy(tokenizing, "_ids")
    monkeypatch.setattr(tokenizing, "_PIECE", 600)
    before, after = tokenizing.around(tokenizer)
    assert [*before, *tokenizing.first(tokenizer, text, None), *after] == whole
    assert max(len(call[1]) for call in calls) <= 1200
