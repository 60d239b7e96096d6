"""The manual's examples run as they are written, its links lead somewhere, and its headline figures are measured.

The client in docs/serve.md needs a server, so test_serve.py runs it.
"""

import ast
import inspect
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from frameworks import stacks
from models import build, tokens, words
from transformers import AutoTokenizer

import centrifuge
from centrifuge.cli._main import _parser, main

ROOT = Path(__file__).parents[2]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for page in [*ROOT.glob("*.md"), ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
}


WARNS = r"(warnings\.warn|warn_once|warn_of_work|history\.note|for_computing)$"
ON_TWO_RANKS = "docs/long-contexts.md"


def without_numbers(text):
    return re.sub(r"\d[\d.,e-]*", "0", text)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.fixture
def reader(saved_llama, tmp_path, monkeypatch):
    """A working folder with the files that the examples name, in which the hub's model is a tiny one."""
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(saved_llama, "HuggingFaceTB/SmolLM2-135M")
    AutoTokenizer.from_pretrained(model, eos_token="w0").save_pretrained(model)
    stacks.prepare(tmp_path)  # a model on bytes, with a chat template
    for size in ("135M", "360M"):
        shutil.copytree("model", f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    Path("harness").symlink_to(ROOT / "tests/samples/harness")
    files = {
        "answers.jsonl": [{"prompt": words(x[:6]), "answer": words(x[6:])} for x in tokens(3, 7)],
        "texts.jsonl": [{"text": words(x)} for x in tokens(3, 700)],
    }
    for name, records in files.items():
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != ON_TWO_RANKS])
def test_python_examples(page, reader, capsys):
    if page == "docs/recipes.md":
        pytest.importorskip("trl")
    names = {"model": build(), "ids": tokens()}
    for example in (x for x in blocks(page, "python") if "OpenAI" not in x):
        exec(example, names)
    printed = capsys.readouterr()
    if page == "docs/train.md":
        assert blocks(page, "text")[0] in printed.out
    if page == "docs/recipes.md":
        assert re.findall(r"Skipped: .*[1-9]\d\.\d% shared (across|within)", printed.err) == ["across", "within"]
        stock = centrifuge.unpatch(names["scorer"])
        logits = stock(**names["batch"]).logits[:, names["start"] - 1 : -1]
        is_real = names["batch"].attention_mask[:, names["start"] :].bool()
        torch.testing.assert_close(names["logits"][is_real], logits[is_real], rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
def test_the_example_on_two_ranks(tmp_path):
    (tmp_path / "train.py").write_text(*blocks(ON_TWO_RANKS, "python"))
    printed = stacks.run(tmp_path, sys.executable, *stacks.TORCHRUN[1:], "train.py")
    assert re.search(r"loss on two ranks: (\S+), on one: \1\n", printed)


def test_the_readmes_job_on_the_example_files(reader, tmp_path):
    pytest.importorskip("trl")
    assert blocks("docs/recipes.md", "yaml") == [(ROOT / "examples/sft.yaml").read_text()]
    Path("examples").symlink_to(ROOT / "examples")
    estimate, run = re.findall(r"^    (centrifuge .*examples/.*)", PAGES["README.md"], re.MULTILINE)
    printed = "".join(stacks.run(tmp_path, sys.executable, "-m", *shlex.split(line)) for line in (estimate, run))
    for line in "".join(blocks("README.md", "text")).splitlines():
        assert without_numbers(line) in without_numbers(printed)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_shell_examples(page, reader):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "centrifuge"
        assert main(arguments) in ((0, 1, 3) if arguments[0] == "compare" else (0,)), line  # verdicts


def test_the_other_commands_are_well_formed():
    """These take too long to run here, or do not end. Optional parts are left out."""
    commands = re.findall(r"(?:^    |`)centrifuge (\w+ [^`\n]+)", "".join(PAGES.values()), re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        assert _parser().parse_args(shlex.split(re.sub(r"\[.*?\]", "", command), comments=True)).command


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def warnings_in_the_source():
    """The first words of each message that is written out where it is warned of."""
    for path in (ROOT / "centrifuge").rglob("*.py"):
        for call in (x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.Call) and x.args):
            if not re.search(WARNS, ast.unparse(call.func)):
                continue
            first = call.args[0].values[0] if isinstance(call.args[0], ast.JoinedStr) else call.args[0]
            if isinstance(first, ast.Constant):
                yield " ".join(first.value.split()[:5]).rstrip(".,:;")


def test_each_warning_is_explained():
    found = set(warnings_in_the_source())
    assert len(found) > 25
    assert [words for words in found if words not in PAGES["docs/warnings.md"]] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]


def test_the_headline_figures_are_those_of_the_result_files(tmp_path, script):
    results = shutil.copy(ROOT / "benchmarks/results/headline.json", tmp_path / "plot.json")
    exact, lossy, *_ = script("headline.py", "--results", results, "report").split("\n\n")
    assert exact.count("\n") == 9
    assert lossy.count("\n") == 4
    assert exact in PAGES["README.md"]
    assert lossy in PAGES["README.md"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_api_reference_has_every_public_name_and_argument():
    sections = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", PAGES["docs/api.md"], re.MULTILINE | re.DOTALL))
    for module in (centrifuge, centrifuge.ops, centrifuge.nn):
        listed = dict(re.findall(r"^\| \[?`(\w+)\(?([^)`]*)", sections[f"`{module.__name__}`"], re.MULTILINE))
        assert sorted(listed) == sorted(module.__all__)
        for name, arguments in listed.items():
            if arguments not in ("", "..."):
                assert arguments.split(", ") == list(inspect.signature(getattr(module, name)).parameters)
    commands = re.search(r"\{(.*?)\}", _parser().format_usage())[1].split(",")
    assert sorted(re.findall(r"^\| \[`(\w+)", sections["Commands"], re.MULTILINE)) == sorted(commands)
