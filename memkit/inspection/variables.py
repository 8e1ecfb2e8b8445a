"""Walks from the variables that the user knows to the objects behind them, running none of the user's code."""

import dis
import inspect
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from memkit.plugins import is_library_file

# These bound the walk's time. What lies beyond is still counted, but without a name.
DEEPEST = 7
MOST_OBJECTS = 500_000
_MOST_ITEMS = 200_000
# A larger dict is one holder, like a list.
_KEYS_NAMED = 32
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, FunctionType, FrameType, CodeType)
# IPython's aliases of Out, and its history.
_HIDDEN = frozenset({"_", "__", "___", "_oh", "_ih", "_dh", "In", "exit", "quit", "get_ipython"})


class Variable(NamedTuple):
    name: str
    code: CodeType | None

    @property
    def location(self) -> str | None:
        """Where it is first set."""
        if self.code is None:
            return None
        stores = (
            op for op in dis.get_instructions(self.code) if op.opname.startswith("STORE") and _sets(op, self.name)
        )
        offset = next((op.offset for op in stores), None)
        lines = (line for start, end, line in self.code.co_lines() if offset is not None and start <= offset < end)
        line = next(lines, None)
        if line is None and not self.code.co_flags & inspect.CO_OPTIMIZED:
            return None  # set in another cell or file
        return f"{os.path.basename(self.code.co_filename)}:{line or self.code.co_firstlineno}"


def _sets(op: dis.Instruction, name: str) -> bool:
    return op.opname != "STORE_ATTR" and name in (op.argval if isinstance(op.argval, tuple) else (op.argval,))


def running_frames() -> list[FrameType]:
    """This thread's frames, outermost first."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    return frames[::-1]


def local_variables(frame: FrameType) -> dict[str, object]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before 3.13 the frame keeps this copy, which would pin the tensors. Leave it if the program holds it too,
    # or a debugger, which writes it back.
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and not frame.f_trace and sys.getrefcount(snapshot) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def roots(frames: Iterable[FrameType], *, library: bool) -> list[tuple[Variable, object]]:
    """The variables of the user's frames and modules, or else of the libraries' frames."""
    found: list[tuple[Variable, object]] = []
    namespaces: dict[int, tuple[dict[str, Any], CodeType | None]] = {}
    for frame in frames:
        if is_library_file(frame.f_code.co_filename) != library:
            continue
        is_module = not frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if not is_module:
            found += [(Variable(name, frame.f_code), value) for name, value in local_variables(frame).items()]
        if not library and (is_module or id(frame.f_globals) not in namespaces):
            namespaces[id(frame.f_globals)] = frame.f_globals, frame.f_code if is_module else None
    if not library and (main := sys.modules.get("__main__")):
        namespaces.setdefault(id(vars(main)), (vars(main), None))
    module_level = [
        (Variable(name, code), value)
        for namespace, code in namespaces.values()
        for name, value in list(namespace.items())
        if name not in _HIDDEN and not name.startswith("__") and not name.lstrip("_").isdigit()
    ]
    return module_level + found


def walk(
    starts: Iterable[tuple[Variable, object]], visited: set[int], leaf: type
) -> Iterator[tuple[Variable, str, object]]:
    """Each reachable object under its shortest path. A list's items share its path, and a ``leaf`` is not opened."""
    opaque: dict[int, bool] = {}

    def is_opaque(value: object) -> bool:
        kind = id(type(value))
        return opaque[kind] if kind in opaque else opaque.setdefault(kind, issubclass(type(value), _OPAQUE))

    # Each entry is all the values under one path, since a list may have a great many.
    queue = deque((variable, variable.name, [value], 0, False) for variable, value in starts)
    queued = 0
    while queue and len(visited) < MOST_OBJECTS:
        variable, path, values, depth, is_item = queue.popleft()
        queued -= len(values)
        for value in values:
            is_leaf = type(value) is leaf
            if (identity := id(value)) in visited or (not is_leaf and is_opaque(value)):
                continue
            visited.add(identity)
            yield variable, path, value
            if not is_leaf and depth < DEEPEST and queued < MOST_OBJECTS and len(visited) < MOST_OBJECTS:
                for step, children in _children(value):
                    queued += len(children)
                    queue.append((variable, path if is_item else path + step, children, depth + 1, is_item or not step))


def _is_name(key: object) -> bool:
    """Numbered keys, such as "batch7", are items of one holder."""
    return type(key) is str and not any(map(str.isdigit, key))


def _children(value: Any) -> list[tuple[str, list[object]]]:
    """Goes by ``type()`` and the base classes' own methods: ``isinstance`` raises on a dead weak proxy."""
    kind = type(value)
    children: list[tuple[str, list[object]]] = []
    try:
        if issubclass(kind, dict):
            if dict.__len__(value) <= _KEYS_NAMED:
                children = [(f"[{key!r}]" if _is_name(key) else "", [item]) for key, item in dict.items(value)]
            else:
                children = [("", list(islice(dict.values(value), _MOST_ITEMS)))]
        for base in (list, tuple, set, frozenset, deque):
            if issubclass(kind, base):
                children = [("", list(islice(base.__iter__(value), _MOST_ITEMS)))]
        if kind.__dictoffset__:
            children += [(f".{name}", [item]) for name, item in object.__getattribute__(value, "__dict__").items()]
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType:
                children.append((f".{name}", [slot.__get__(value)]))
    except Exception:  # an empty slot, or a container that another thread is changing
        pass
    return children
