"""The contract for a library's trainer, which ``protect`` and ``find_batch_size`` go by.

The backend knows where the library runs a step, and how to undo one. memkit chooses the pieces and retries.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar, runtime_checkable

T = TypeVar("T")


class Piece(Protocol):
    """Some rows of a batch, or all of them."""

    @property
    def share(self) -> float:
        """Its part of the batch's rows: 1 for a batch that is not split."""

    def cut(self) -> Any:
        """Its rows, in the form of the batch."""


class StepGuard(Protocol):
    """memkit's side of one protected trainer."""

    def run(
        self,
        phase: str,
        batch: Any,
        attempt: Callable[[Sequence[Piece]], T | None],
        undo: Callable[[], None],
        *,
        accumulates: bool = False,
    ) -> T:
        """Run a step in as few pieces as fit, and return what its last attempt returned.

        :param phase: ``"train"``, ``"evaluate"`` or ``"predict"``.
        :param attempt: Runs every piece. It may return ``None`` to be undone and run again.
        :param undo: Drops what a failed attempt has done, gradients included.
        :param accumulates: Whether the step adds to the gradients of the step before. Since ``undo`` drops those too,
            the earlier steps' attempts are then run again first.
        """

    def count(self, phase: str) -> None:
        """Count a step that ran whole without ``run``."""

    def join(
        self, outputs: Sequence[Any], pieces: Sequence[Piece], reduce: Callable[[Sequence[Any]], Any] | None = None
    ) -> Any:
        """Join the pieces' outputs as ``chunked`` does. ``reduce`` combines those that are single numbers."""


class TrainerKind(Protocol):
    """One library's trainer class."""

    @property
    def module(self) -> str:
        """The module that has the class."""

    @property
    def class_name(self) -> str:
        """The class's name in that module."""

    @property
    def methods(self) -> Sequence[str]:
        """The methods that run steps. One may call another."""

    def check(self, trainer: Any, arguments: Sequence[Any]) -> None:
        """Raise ``MemkitError``, naming the cause, if a step cannot be redone safely.

        It is called by ``protect`` with no arguments, and before each of the methods with that call's.
        """

    def protecting(self, trainer: Any, method: str, guard: StepGuard) -> AbstractContextManager[object]:
        """A context around one call of a method, in which each step goes through ``guard.run``."""

    def settings(self, trainer: Any, phase: str, rows: int, fitting_rows: int) -> str:
        """The code that would run batches of ``rows`` in pieces of at most ``fitting_rows`` without memkit."""

    def trials(
        self, trainer: Any, data: Sequence[Any]
    ) -> AbstractContextManager[tuple[Callable[[int], object], int | None]]:
        """A context that gives a trial for ``find_batch_size`` and the rows in the data, and then undoes the trials."""


@runtime_checkable
class ProtectsTrainers(Protocol):
    """Serves ``protect``, ``memkit run --recover`` and ``find_batch_size`` with a trainer."""

    @property
    def trainer_kinds(self) -> Sequence[TrainerKind]:
        """The trainers that it knows. It is asked even if its framework is not imported."""


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Give an object or a module other attributes for the length of a block, unseen by its ``__setattr__``."""
    own = vars(owner)
    earlier = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(earlier)
