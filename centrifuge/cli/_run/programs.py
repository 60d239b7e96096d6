"""What a word on the command line names, and how a shell would start it."""

import ast
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

from centrifuge.cli._shared.errors import UsageError

_PYTHON_SUFFIXES = ".py", ".pyw", ".pyc", ".pyz"
_SHELL_SUFFIXES = ".sh", ".bash", ".slurm", ".sbatch", ".pbs"
_ANY_PYTHON = re.compile(r"(\S*/)?env python[\d.]*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL | re.ASCII)
_LONGEST_LINE = 4096


def take_assignments(words: list[str]) -> list[str]:
    """Puts leading words such as CUDA_VISIBLE_DEVICES=0 into the environment. Returns the others."""
    while words and not Path(words[0]).exists() and (match := _ASSIGNMENT.fullmatch(words[0])):
        os.environ[match[1]], words = match[2], words[1:]
    return words


def _on_the_path(name: str) -> str | None:
    """This environment's own commands are found last."""
    folders = os.pathsep.join((*os.get_exec_path(), str(Path(sys.executable).parent)))
    if (found := shutil.which(name, path=folders)) is not None:
        os.environ["PATH"] = folders  # for the programs that it starts
    return found


def shell() -> str:
    return shutil.which("bash") or "/bin/sh"


def is_text(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" not in file.readline(_LONGEST_LINE)


def _is_python(path: Path) -> bool:
    try:
        ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return False
    return True


def _by_first_line(path: Path, line: str) -> list[str] | None:
    """`line` follows the file's #!. The file need not have its run bit."""
    if line.endswith("\r"):
        raise UsageError(f"{path} has Windows' line ends, with which no shell starts it; convert it, as with dos2unix")
    is_executable, interpreter = os.access(path, os.X_OK), line.split(maxsplit=1)
    if _ANY_PYTHON.fullmatch(line) or (not is_executable and Path(interpreter[0]).name.startswith("python")):
        return None
    if not os.access(interpreter[0], os.X_OK):
        raise UsageError(f"the first line of {path} names {interpreter[0]} to run it, and there is no such program")
    return [*interpreter, os.path.abspath(path)]


def _for_file(path: Path) -> list[str] | None:
    with path.open("rb") as file:
        first = file.readline(_LONGEST_LINE)
    if first.startswith(b"#!") and first[2:].strip():
        return _by_first_line(path, os.fsdecode(first[2:]).strip(" \t\n"))
    if first.startswith(b"PK") and zipfile.is_zipfile(path):
        return None
    whole = os.path.abspath(path)  # links stay, as a virtual environment's Python is one
    if not is_text(path):
        return [whole]
    if path.suffix in _SHELL_SUFFIXES or os.access(path, os.X_OK):
        return [shell(), whole]
    if not _is_python(path):
        raise UsageError(f"{path} is no Python script, and has no #! line; put the program that runs it before it")
    return None


def command_for(name: str) -> list[str] | None:
    """The words that start it, or None for a Python script, which runs in this process."""
    path = Path(name)
    is_bare = os.sep not in name and not (path.suffix and path.exists())
    if is_bare and (found := _on_the_path(name)):
        return [found]
    if (path / "__main__.py").is_file() or (path.is_file() and path.suffix in _PYTHON_SUFFIXES):
        return None
    if path.is_dir():
        raise UsageError(f"{name} is a folder with no __main__.py; name a script in it")
    if not path.is_file():
        raise UsageError(f"there is no script {name}, and no such command on the PATH")
    return _for_file(path)
