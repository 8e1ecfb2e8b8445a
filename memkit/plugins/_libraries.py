"""The contract for libraries that run on a framework, and help with writing their remedies."""

import math
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from memkit.model import Allocator, Remedy
from memkit.plugins._values import Case
from memkit.plugins._workload import Workload


@runtime_checkable
class RecognisesWorkloads(Protocol):
    """Tells from a failure's frames what the job was doing. This is what makes a plugin a library's."""

    def recognise(self, case: Case) -> Workload | None:
        """What ``case.trace`` shows, or ``None`` if this library had no part in the failure.

        A library that answers is listed in ``Failure.libraries``, and its ``advise`` is asked before the framework's.
        A framework's backend answers only for its own failures. It is asked last, and finds the libraries' answers in
        ``case.workload``.
        """


@runtime_checkable
class DescribesPools(Protocol):
    """Knows facts about its pools that take too long to read on every step of a watch."""

    def describe_pool(self, allocator: Allocator) -> Allocator:
        """One of the allocators from ``report_usage``, with those facts added."""


def keyword_remedy(id: str, text: str, /, **calls: Mapping[str, object]) -> Remedy:
    """Make a remedy that changes keyword arguments, with ``code`` and ``arguments`` that agree.

    :param id: the remedy's id.
    :param text: what to do and why; empty keeps memkit's own wording for that id.
    :param calls: for each call, by its plain name, the keywords with their values as Python source or as numbers.

    >>> keyword_remedy("smaller_batch", "", fit={"batch_size": 8}).code
    'fit(..., batch_size=8)'
    """
    arguments = {call: {name: str(value) for name, value in keywords.items()} for call, keywords in calls.items()}
    lines = [
        f"{call}(..., {', '.join(f'{name}={source}' for name, source in keywords.items())})"
        for call, keywords in arguments.items()
    ]
    return Remedy(id, text, "\n".join(lines), arguments)


def equal_pieces(batch_size: int, most_rows: int) -> tuple[int, int]:
    """Cut a batch into pieces for gradient accumulation.

    :param batch_size: the effective batch to keep.
    :param most_rows: the largest piece that fits.
    :return: the rows in a piece, and the number of pieces. Their product is the batch, unless that would take pieces
        under half of ``most_rows``: it is then a little larger.

    >>> equal_pieces(32, 6)
    (4, 8)
    """
    for rows in range(most_rows, (most_rows - 1) // 2, -1):
        if batch_size % rows == 0:
            return rows, batch_size // rows
    pieces = math.ceil(batch_size / most_rows)
    return math.ceil(batch_size / pieces), pieces
