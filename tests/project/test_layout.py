"""Which code may import which, where import-linter does not reach."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def imports(folder):
    found = (
        re.findall(r"^ *((?:from|import) [\w.]+(?: import .*)?)", x.read_text(), re.MULTILINE)
        for x in (ROOT / folder).rglob("*.py")
    )
    return {line for lines in found for line in lines}


def test_no_test_imports_another():
    assert len(found := imports("tests")) > 100
    assert [line for line in found if re.match(r"\w+ test_", line)] == []


def test_the_benchmarks_import_one_private_module():
    private = [line for line in imports("benchmarks") if re.match(r"\w+ centrifuge(\.| import _)", line)]
    assert private
    assert [line for line in private if not re.match(r"from centrifuge.cli._bench(\.| import )harness\b", line)] == []
