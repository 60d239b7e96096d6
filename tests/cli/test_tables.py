"""CSV and TSV files as people and their tools write them: the clean file's records, or a message."""

import pytest

from centrifuge.cli._compare import samples
from centrifuge.cli._main import main
from centrifuge.cli._shared import layouts
from centrifuge.cli._shared.errors import UsageError

CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def read(folder, content, name="a.csv", fields=None):
    (folder / name).write_text(content)
    return layouts.documents(folder / name, fields)


@pytest.mark.parametrize(
    "above", ["My notes\n", "sep=,\n", '"sep=,"\nNotes of "May\n\n', "Notes; May; 2026\n,,\n", "My notes,,\nby me,,\n"]
)
@pytest.mark.parametrize(
    ("table", "fields", "texts"),
    [
        ("text\na\nb", None, ["a", "b"]),
        ('id,Text,x\n1,"a, b",\n2,text,', None, ["a, b", "text"]),
        ("question,answer\na,4", None, ["a\n4"]),
        ("instruction,input,output\na,,b", None, ["a\nb"]),
        ("title,body\ntext,b", ["body"], ["b"]),
    ],
)
def test_what_stands_above_the_header_changes_nothing(above, table, fields, texts, tmp_path, capsys):
    assert read(tmp_path, table, fields=fields) == texts
    notes = capsys.readouterr().err
    assert read(tmp_path, above + table, fields=fields) == texts
    assert capsys.readouterr().err == notes


def test_excels_line_gives_the_separator(tmp_path):
    assert read(tmp_path, "sep=|\nid|text\n1|a, b; c") == ["a, b; c"]
    assert read(tmp_path, "sep=;\ntitle;body\na;b") == ["a\nb"]


def test_lines_above_the_header_that_may_be_records_are_named(tmp_path, capsys):
    assert read(tmp_path, "kind,body\nimage,a\ntext,b\nc,d") == ["c"]
    assert "line 3 names the columns, and the lines above it are not read" in capsys.readouterr().err


def test_a_fault_is_named_by_its_line_in_the_file(tmp_path):
    with pytest.raises(UsageError, match="line 6 has a cell in a column that line 3 gives no name"):
        read(tmp_path, 'Title\n\nid,text\n1,"a\nb"\n2,b,c')


def test_quotation_marks_that_would_join_records(tmp_path, capsys):
    with pytest.raises(UsageError, match=r"line 3: a cell starts with a quotation mark that closes in line 5"):
        read(tmp_path, 'id\ttext\n1\ta\n2\t"b\n3\tc\n4\td"\n', "a.tsv")
    assert read(tmp_path, 'text\na\n"b\nc\nd"\n', "b.tsv") == ["a", "b\nc\nd"]
    assert "line 3: a cell starts with a quotation mark" in capsys.readouterr().err
    assert read(tmp_path, 'id\ttext\n1\t"if a:\n\tb"\n2\t"c\nd"', "c.tsv") == ["if a:\n\tb", "c\nd"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"prompt": CHAT * 2, "completion": "b"},
        {"question": "a", "answer": ["b", "c"]},
        {"instruction": "a", "output": "b", "history": [["c", "d"]]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]},
    ],
)
def test_lists_that_the_datasets_library_wrote_are_refused(record, tmp_path):
    pytest.importorskip("datasets").Dataset.from_list([record]).to_csv(path := tmp_path / "a.csv")
    for reader in (layouts.documents, lambda x: samples.read(x, None, None, print)):
        with pytest.raises(UsageError, match=r"line 2: \w+ looks like a list, but .*Dataset.to_csv.*to_json"):
            reader(path)


def test_tokens_that_the_datasets_library_wrote_are_refused(tmp_path, saved_llama, capsys):
    (path := tmp_path / "a.csv").write_text("input_ids\n[ 5 6 ... 7]")
    assert main(["score", str(path), "--model", str(saved_llama), "--out", str(tmp_path / "b")]) == 2
    assert "input_ids looks like a list" in capsys.readouterr().err


@pytest.mark.parametrize("table", ["text\n[{'role': 'user'", "question,answer\na,['b' 'c", "messages\n[hello]"])
def test_a_list_that_is_cut_off_is_refused(table, tmp_path):
    with pytest.raises(UsageError, match="looks like a list, but it is neither JSON nor Python"):
        read(tmp_path, table)


@pytest.mark.parametrize("text", ["[INST] Hi [/INST]", "[1] See also [2]", "['Tis so] he said", "{a} and {b}", "[]"])
def test_a_text_that_starts_with_a_bracket_is_a_text(text, tmp_path):
    assert read(tmp_path, f"text,tags\n{text},['a' 'b']") == [text]
