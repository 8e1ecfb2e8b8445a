"""Chooses the pieces of a batch, and remembers the size that worked."""

import math
from itertools import pairwise

from memkit.recovery import attempts

# Up to here one more piece is tried at a time, for the fewest pieces; then twice as many, for the fewest failures.
_FEW_PIECES = 4


class Splitter:
    def __init__(self) -> None:
        self._largest: int | None = None

    def bounds(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Even pieces, the larger ones first."""
        rows = stop - start
        pieces = max(math.ceil(rows / self._largest), 1) if self._largest else 1
        size, larger = divmod(rows, pieces)
        return list(pairwise(start + index * size + min(index, larger) for index in range(pieces + 1)))

    def shrink(self, error: Exception, piece: int, rows: int, advice: str = "") -> bool:
        """After a piece of a batch has failed, choose a smaller size. False means that the error must be raised."""
        failure = attempts.curable(error)
        if failure is None:
            return False
        if piece <= 1:
            self._largest = None  # the batch is not the trouble, so nothing has been learnt
            attempts.add_diagnosis(error, f"Even one row does not fit.{advice}")
            return False
        pieces = math.ceil(rows / piece)
        size = math.ceil(rows / (pieces + 1 if pieces < _FEW_PIECES else pieces * 2))
        self._largest = max(min(size, int(piece * attempts.fitting_part(failure)), piece - 1), 1)
        attempts.log.warning("memkit: out of memory at %d rows; retrying with at most %d.", piece, self._largest)
        attempts.drop(error)
        return True
