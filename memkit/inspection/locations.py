"""Where in the user's files or notebook cells a variable is set."""

import dis
import inspect
import os
import re
from types import CodeType
from typing import Any, NamedTuple

from memkit.plugins import imported


def notebook() -> Any:
    """The running IPython shell, if there is one."""
    ipython = imported("IPython")
    return ipython.get_ipython() if ipython else None


def in_cell(filename: str, line: int) -> str | None:
    """A line of a notebook as the user sees it. Python knows a cell only by a made-up file name."""
    name_of = getattr(getattr(notebook(), "compile", None), "format_code_name", None)  # from IPython 8.6
    number = re.search(r"\d+", name[1]) if name_of and (name := name_of(filename)) else None
    return f"cell {number[0]}, line {line}" if number else None


class Variable(NamedTuple):
    name: str
    code: CodeType | None = None
    """The function or module that it belongs to, if that is running."""

    @property
    def location(self) -> str | None:
        """Where it is first set or, for a notebook's global, the latest cell that sets it."""
        code = self.code
        line = _first_store(code, self.name) if code else None
        if code and code.co_flags & inspect.CO_OPTIMIZED:
            line = line or code.co_firstlineno  # an argument
        if not code or not line:
            return _latest_cell(self.name)
        return in_cell(code.co_filename, line) or f"{os.path.basename(code.co_filename)}:{line}"


def _first_store(code: CodeType, name: str) -> int | None:
    offset = next((op.offset for op in dis.get_instructions(code) if _sets(op, name)), None)
    if offset is None:
        return None
    return next((line for start, end, line in code.co_lines() if start <= offset < end), None)


def _sets(op: dis.Instruction, name: str) -> bool:
    if not op.opname.startswith("STORE") or op.opname == "STORE_ATTR":
        return False
    return name in (op.argval if isinstance(op.argval, tuple) else (op.argval,))


def _latest_cell(name: str) -> str | None:
    cells = getattr(getattr(notebook(), "history_manager", None), "input_hist_raw", [])
    assignment = re.compile(rf"^(?:\w+, *)*{re.escape(name)}(?:, *\w+)*(?::[^=\n]+)? *=(?!=)", re.MULTILINE)
    for number in reversed(range(len(cells))):
        if found := assignment.search(cells[number]):
            line = cells[number].count("\n", 0, found.start()) + 1
            return f"cell {number}, line {line}"
    return None
