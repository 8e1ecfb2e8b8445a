"""What is noted as a failure happens, for a diagnosis that may come later."""

import math
import os
from collections.abc import Callable
from typing import Generic, TypeVar

from attrs import evolve

from memkit.machine.state import process_wide
from memkit.model import Failure

T = TypeVar("T")

# The exception gets a mark, since keeping the exception itself would keep its frames and their tensors.
_MARK = "_memkit_mark"
# Enough for the failures of a sweep that diagnoses them at its end.
_MOST_FAILURES = 64
# Messages give sizes to two decimals.
_ROUNDING = 0.005


class Notes(Generic[T]):
    def __init__(self) -> None:
        self._by_mark: dict[str, T] = {}

    def keep(self, error: BaseException, note: T) -> None:
        self._by_mark[vars(error).setdefault(_MARK, os.urandom(8).hex())] = note
        for mark in list(self._by_mark)[:-_MOST_FAILURES]:
            self._by_mark.pop(mark, None)

    def of(self, error: BaseException) -> T | None:
        return self._by_mark.get(vars(error).get(_MARK, ""))


class Recovering:
    def __init__(self) -> None:
        self.has_recovered = False
        self.most_spilled = 0
        self.ceilings: set[int] = set()
        """The sizes at which spilling has stopped a pool."""
        self.explain: Callable[[BaseException, Failure], str | None] = lambda error, failure: None
        """Says why recovery could not prevent a failure, or gives ``None`` if it was not on."""

    def disown_cap(self, failure: Failure) -> Failure:
        """A framework reports spilling's ceiling as a cap, which the user would then be told to raise."""
        pool = failure.allocator
        if pool and any(math.isclose(pool.limit_bytes or 0, size, rel_tol=_ROUNDING) for size in list(self.ceilings)):
            return evolve(failure, allocator=evolve(pool, limit_kind=None))
        return failure


recovering = process_wide(Recovering)
