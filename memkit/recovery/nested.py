"""Cuts and joins batches: arrays of any framework, inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from memkit.model import MemkitError
from memkit.plugins import SplitsBatches
from memkit.plugins._registry import active, guarded

_COLOURS = 3


def _owner(value: object) -> SplitsBatches | None:
    for backend, splitter in active(SplitsBatches):
        with guarded(backend.name, "recognise an array"):
            if splitter.is_array(value) is True:
                return splitter
    return None


def _parts(value: Any) -> list[Any] | None:
    """The children of a container, or ``None`` for anything else."""
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, tuple | list):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def _rebuilt(like: Any, parts: Sequence[Any]) -> Any:
    if isinstance(like, tuple | list):
        return type(like)(*parts) if hasattr(like, "_fields") else type(like)(parts)
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return dict(zip(like, parts, strict=True))
    twin = copy.copy(like)
    if isinstance(like, Mapping):
        for key, part in zip(like, parts, strict=True):
            twin[key] = part
    else:
        for field, part in zip(dataclasses.fields(like), parts, strict=True):
            object.__setattr__(twin, field.name, part)
    return twin


def _has_rows(value: Any) -> bool:
    """An array with a first axis, or a list of plain things such as sentences."""
    if isinstance(value, list):
        return not any(_arrays(value))
    return hasattr(value, "shape") and _owner(value) is not None and len(value.shape) > 0


def _arrays(value: Any) -> Iterator[tuple[Any]]:
    """Each array in a tuple of its own, since an array has no truth value."""
    if (parts := _parts(value)) is not None:
        for part in parts:
            yield from _arrays(part)
    elif hasattr(value, "shape") and _owner(value):
        yield (value,)


def _lengths(value: Any) -> Iterator[int]:
    if _has_rows(value):
        yield len(value) if isinstance(value, list) else int(value.shape[0])
    else:
        for part in _parts(value) or ():
            yield from _lengths(part)


def count_rows(batch: Any) -> int:
    lengths = set(_lengths(batch))
    if len(lengths) != 1:
        found = f"first axes of {sorted(lengths)}" if lengths else f"no array or list in this {type(batch).__name__}"
        raise MemkitError(
            f"Cannot split the batch: found {found}. Give every array one row for each example, and pass whatever "
            "all examples share in another way, such as a closure. An array needs a backend that can split it."
        )
    return lengths.pop()


def _may_be_images(value: Any) -> bool:
    shapes: list[Any] = [getattr(item, "shape", ()) for item in value] if isinstance(value, list) else []
    return len(shapes) > 1 and all(len(shape) == 3 and shape[0] == _COLOURS for shape in shapes)


def cut(batch: Any, start: int, stop: int) -> Any:
    if _has_rows(batch):
        return batch[start:stop]
    if _may_be_images(batch):
        raise MemkitError(
            "Cannot tell whether this list holds one image for each example, or several arrays with a row each. "
            "Pass a tuple for the latter; for the former, pass a list of indexes and look the images up."
        )
    parts = _parts(batch)
    if parts is None and len(getattr(batch, "shape", ())):
        raise MemkitError(f"No memkit backend can split a {type(batch).__name__}. Pass a plain array in its place.")
    return batch if parts is None else _rebuilt(batch, [cut(part, start, stop) for part in parts])


def wait_for(output: Any) -> None:
    for (array,) in _arrays(output):
        if owner := _owner(array):
            owner.wait_for(array)


def join(outputs: Sequence[Any], rows: Sequence[int]) -> Any:
    """The outputs of pieces with these numbers of rows, as one."""
    first = outputs[0]

    def has_one_per_row(length: Callable[[Any], object]) -> bool:
        return all(length(output) == count for output, count in zip(outputs, rows, strict=True))

    if owner := _owner(first):
        if has_one_per_row(lambda array: array.shape[0] if len(array.shape) else None):
            return owner.concatenate(outputs)
        raise MemkitError(
            f"Cannot join the pieces' outputs: {rows[0]} rows gave an array of shape {tuple(first.shape)}. Return one "
            "row for each example, and reduce afterwards."
        )
    if isinstance(first, list) and has_one_per_row(len):
        if set(rows) == {1} and all(any(_arrays(output)) and is_square(output, 1) for output in outputs):
            raise MemkitError(
                "Cannot tell whether this list holds one output for each example, or one array with a row for each. "
                "Return a tuple for the latter; for the former, drop each output's first axis of 1."
            )
        return [item for output in outputs for item in output]
    if isinstance(first, Mapping) and any(list(output) != list(first) for output in outputs):
        merged = {key: value for output in outputs for key, value in output.items()}
        if has_one_per_row(len) and len(merged) == sum(rows):
            return merged
        raise MemkitError("Cannot join the pieces' outputs: their keys differ. Return the same keys, or one a row.")
    parts = [_parts(output) for output in outputs]
    if parts[0] is not None and all(part is not None and len(part) == len(parts[0]) for part in parts):
        return _rebuilt(first, [join(column, rows) for column in zip(*parts, strict=True)])
    if isinstance(first, str | bool | None) and all(output == first for output in outputs):
        return first
    raise MemkitError(
        f"Cannot join the pieces' outputs of type {type(first).__name__}. Return one row for each example."
    )


def is_square(output: Any, rows: int) -> bool:
    """Whether more than one of an output's axes, a list included, is as long as its piece."""
    if isinstance(output, list) and len(output) == rows and any(_arrays(output)):
        return set(_lengths(output)) == {rows}
    if (parts := _parts(output)) is not None:
        return any(is_square(part, rows) for part in parts)
    return any(rows in tuple(array.shape)[1:] for (array,) in _arrays(output))
