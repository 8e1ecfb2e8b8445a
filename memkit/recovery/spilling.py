"""Turns spilling on and off, and is its ledger: the allowance of RAM, the tally, and every sentence about it."""

import atexit
import functools
import math
import mmap
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from attrs import define, field

from memkit._shipped import Cargo, Extras, Impasse, Spiller
from memkit.causes.figures import Figures, LiveFacts
from memkit.inspection.notes import Notes, recovering
from memkit.machine.host import spare_bytes
from memkit.machine.state import process_wide
from memkit.model import Failure
from memkit.model import format_size as size
from memkit.model._sizes import MIB
from memkit.plugins._helpers import after_import
from memkit.recovery.attempts import log
from memkit.registry.asking import ask_one, capable, guarded
from memkit.registry.pools import reported_pools

# Asking the machine takes a millisecond, so small requests go by the last answer until they add up to this.
_ASKED_EVERY = 64 * MIB
# Shared memory would count against /dev/shm, and stay with forked workers.
_PRIVATE = {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS} if hasattr(mmap, "MAP_PRIVATE") else {}
# A pool that just holds a step's tensors still has holes.
_HOLES = 1.1
_LEAST_PART = 0.01
_CARGO: dict[Cargo, str] = {"saved": "what autograd saved", "optimizer": "the optimizer's state"}
_IMPASSES: dict[Impasse, str] = {
    "nothing_saved": "autograd had saved nothing that could move, and what the program itself holds must stay",
    "in_use": "all that could move has moved. The weights, the gradients and the tensors in use exceed the card by "
    "themselves",
    "holes": "all that could move has moved. The tensors in use, with the holes between them, fill the card",
    "unrepeatable": "the operation may have half run, or talks to other ranks, so it cannot be tried again",
    "compiled": "a compiled graph holds its tensors where they cannot move. Compile smaller parts of the model, or set "
    "TORCH_COMPILE_DISABLE=1",
    "foreign_optimizer": "only the framework's own optimizers that treat each weight alone can update in slices",
}


@define
class _Tally:
    began: float = field(factory=time.monotonic)
    moved: Counter[Cargo] = field(factory=Counter)
    seconds: float = 0.0
    steps: int = 0
    """Those in which something moved."""
    has_moved_in_step: bool = False
    has_ended_in_failure: bool = False
    """Until the job shows that it goes on."""
    most_held: int = 0
    room: int = 0
    rows: int | None = None
    """Of the step in which most was held."""
    batch: int = 0
    """The most rows in any step that ran out, since an epoch's last batch is short."""
    fixed: int | None = None
    """What stays between steps, on the device or on the host."""


