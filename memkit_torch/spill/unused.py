"""What a compiled backward pass has unpacked, and has not used yet.

Such a pass takes all that its graph saved before its first kernel, and holds it where no hook reaches. So as a last
resort a storage is emptied in place, and is filled again just before an operation or a generated kernel gets it. That
is safe because nothing but autograd could see the storage when it was unpacked.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from memkit._shipped import SpillLedger
from memkit_torch import internals
from memkit_torch.batches import tensors_in
from memkit_torch.spill import cards, private, private_compiler

_IN_SIGHT, _HOOK = "memkit_in_sight", "memkit_hook"


def mark_in_sight(outputs: list[Any], first: int) -> None:
    """The compiled nodes behind these, from the number ``first`` on, reach tensors only in ways that memkit sees."""
    waiting, seen = [private.saving_node(tensor) for tensor in outputs], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and private.creation_order(node) >= first:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    for node in filter(private.is_compiled, seen):
        node.metadata[_IN_SIGHT] = object()  # it stands for the node, without keeping it alive


def is_in_sight(node: Any) -> bool:
    return node is not None and _IN_SIGHT in node.metadata


class UnusedTensors:
    """``with_room`` and ``lock`` are as for ``SavedTensors``. ``sees_operations`` tells that for this thread."""

    def __init__(
        self,
        ledger: SpillLedger,
        with_room: Callable[[Callable[[], Any]], Any],
        lock: Any,
        sees_operations: Callable[[], bool],
    ) -> None:
        self._ledger, self._with_room, self._lock, self._sees_operations = ledger, with_room, lock, sees_operations
        self._unpacked_by: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        """For each storage, its node's mark. The first are the oldest, which the pass needs last."""
        self._contents: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """For each storage that is empty, its copy on the host."""
        self._launches = private_compiler.KernelLaunches(self.prepare)

    def note_unpacked(self, storage: Any) -> None:
        node = private.running_node()
        if is_in_sight(node) and storage.resizable() and self._sees_operations():
            self._launches.watch()
            self._unpacked_by[storage] = node.metadata[_IN_SIGHT]

    def rest(self) -> None:
        with self._lock:
            self._unpacked_by.clear()
            if not self._contents:
                self._launches.unwatch()

    def prepare(self, arguments: object) -> None:
        """These are about to be used, so they come back, and stay."""
        if self._unpacked_by or self._contents:
            with internals.without_torch_function():
                self._take([one.untyped_storage() for one in tensors_in(arguments) if private.has_storage(one)])

    def take(self, storage: Any) -> bool:
        """Tells whether it was still unused."""
        was_unused = storage in self._unpacked_by
        self._take([storage])
        return was_unused

    def _take(self, storages: list[Any]) -> None:
        with self._lock:
            for storage in storages:  # first, or making room for one could empty the next
                self._unpacked_by.pop(storage, None)
            for storage in storages:
                if storage in self._contents:
                    self._with_room(functools.partial(self._fill, storage))

    def _fill(self, storage: Any) -> None:
        private.resize(storage, self._contents[storage].nbytes())
        cards.copy_bytes(storage, self._contents[storage])
        del self._contents[storage]

    def movable(self, device: Any) -> Iterator[Callable[[], int | None]]:
        """For each storage, a function that empties it and gives its size, or ``None`` if there is no RAM for it."""
        if not is_in_sight(node := private.running_node()):
            return
        for storage, mark in list(self._unpacked_by.items()):
            if mark is node.metadata[_IN_SIGHT] and storage.device == device and storage.nbytes():
                yield functools.partial(self._empty, storage, node)

    def _empty(self, storage: Any, node: Any) -> int | None:
        size = int(storage.nbytes())
        if (host := cards.host_storage(self._ledger, size)) is None:
            return None
        cards.copy_bytes(host, storage)
        self._contents[storage] = host
        private.resize(storage, 0)
        self._ledger.count_move("saved", size)
        if _HOOK not in node.metadata:  # a graph may return what it saved, untouched
            node.metadata[_HOOK] = node.register_hook(lambda gradients, _: self.prepare(gradients))
        return size
