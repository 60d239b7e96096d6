"""Chats in other tools' layouts, and templates that would lose a part of them."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from centrifuge.cli._compare import samples
from centrifuge.cli._shared import layouts
from centrifuge.cli._shared.errors import UsageError

TEMPLATES = Path(pytest.importorskip("trl").__file__).with_name("chat_templates")  # of real models
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "add", "arguments": {"a": 1}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*calls):
    return turn("assistant", "", tool_calls=[{"type": "function", "function": call} for call in calls])


def said(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


WITH_TOOLS = {
    "messages": [
        turn("system", "Be kind"),
        turn("user", "Sum?"),
        calling(CALL),
        turn("tool", "42"),
        turn("assistant", "Done"),
    ],
    "tools": [{"type": "function", "function": ADD}],
}
AS_STRING = CALL | {"arguments": json.dumps(CALL["arguments"])}
FIRST, LAST = WITH_TOOLS["messages"][:2], WITH_TOOLS["messages"][3:]
LAYOUTS = {
    "ShareGPT": {
        "conversations": said(
            ("human", "Sum?"), ("function_call", json.dumps(CALL)), ("observation", "42"), ("gpt", "Done")
        ),
        "system": "Be kind",
        "tools": json.dumps([ADD]),
    },
    "OpenAI": WITH_TOOLS
    | {"messages": [turn("developer", "Be kind"), FIRST[1], calling(AS_STRING) | {"content": None}, *LAST]},
    "OpenAI's functions": {
        "messages": [
            *FIRST,
            {"role": "assistant", "function_call": AS_STRING},
            turn("function", "42", name="add"),
            LAST[1],
        ],
        "functions": [ADD],
    },
    "OpenAI's preferences": {
        "input": WITH_TOOLS | {"messages": WITH_TOOLS["messages"][:-1]},
        "preferred_output": LAST[1:],
        "non_preferred_output": [turn("assistant", "No")],
    },
}


@pytest.fixture
def tokenizer(saved_model):
    return AutoTokenizer.from_pretrained(saved_model, bos_token="<start>", chat_template=template("qwen2_5"))


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def saved(folder, record):
    (folder / "a.jsonl").write_text(json.dumps(record))
    return folder / "a.jsonl"


def text_of(folder, record, tokenizer):
    return layouts.documents(saved(folder, record), None, tokenizer)[0]


def question_of(folder, record, tokenizer):
    path, encoder = saved(folder, record), samples.Encoder(tokenizer, 4096, 512, False, "start", None)
    (sample,) = encoder.samples(path, samples.read(path, None, None, lambda _: None), None)
    return list(sample.windows[0][: sample.prompt]), sample.answers


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tool_calls_in_every_layout(layout, tmp_path, tokenizer):
    wanted = tokenizer.apply_chat_template(WITH_TOOLS["messages"], tools=WITH_TOOLS["tools"], tokenize=False)
    assert '{"name": "add", "arguments": {"a": 1}}' in wanted
    assert text_of(tmp_path, LAYOUTS[layout], tokenizer) == wanted
    assert question_of(tmp_path, LAYOUTS[layout], tokenizer) == question_of(tmp_path, WITH_TOOLS, tokenizer)


def test_alpaca(tmp_path, tokenizer):
    record = {"output": 4, "input": "2 + 2", "instruction": "Add.", "system": "Be kind", "history": [["Hi", "Hello"]]}
    messages = [
        FIRST[0],
        turn("user", "Hi"),
        turn("assistant", "Hello"),
        turn("user", "Add.\n2 + 2"),
        turn("assistant", "4"),
    ]
    assert text_of(tmp_path, record, tokenizer) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert question_of(tmp_path, record, tokenizer) == question_of(tmp_path, {"messages": messages}, tokenizer)
    tokenizer.chat_template, record = None, {"instruction": "Add.", "input": "", "output": "4"}
    assert text_of(tmp_path, record, tokenizer) == "Add.\n4"
    assert question_of(tmp_path, record, tokenizer) == (tokenizer.encode("Add.\n"), ("4",))


def test_a_completion_with_its_own_space_follows_its_prompt(tmp_path, tokenizer):
    assert text_of(tmp_path, {"prompt": "2 + 2 ->", "completion": " 4\n"}, tokenizer) == "2 + 2 -> 4\n"


def test_an_answer_of_weight_0_is_not_taken_for_the_right_one(tmp_path, tokenizer):
    good, bad = [turn("user", "a"), turn("assistant", "b")], [turn("user", "c"), turn("assistant", "d", weight=0)]
    assert question_of(tmp_path, {"messages": good + bad}, tokenizer) == question_of(
        tmp_path, {"messages": good}, tokenizer
    )
    with pytest.raises(UsageError, match="each answer has the weight 0"):
        question_of(tmp_path, {"messages": bad}, tokenizer)


@pytest.mark.parametrize(
    ("name", "record", "lost"),
    [
        ("qwen2_5", [turn("user", "4"), turn("critic", "4"), turn("assistant", "4")], r"message 2 \(critic\)"),
        ("qwen2_5", said(("human", "a"), ("narrator", "b"), ("gpt", "c")), r"message 2 \(narrator\)"),
        ("phi3", [FIRST[1], turn("tool", "42"), LAST[1]], r"message 2 \(tool\)"),
        ("gptoss", [FIRST[1], calling(CALL, CALL)], "a tool call of message 2"),
        ("llama3", {"messages": FIRST, "tools": WITH_TOOLS["tools"]}, "the tool add"),
    ],
)
def test_what_a_template_would_drop_is_refused(name, record, lost, tmp_path, tokenizer):
    tokenizer.chat_template = template(name)
    with pytest.raises(UsageError, match=f"line 1: the model's chat template would leave out {lost}"):
        text_of(tmp_path, record, tokenizer)


def test_parts_of_a_turn_that_a_template_drops_are_named_once(tmp_path, tokenizer, capsys):
    tokenizer.chat_template = template("qwen3")
    thinking = [turn("user", "a"), turn("assistant", "<think>Hmm</think>b")]
    assert "Hmm" in text_of(tmp_path, thinking, tokenizer)
    assert not capsys.readouterr().err
    assert text_of(tmp_path, thinking + thinking[:1] + [turn("assistant", "c")], tokenizer).count("Hmm") == 0
    assert capsys.readouterr().err.count("leaves out the reasoning of message 2") == 1
    tokenizer.chat_template = template("llama3_1")
    assert "Wait" not in text_of(tmp_path, [FIRST[1], calling(CALL) | {"content": "Wait"}], tokenizer)
    assert "leaves out the text beside the tool call of message 2" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_real_templates_write_every_turn_or_are_refused_with_cause(tmp_path, tokenizer):
    """By words that stand nowhere else."""
    plain, written = [turn("system", "Alpha"), turn("user", ' Be"ta\n'), turn("assistant", "Gamma")], 0
    tools = [turn("user", "Alpha"), calling(CALL | {"name": "beta"}), turn("tool", "Delta"), turn("assistant", "Gamma")]
    for path in sorted(x for x in TEMPLATES.glob("*.jinja") if "training" not in x.name):
        tokenizer.chat_template = path.read_text()
        for chat, words in ((plain, ("Alpha", "ta", "Gamma")), (tools, ("Alpha", "beta", "Delta", "Gamma"))):
            try:
                text, written = text_of(tmp_path, chat, tokenizer), written + 1
            except UsageError as error:
                if "would leave out" in str(error):
                    text = tokenizer.apply_chat_template(chat, tokenize=False)
                    assert not all(word in text for word in words), path.name
            else:
                assert all(word in text for word in words), path.name
    assert written > 100