class Ledger:
    def __init__(self) -> None:
        self._held = self._credit = self._missing = 0
        self._tally: _Tally | None = None
        self._has_announced = self._has_uncompiled = False
        self._impasses: Notes[str] = Notes()
        self._lock = threading.RLock()

    def borrow(self, size: int) -> mmap.mmap | None:
        with self._lock:
            if size > self._credit:
                # The machine's other ranks run out in the same step, and see the same spare RAM.
                spare = spare_bytes() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
                self._credit, self._missing = min(spare, max(size, _ASKED_EVERY)), size - spare
            if size > self._credit:
                return None
            try:
                buffer = mmap.mmap(-1, size, **_PRIVATE)  # unlike the heap, it goes back to the machine when dropped
            except OSError:
                self._missing = size
                return None
            self._credit, self._held = self._credit - size, self._held + size
        weakref.finalize(buffer, self._give_back, size).atexit = False
        return buffer

    def _give_back(self, size: int) -> None:
        with self._lock:
            self._held -= size

    def _running_tally(self) -> _Tally:
        self._tally = self._tally or _Tally()
        return self._tally

    def count_move(self, cargo: Cargo, size: int) -> None:
        tally = self._running_tally()
        tally.moved[cargo] += size
        tally.has_ended_in_failure = False
        tally.steps += not tally.has_moved_in_step
        tally.has_moved_in_step, tally.most_held = True, max(tally.most_held, self._held)
        recovering().most_spilled = max(recovering().most_spilled, self._held)
        if not self._has_announced:
            self._has_announced = recovering().has_recovered = True
            log.warning(
                "memkit: the GPU is full, so tensors now wait in RAM until they are needed. The result stays the same."
            )

    def count_time(self, seconds: float) -> None:
        if self._tally:
            self._tally.seconds += seconds

    def count_shortage(self, room: int, rows: int | None) -> None:
        tally = self._running_tally()
        if self._held >= tally.most_held:
            tally.room, tally.rows = room, rows
        tally.batch = max(tally.batch, rows or 0)

    def count_step(self, live: int) -> None:
        if tally := self._tally:
            tally.has_moved_in_step = tally.has_ended_in_failure = False
            tally.fixed = live + self._held

    def note_ceiling(self, size: int) -> None:
        recovering().ceilings.add(size)

    def note_uncompiled(self) -> None:
        if not self._has_uncompiled:
            self._has_uncompiled = True
            log.warning(
                "memkit: a compiled graph that does not fit whole now runs uncompiled, so its tensors can move."
            )

    def give_up(self, error: BaseException, impasse: Impasse) -> None:
        lack = (
            f"there is no more RAM to spare. {size(self._held)} had moved there, and at least "
            f"{size(max(self._missing, 0))} more was missing. Free some RAM, or raise the container's limit"
        )
        self._impasses.keep(error, lack if impasse == "no_ram" else _IMPASSES[impasse])
        if self._tally:
            self._tally.has_ended_in_failure = True

    def impasse_of(self, error: BaseException) -> str | None:
        return self._impasses.of(error)

    def report(self) -> None:
        tally, self._tally = self._tally, None
        if not tally or not tally.steps or tally.has_ended_in_failure:
            return
        cargo = " and ".join(words for kind, words in _CARGO.items() if tally.moved[kind])
        share = tally.seconds / (time.monotonic() - tally.began)
        log.warning(
            "memkit: %s%s moved to RAM and back in a step (%s), in %d step(s). That took %.0f%% of the time.\n"
            "    To need none: %s.",
            f"on rank {rank}, " if (rank := os.environ.get("RANK")) and os.environ.get("WORLD_SIZE") != "1" else "",
            *(size(tally.moved.total() // tally.steps), cargo, tally.steps, 100 * share, ", or ".join(_cures(tally))),
        )


def _cures(tally: _Tally) -> Iterator[str]:
    more = size(round((tally.room + tally.most_held) * _HOLES) - tally.room)
    yield f"about {more} more on the GPU" + (f" than the {size(tally.room)} that it had" if tally.room else "")
    if tally.fixed is None:
        return
    part = (tally.room / _HOLES - tally.fixed) / max(tally.room + tally.most_held - tally.fixed, 1)
    if part < _LEAST_PART or tally.moved["optimizer"] > tally.moved["saved"]:
        if tally.moved["optimizer"]:
            yield "an optimizer with less state"
    elif rows := math.floor((tally.rows or 0) * part):
        yield f"a batch of about {rows} in place of {tally.batch}"
    else:
        yield f"inputs of about {part:.0%} of this size"


class Spilling:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self._spillers: dict[str, Spiller] = {}
        self._users = 0
        self._lock = threading.RLock()
        atexit.register(self.ledger.report)
        for plugin in capable(Extras.make_spiller):
            after_import(plugin.module or "", functools.partial(self._attach, plugin.name))

    def _attach(self, name: str) -> None:
        if spiller := ask_one(name, Extras.make_spiller, self.ledger):
            self._spillers[name] = spiller
            self._count_user(0)

    def _count_user(self, change: int) -> None:
        with self._lock:
            self._users += change
            recovering().explain = self._explain if self._users else self._explain_impasse
            for name, spiller in self._spillers.items():
                with guarded(name, "switch spilling"):
                    spiller.switch(self._users > 0)

    def start(self) -> None:
        """For the rest of the process."""
        self._count_user(1)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._count_user(1)
        try:
            yield
        finally:
            self._count_user(-1)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For this thread, where a failure is wanted: to split the step, or to find a batch size."""
        with ExitStack() as stack:
            for spiller in self._spillers.values():
                stack.enter_context(spiller.paused())
            yield

    def can_help(self, failure: Failure) -> bool:
        has_pool = any(failure.framework in pools for pools in reported_pools().values())
        return failure.memory == "device" and failure.framework in self._spillers and has_pool

    def _explain_impasse(self, error: BaseException, failure: Failure) -> str | None:
        if not (impasse := self.ledger.impasse_of(error)):
            return None
        figures = Figures(failure, LiveFacts())
        if figures.request and figures.capacity and figures.request > figures.capacity:
            impasse = f"one operation needs {size(figures.request)} at once, which is more than the card has"
        return f"memkit could not recover: {impasse}."

    def _explain(self, error: BaseException, failure: Failure) -> str:
        if found := self._explain_impasse(error, failure):
            return found
        if failure.memory != "device":
            return "memkit could not recover: it makes room on a GPU, and this failure is elsewhere."
        if failure.framework not in self._spillers:
            return (
                f"memkit could not recover: {failure.framework or 'this program'} cannot move its tensors to RAM, so "
                "only a step that memkit can split is redone, as in a trainer or under memkit.accumulate."
            )
        return (
            "memkit could not recover: it did not see this allocation. It stops watching steps like those that had "
            "room, and cannot see what a library allocates by itself."
        )


spilling = process_wide(Spilling)
