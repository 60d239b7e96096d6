"""Each private name of another library still means what `centrifuge._runtime.private` takes it for."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import private_of_libraries  # noqa: F401 - each adds its checks
import private_of_torch  # noqa: F401
import pytest
from private_checks import CHECKS

from centrifuge._runtime import private

SOURCE = Path(private.__file__)


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", CHECKS)


def test_private(name):
    CHECKS[name]()


def defined(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for x in ast.walk(node):
                if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store):
                    yield x.id
                elif isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store) and ast.unparse(x.value) == "self":
                    yield x.attr


def test_every_name_has_a_check():
    assert set(defined(ast.parse(SOURCE.read_text()).body)) == CHECKS.keys()


def foreign_names(trees):
    own = {"_fields", "_replace", "_asdict", *(name for tree in trees for name in defined(ast.walk(tree)))}
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Attribute(attr=name) | ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                is_private = re.match(r"_[^_]|(currentframe|f_back|f_locals|co_names|co_code|co_consts)$", name)
                if is_private and name not in own:
                    yield name
            case ast.Import() | ast.ImportFrom():
                text = re.sub(r" as \w+", "", ast.unparse(node))
                if not text.startswith("from centrifuge"):
                    yield from re.findall(r"\b(?:_[^_]\w*|mock\b)", text)


def test_no_other_module_uses_one():
    planted = "from torch.utils import _pytree; from unittest import mock; x._version; getattr(x, '_base')"
    assert set(foreign_names([ast.parse(planted)])) == {"_pytree", "mock", "_version", "_base"}
    package = SOURCE.parents[1]
    paths = {*package.rglob("*.py"), *(package / "kernels").rglob("*.py")} - {SOURCE}
    assert sorted(foreign_names([ast.parse(path.read_text()) for path in paths])) == []


def test_nothing_reads_bytecode_or_stack_frames():
    assert not re.findall(r"currentframe|_getframe|f_back|co_names|co_code", SOURCE.read_text())


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        *(("torch.nn:Linear", f"_{verb}_state_dict") for verb in ("save_to", "load_from")),
        ("transformers.quantizers.base:HfQuantizer", "_dequantize"),
        *(
            ("transformers.quantizers.base:HfQuantizer", f"_process_model_{x}_weight_loading")
            for x in ("before", "after")
        ),
    ],
)
def test_the_documented_hooks_that_we_override(owner, method):
    assert f"self.{method}(" in inspect.getsource(
        inspect.getmodule(getattr(pkgutil.resolve_name(owner), method))
    ).replace("module.", "self.")
