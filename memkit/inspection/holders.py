"""Finds what holds the memory, counts each storage once, and names it."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import attrgetter
from types import FrameType
from typing import NamedTuple

from memkit.inspection.variables import Variable, roots, running_frames, walk
from memkit.model import Category, Device, Failure, Holder
from memkit.plugins import Holding, ListsHolders
from memkit.plugins._registry import active, expect, guarded

# A storage that is a weight stays one, whoever else refers to it.
_CATEGORY_RANK = {"parameters": 3, "gradients": 2, "optimizer": 1}
_USER, _LIBRARY, _UNNAMED = 2, 1, 0
_NAMED_PER_CATEGORY = 5


# Its rank, its variable, its name, and the storage.
_Claim = tuple[tuple[int, int, bool], Variable | None, str, Holding]


class Group(NamedTuple):
    """The storages of one category under one name."""

    variable: Variable | None
    bytes: int
    storages: int
    largest: Holding
    times_saved: int
    """How many nodes of autograd graphs hold the largest too."""


Census = dict[tuple[Category, str], Group]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A scan makes many small objects, and the collections that they set off would take as long as the scan."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def census(
    device: Device | None, failed: Sequence[FrameType] = (), *, framework: str | None = None, named_only: bool = False
) -> Census:
    """``failed`` are a traceback's frames. The result refers to no tensor and no frame."""
    claims: dict[int, _Claim] = {}
    in_graphs: Counter[int] = Counter()
    for backend, lister in active(ListsHolders):
        if framework in (None, backend.name):
            with guarded(backend.name, "list its holders"):
                _Scan(lister, device, claims, in_graphs).run(failed, named_only)
    members: dict[tuple[Category, str], list[Holding]] = {}
    variables = {}
    for _, variable, name, holding in claims.values():
        members.setdefault((holding.category, name), []).append(holding)
        variables[name] = variable
    size = attrgetter("bytes")
    return {
        key: Group(variables[key[1]], sum(map(size, held)), len(held), largest, in_graphs[largest.address])
        for key, held in members.items()
        for largest in [max(held, key=size)]
    }


def forward_passes(groups: Census) -> float | None:
    """How often autograd has saved each weight matrix, on average. A forward pass saves each about once."""
    weights = [
        group for (kind, _), group in groups.items() if kind == "parameters" and len(group.largest.shape or ()) > 1
    ]
    reached = sum(group.times_saved for group in weights)
    return reached / len(weights) if reached else None


def _with_subclasses(types: Sequence[type]) -> Iterator[type]:
    """The scan goes by identity alone, since a metaclass can answer ``issubclass`` or ``hash`` with code of its own."""
    for kind in types:
        yield kind
        yield from _with_subclasses(type.__subclasses__(kind))


class _Scan:
    def __init__(
        self, lister: ListsHolders, device: Device | None, claims: dict[int, _Claim], in_graphs: Counter[int]
    ) -> None:
        self._lister, self._device, self._claims, self._in_graphs = lister, device, claims, in_graphs
        self._types = expect(lister.holder_types(), tuple)
        self._holder_types = set(map(id, _with_subclasses(self._types)))
        self._seen: dict[int, object] = {}

    def run(self, failed: Sequence[FrameType], named_only: bool) -> None:
        if not self._types:
            return
        visited: set[int] = set()
        for source, frames in ((_USER, [*running_frames(), *failed]), (_LIBRARY, failed)):
            for variable, path, value in walk(roots(frames, library=source == _LIBRARY), visited, self._types[0]):
                if id(type(value)) in self._holder_types:
                    self._record(value, source, variable, path)
        for value in () if named_only else self._unvisited(visited):
            self._record(value, _UNNAMED, None, f"<unnamed {type(value).__name__}>")

    def _unvisited(self, visited: set[int]) -> list[object]:
        everything = gc.get_objects()
        holding = compress(everything, map(self._holder_types.__contains__, map(id, map(type, everything))))
        return [value for value in holding if id(value) not in visited]

    def _record(self, value: object, source: int, variable: Variable | None, path: str) -> None:
        for holding in self._lister.list_holdings(value, self._device, self._seen):
            if source == _LIBRARY and holding.category == "other":
                holding = holding._replace(category="activations")  # a local of the pass that failed
            rank = _CATEGORY_RANK.get(holding.category, 0), source, not holding.indirect
            if holding.indirect:
                self._in_graphs[holding.address] += 1
            known = self._claims.get(holding.address)
            if known is None or rank > known[0]:
                self._claims[holding.address] = rank, variable, path + holding.suffix, holding


def holder_of(key: tuple[Category, str], group: Group) -> Holder:
    category, name = key
    location = group.variable.location if group.variable and category not in _CATEGORY_RANK else None
    tensor = group.largest.tensor
    return Holder(
        category=category, name=name, bytes=group.bytes, count=group.storages, tensor=tensor, location=location
    )


def holders(groups: Census, live: int | None = None, failure: Failure | None = None) -> tuple[Holder, ...]:
    """The largest by name and the rest of each category as one, reconciled with the allocator's count."""
    found = list(_largest(groups))
    seen = sum(group.bytes for group in groups.values())
    if live is not None and live > seen:
        found.append(
            Holder(category="unattributed", name="counted by the allocator, seen by no scan", bytes=live - seen)
        )
    at_failure = failure.allocator.allocated_bytes if failure and failure.allocator else None
    if failure and live is not None and at_failure is not None and at_failure - live > at_failure // 100:
        category: Category = "other" if failure.stage else "activations"
        found.append(Holder(category=category, name="freed before inspection", bytes=at_failure - live))
    return tuple(sorted(found, key=lambda holder: -holder.bytes))


def _largest(groups: Census) -> Iterator[Holder]:
    for category in dict.fromkeys(category for category, _ in groups):
        keys = sorted((key for key in groups if key[0] == category), key=lambda key: -groups[key].bytes)
        yield from (holder_of(key, groups[key]) for key in keys[:_NAMED_PER_CATEGORY])
        if rest := [groups[key] for key in keys[_NAMED_PER_CATEGORY:]]:
            size, count = sum(group.bytes for group in rest), sum(group.storages for group in rest)
            yield Holder(category=category, name=f"{len(rest)} smaller holders", bytes=size, count=count)
