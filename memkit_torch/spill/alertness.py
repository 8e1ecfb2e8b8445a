"""Decides when operations need not be watched, so that a job with room keeps its speed.

An allocation can be tried again only if it was being watched before it failed. So watching stops only for work that has
been seen to fit: a round, from one optimizer step to the next, in which the same models get inputs no larger than in
two earlier rounds. Each outermost call of a module is compared before it runs, and anything new is watched. On a card
that is nearly full, only an exact repeat counts as seen. After a failure the watch never stops.
"""

import sys
import time
from collections import UserDict
from collections.abc import Iterable
from typing import Any, NamedTuple

from memkit_torch.spill import cards

# Below this part of the pool, holes and sizes that depend on values do not tip a step over.
_ROOMY = 0.8
# How often a resting job's pools are read, to notice a leak.
_LOOK_SECONDS = 0.2
_MOST_REMEMBERED = 4096
_DEEPEST = 4
_BACKWARD_GRAPH = object()


class _Load(NamedTuple):
    """The numbers in the inputs that one model gets in a round."""

    largest: int = 0
    total: int = 0


class _History:
    def __init__(self, weights: Iterable[Any]) -> None:
        self.frozen = [weight for weight in weights if not weight.requires_grad]
        self.sizes: set[int] = set()
        self.highest = self.confirmed = _Load()

    def record(self, load: _Load) -> None:
        self.confirmed = _Load(*map(max, self.confirmed, map(min, self.highest, load)))
        self.highest = _Load(*map(max, self.highest, load))


class Alertness:
    def __init__(self) -> None:
        self.is_alert = True
        self.rows: int | None = None
        """Of the largest input in this round."""
        self.has_failed = False
        self._requested = self._highest = 0
        self._next_look = 0.0
        self.forget()

    def forget(self) -> None:
        """Something has changed that no input shows."""
        self._histories: dict[object, _History] = {}
        self._round: dict[object, _Load] = {}
        self._repeats: set[object] = set()
        self.is_round_new = self.is_alert = True
        self._is_tight = self.trains = False
        self._largest = 0

    def note_failure(self) -> None:
        self.has_failed = self.is_alert = True

    def note_call(self, module: Any, inputs: Any) -> None:
        trains = sys.modules["torch"].is_grad_enabled()
        # A loss or an activation may be made anew for each call.
        key = (id(module) if _has_parts(module) else None, type(module), module.training, trains)
        history = self._histories.get(key)
        if history is None or any(weight.requires_grad for weight in history.frozen):
            history = self._histories[key] = _History(module.parameters())
        tensors = _tensors_in(inputs, _DEEPEST)
        self._note_load(key, history, size := sum(tensor.numel() for tensor in tensors))
        self.trains |= trains
        if self.is_alert and len(self._round) == 1 and size > self._largest:
            self._largest, self.rows = size, len(tensors[0]) if tensors[0].ndim and not tensors[0].is_nested else None

    def note_backward_graph(self) -> None:
        """It holds as much as the forward pass, so it counts as one more call, of the size of the round so far."""
        size = sum(load.total for key, load in self._round.items() if key is not _BACKWARD_GRAPH)
        self._note_load(_BACKWARD_GRAPH, self._histories.setdefault(_BACKWARD_GRAPH, _History(())), size)

    def _note_load(self, key: object, history: _History, size: int) -> None:
        earlier = self._round.get(key, _Load())
        load = self._round[key] = _Load(max(earlier.largest, size), earlier.total + size)
        is_within = size <= history.confirmed.largest and load.total <= history.confirmed.total
        if not size or not is_within or (self._is_tight and size not in history.sizes):
            self.is_round_new = self.is_alert = True
        if len(history.sizes) < _MOST_REMEMBERED:
            history.sizes.add(size)

    def end_round(self) -> None:
        loads, was_new = self._round.copy(), self.is_round_new
        self._round, self.is_round_new, self.trains, self._largest = {}, False, False, 0
        if self.has_failed or (not self.is_alert and time.monotonic() < self._next_look):
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        fills, was_tight = cards.fills(), self._is_tight
        self._is_tight = any(fill.peak > _ROOMY * fill.room for fill in fills)
        requested, self._requested = self._requested, sum(fill.requested for fill in fills)
        highest = max((fill.peak for fill in fills), default=0)
        is_repeat = not self.is_alert or self._is_a_repeat(loads, self._requested - requested)
        for key, load in loads.items():
            if key in self._histories:
                self._histories[key].record(load)
        has_grown, self._highest = highest > self._highest, highest
        is_unsure = self._is_tight and (has_grown or not was_tight or not is_repeat)
        self.is_alert = was_new or is_unsure or (not loads and self.is_alert)
        if len(self._histories) + len(self._repeats) > _MOST_REMEMBERED:
            self.forget()

    def _is_a_repeat(self, loads: dict[object, _Load], requested: int) -> bool:
        signature = frozenset(loads.items()), requested
        was_seen = signature in self._repeats
        self._repeats.add(signature)
        return was_seen


def _has_parts(module: Any) -> bool:
    return next(module.children(), None) is not None or next(module.parameters(), None) is not None


def _tensors_in(value: Any, depth: int) -> list[Any]:
    """Also in an object of the program's own, such as a batch of graphs."""
    if isinstance(value, sys.modules["torch"].Tensor):
        return [value]
    if isinstance(value, dict | UserDict):  # any other mapping may do work to list its values
        value = list(value.values())
    elif not isinstance(value, list | tuple):
        value = [] if callable(value) else list(getattr(value, "__dict__", {}).values())
    return [tensor for item in value for tensor in _tensors_in(item, depth - 1)] if depth else []
