"""Runs the steps of one protected trainer, and tells the user what it took."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from attrs import define, frozen

from memkit.model import MemkitError
from memkit.plugins import Piece
from memkit.plugins._registry import warn
from memkit.recovery import attempts, containers, randomness
from memkit.recovery.batch import Batch
from memkit.recovery.observer import Observer
from memkit.recovery.outputs import Joiner
from memkit.recovery.splitter import RegrowingSplitter

T = TypeVar("T")

_STEP_NAMES = {"train": "training", "evaluate": "evaluation", "predict": "prediction"}


@frozen
class _Piece:
    share: float
    cut: Callable[[], Any]
    rows: int = 0
    """Counted only if the batch is split."""


class _Step:
    """A batch with all that is needed to run it again."""

    def __init__(self, batch: Any, attempt: Callable[[Sequence[Piece]], Any]) -> None:
        self.attempt = attempt
        self.restore_random_state = randomness.save(None)
        self._untouched = [batch]
        self._copy = _in_new_containers(batch)  # a step may pop the labels from its batch

    def whole(self) -> Any:
        return self._untouched.pop() if self._untouched else _in_new_containers(self._copy)

    @functools.cached_property
    def batch(self) -> Batch | MemkitError:
        """Read only once something has failed. The error says why it cannot be split."""
        try:
            batch = Batch({"batch": self._copy})
            batch.cut(0, 1)
        except MemkitError as refusal:
            return refusal
        return batch


def _in_new_containers(batch: Any) -> Any:
    try:
        return containers.map_arrays(lambda array: array, batch)
    except TypeError:  # a container with a constructor of its own
        return batch


@define
class _Tally:
    steps: int = 0
    split_steps: int = 0
    failures: int = 0
    rows: int = 0
    """Of the largest batch that was split."""
    fitting_rows: int = 0
    """The size of piece with which every step would have run."""


class Guard:
    def __init__(self) -> None:
        self._splitters: dict[str, RegrowingSplitter] = defaultdict(RegrowingSplitter)
        self._tallies: dict[str, _Tally] = defaultdict(_Tally)
        self._accumulated: list[_Step] = []
        self._has_announced = self._has_warned = False
        self._advised: set[tuple[str, str]] = set()

    def run(
        self,
        phase: str,
        batch: Any,
        attempt: Callable[[Sequence[Piece]], T | None],
        undo: Callable[[], None],
        *,
        accumulates: bool = False,
    ) -> T:
        steps = [*(self._accumulated if accumulates else ()), _Step(batch, attempt)]
        if phase == "train":
            self._accumulated = steps
        position = len(steps) - 1
        while True:
            pieces, result = self._attempt(phase, steps[position])
            if result is None:
                undo()
                attempts.free_memory()
                position = 0
            elif position == len(steps) - 1:
                self.count(phase)
                self._count_pieces(phase, pieces)
                return result  # type: ignore[no-any-return]
            else:
                position += 1
            steps[position].restore_random_state()

    def _attempt(self, phase: str, step: _Step) -> tuple[list[_Piece], Any]:
        """The pieces, and the attempt's result or ``None`` if it must be run again."""
        splitter = self._splitters[phase]
        observer = Observer(self._warn_of_statistics, knows_axis=False, say_axis="Put the rows on the first axis.")
        pieces = _pieces(step, splitter, observer)
        try:
            with observer.piece(pieces[0].rows) if len(pieces) > 1 else nullcontext():
                return pieces, step.attempt(pieces)
        except Exception as error:
            if not attempts.curable(error):
                raise
            if isinstance(step.batch, MemkitError):
                attempts.add_diagnosis(error, f"This step cannot be redone in pieces. {step.batch}")
                raise
            if not splitter.shrink(error, step.batch, pieces[0].rows or step.batch.rows):
                raise
            self._announce(phase, step.batch.rows)
        self._tallies[phase].failures += 1
        return pieces, None

    def join(
        self, outputs: Sequence[Any], pieces: Sequence[Any], reduce: Callable[[Sequence[Any]], Any] | None = None
    ) -> Any:
        return outputs[0] if len(pieces) == 1 else Joiner([one.rows for one in pieces], reduce=reduce).join(outputs)

    def count(self, phase: str) -> None:
        self._tallies[phase].steps += 1

    def _count_pieces(self, phase: str, pieces: list[_Piece]) -> None:
        if len(pieces) == 1:
            return
        tally = self._tallies[phase]
        self._splitters[phase].note_success()
        tally.split_steps += 1
        tally.rows = max(tally.rows, sum(piece.rows for piece in pieces))
        tally.fitting_rows = min(tally.fitting_rows or pieces[0].rows, pieces[0].rows)

    def _announce(self, phase: str, rows: int) -> None:
        if not self._has_announced:
            self._has_announced = True
            attempts.log.warning(
                "memkit: a batch of %d rows ran out of memory in %s. Steps that do not fit are redone in pieces.",
                *(rows, _STEP_NAMES[phase]),
            )

    def _warn_of_statistics(self, layer: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{layer} takes its statistics from each piece, so the result differs from the unsplit step.")

    def finish(self, settings: Callable[[str, int, int], str]) -> None:
        """At the end of a call, let go of its batches and say which settings would have needed no splitting."""
        tallies, self._accumulated = self._tallies, []
        self._tallies = defaultdict(_Tally)
        for phase, tally in tallies.items():
            if not tally.split_steps:
                continue
            code = settings(phase, tally.rows, tally.fitting_rows)
            if (phase, code) in self._advised:
                continue
            self._advised.add((phase, code))
            attempts.log.warning(
                "memkit: %d of %d %s steps ran in pieces, after %d failed attempt(s). To need none, use:\n    %s",
                *(tally.split_steps, tally.steps, _STEP_NAMES[phase], tally.failures, code),
            )


def _pieces(step: _Step, splitter: RegrowingSplitter, observer: Observer) -> list[_Piece]:
    batch = step.batch if splitter.has_failed else None
    if not isinstance(batch, Batch) or len(bounds := splitter.bounds(batch)) == 1:
        return [_Piece(1.0, step.whole)]

    def cut(start: int, stop: int) -> Any:
        observer.rows = stop - start
        return batch.cut(start, stop)["batch"]

    return [
        _Piece((stop - start) / batch.rows, functools.partial(cut, start, stop), stop - start) for start, stop in bounds
    ]
