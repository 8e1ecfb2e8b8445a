"""What import-linter, whose contracts are in pyproject.toml, cannot see."""

import ast

from rig import ROOT

POSIX_ONLY = {"fcntl", "resource", "pty", "termios", "pwd", "grp"}


def modules_imported_at_the_top(path):
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_every_file_can_be_imported_on_windows():
    paths = list(ROOT.glob("memkit*/**/*.py"))
    assert paths
    assert [path for path in paths if POSIX_ONLY & set(modules_imported_at_the_top(path))] == []
