"""``%%memkit``: measures a notebook's cell."""

import ast
from typing import Any

from memkit.inspection.locations import notebook
from memkit.model import MemkitError
from memkit.watching.measure import measure


def memkit(line: str, cell: str) -> Any:
    """Run the cell, then print the peak of its GPU memory and what stays."""
    if line.strip():
        raise MemkitError("%%memkit takes no arguments. Put the code on the lines below it.")
    shell = notebook()
    source = "\n" + shell.transform_cell(cell)  # the magic itself is the cell's first line
    filename = shell.compile.cache(source, len(shell.history_manager.input_hist_raw) - 1)
    tree = ast.parse(source, filename)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    measurement = measure()
    try:
        with measurement:
            exec(compile(tree, filename, "exec"), shell.user_ns)
            if isinstance(last, ast.Expr):
                return eval(compile(ast.Expression(last.value), filename, "eval"), shell.user_ns)
    finally:
        print(measurement)
    return None
