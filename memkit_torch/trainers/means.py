"""Keeps a cross-entropy's mean the mean over the whole batch.

Each piece's loss counts by its share of the rows. That is wrong for a mean that ignores some targets or weights its
classes. Such a loss is therefore summed, and divided by the whole batch's count, which a rehearsal finds first.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from memkit.model import MemkitError
from memkit.plugins import Piece, imported
from memkit_torch import batches

T = TypeVar("T")


class Means:
    def __init__(self) -> None:
        self._needs_rehearsal = False

    def run(
        self, pieces: Sequence[Piece], step: Callable[[Piece, bool], T], forget: Callable[[], None] = lambda: None
    ) -> list[T] | None:
        """Call ``step(piece, is_rehearsal)`` for each piece. ``None`` means that they must be undone and run again.

        ``forget`` undoes the rehearsal's side effects.
        """
        if len(pieces) == 1:
            return [step(pieces[0], False)]
        totals = self._rehearse(pieces, step, forget) if self._needs_rehearsal else []
        outputs, counts = _run_counting(pieces, lambda piece: step(piece, False), totals)
        are_even = all(
            math.isclose(count, total * piece.share)
            for piece, own in zip(pieces, counts, strict=True)
            for count, total in zip(own, _totals(counts), strict=False)
        )
        if are_even or self._needs_rehearsal:
            return outputs
        self._needs_rehearsal = True
        return None

    @staticmethod
    def _rehearse(pieces: Sequence[Piece], step: Callable[[Piece, bool], T], forget: Callable[[], None]) -> list[float]:
        def rehearse(piece: Piece) -> None:
            step(piece, True)

        restore_random_state = batches.save_random_state(None)
        with imported("torch").no_grad():
            _, counts = _run_counting(pieces, rehearse, [])
        restore_random_state()
        forget()
        return _totals(counts)


def _totals(counts: list[list[float]]) -> list[float]:
    """For each mean of a step. If their number depends on the piece, each is of one row and needs no total."""
    return [sum(column) for column in zip(*counts, strict=True)] if len(set(map(len, counts))) == 1 else []


def _run_counting(
    pieces: Sequence[Piece], step: Callable[[Piece], T], totals: list[float]
) -> tuple[list[T], list[list[float]]]:
    outputs, counts = [], []
    for piece in pieces:
        losses = _Losses([total * piece.share for total in totals])
        with _mode_type()(losses.call):
            outputs.append(step(piece))
        counts.append(losses.counts)
    return outputs, counts


class _Losses:
    """Sees every function that one piece calls."""

    def __init__(self, divisors: list[float]) -> None:
        self._divisors = iter(divisors)
        self.counts: list[float] = []

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        functional = imported("torch").nn.functional
        if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
            raise MemkitError(
                f"This step ran out of memory, and cannot be split: it calls {function.__name__}, so ranks that split "
                "differently would hang. Choose a smaller batch for all ranks."
            )
        is_mean = function in (functional.cross_entropy, functional.nll_loss) and kwargs.get("reduction") == "mean"
        if not is_mean or args[1].is_floating_point():  # probabilities as targets are never ignored
            return function(*args, **kwargs)
        self.counts.append(_count(args[1], kwargs["weight"], kwargs["ignore_index"]))
        if divisor := next(self._divisors, None):
            return function(*args, **kwargs | {"reduction": "sum"}) / divisor
        return function(*args, **kwargs)


def _count(targets: Any, class_weights: Any, ignored: int) -> float:
    is_counted = targets != ignored
    if class_weights is None:
        return float(is_counted.sum())
    return float((class_weights[targets * is_counted] * is_counted).sum())


@functools.cache
def _mode_type() -> Any:
    class Mode(imported("torch").overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, call: Callable[[Any, Any, Any], Any]) -> None:
            super().__init__()
            self._call = call

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._call(function, args, kwargs or {})

    return Mode


def weighted_mean(values: Sequence[Any], pieces: Sequence[Piece]) -> Any:
    if len(values) == 1 and pieces[0].share == 1:
        return values[0]
    return sum(value * piece.share for value, piece in zip(values, pieces, strict=True))
