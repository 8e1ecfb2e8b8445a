"""Spilling beside ``torch.compile``.

A compiled graph holds all its tensors until it returns, so only those of other graphs can move while it runs. One that
does not fit by itself runs again as the plain operations that it was traced from, whose tensors can move one by one.
A backward pass cannot run again, so it makes room as it goes (``unused``).
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from memkit._shipped import SpillLedger
from memkit_torch import batches
from memkit_torch.spill import private, private_compiler, unused
from memkit_torch.spill.saved import SavedTensors

# BatchNorm's statistics change in place with no trace, so inputs of their size are copied before each watched call.
_STATISTICS_BYTES = 1 << 16


class Graph:
    """Calls one compiled graph. ``plain`` is the traced module that it was compiled from."""

    def __init__(
        self,
        plain: Any,
        launches_in_sight: bool,
        saved: SavedTensors,
        ledger: SpillLedger,
        is_watching: Callable[[], bool],
    ) -> None:
        self._plain, self._saved, self._ledger, self._is_watching = plain, saved, ledger, is_watching
        self._changed = private_compiler.changed_inputs(plain)
        self._launches_in_sight, self._talks = launches_in_sight, private_compiler.talks_to_other_ranks(plain)
        self._is_too_large = False

    def call(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        if self._is_too_large:
            return self._plain(*args)
        if not self._is_watching():
            return compiled(*args)
        torch = sys.modules["torch"]
        tensors = {index: one for index, one in enumerate(args) if isinstance(one, torch.Tensor)}
        if not torch.is_grad_enabled() or not any(one.requires_grad for one in tensors.values()):
            return compiled(*args)
        undo, first = self._way_back(tensors), private.next_creation_order()
        try:
            return self._adopted(compiled(*args), first)
        except torch.OutOfMemoryError as error:
            if undo is None:
                self._ledger.give_up(error, "compiled")
                raise
        self._is_too_large = True
        undo()
        self._ledger.note_uncompiled()
        return self._plain(*args)

    def _adopted(self, outputs: Any, first: int) -> Any:
        """Between two graphs there may be no operation that would show the first one's results."""
        tensors = batches.tensors_in(outputs)
        self._saved.adopt_graphs(tensors)
        if self._launches_in_sight:
            unused.mark_in_sight(tensors, first)
        return outputs

    def _way_back(self, tensors: dict[int, Any]) -> Callable[[], None] | None:
        """``None`` for a graph that changes more than can be put back, or whose collectives would run twice."""
        torch = sys.modules["torch"]
        small = {
            index: one
            for index, one in tensors.items()
            if type(one) is torch.Tensor
            and not one.requires_grad
            and one.is_contiguous()
            and one.nbytes <= _STATISTICS_BYTES
        }
        if self._talks or self._changed - small.keys():
            return None
        copies = [(one, one.clone()) for one in small.values() if not one.is_inference()]
        restore_random_state, restore_modes = (
            batches.save_random_state(None),
            private_compiler.save_grad_and_autocast_modes(),
        )

        def undo() -> None:
            restore_modes()
            restore_random_state()
            for tensor, copy in copies:
                private.unversioned(tensor).copy_(copy)

        return undo
