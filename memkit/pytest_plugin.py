"""The ``gpu_memory`` marker. Every pytest run loads this, so the rest of memkit is loaded only by a marked test."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pytest

_USAGE = 'gpu_memory takes one size with a unit, or a number of bytes: @pytest.mark.gpu_memory("2GiB")'


def pytest_configure(config: Any) -> None:
    config.addinivalue_line("markers", "gpu_memory(size): fail if the test's tensors peak above this size (memkit)")


def pytest_collection_modifyitems(items: Iterable[Any]) -> None:
    for item in items:
        if marker := item.get_closest_marker("gpu_memory"):
            item.runtest = partial(_run_within, item.runtest, [*marker.args, *marker.kwargs.values()])


def _run_within(test: Callable[[], object], arguments: list[object]) -> None:
    __tracebackhide__ = True
    from memkit.watching.budgeted import excess

    budget = _size(arguments)
    if budget is None:
        pytest.fail(_USAGE, pytrace=False)
    if message := excess(test, budget):
        pytest.fail(message, pytrace=False)


def _size(arguments: list[object]) -> int | None:
    from memkit.model import parse_size

    if len(arguments) != 1 or type(arguments[0]) not in (str, int):
        return None
    try:
        return parse_size(str(arguments[0]))
    except ValueError:
        return None
