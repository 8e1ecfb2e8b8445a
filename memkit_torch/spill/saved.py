"""What autograd has saved for the backward pass, moved to the host oldest first and brought back on demand.

Each saved tensor gets hooks of its own after it was saved, as operations show their inputs' graphs. Default hooks would
also take the weights, break ``torch.func``, and compete with the program's own. The hooks keep a storage rather than a
tensor, so that a shared one moves once, and so that its count of owners tells when nothing else can see it.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from memkit._shipped import SpillLedger
from memkit_torch.spill import cards, private
from memkit_torch.spill.unused import UnusedTensors

_ADOPTED = "memkit_adopted"


class Block:
    """One storage, on its card or on the host."""

    __slots__ = ("__weakref__", "device", "is_away", "size", "storage", "stream")

    def __init__(self, storage: Any) -> None:
        self.storage, self.device, self.size = storage, storage.device, storage.nbytes()
        self.stream, self.is_away = cards.stream_of(self.device), False

    @property
    def is_on_card(self) -> bool:
        """A compiled backward pass may have left it empty."""
        return not self.is_away and self.storage.nbytes() > 0


class Packed:
    """A saved tensor, as a view of a block."""

    __slots__ = ("block", "dtype", "version", "version_watch", "view")

    def __init__(self, block: Block, tensor: Any) -> None:
        self.block, self.dtype = block, tensor.dtype
        self.view = tensor.storage_offset(), tensor.shape, tensor.stride()
        # Autograd does not check the version of a tensor that has hooks.
        self.version_watch = private.version_watch(tensor)
        self.version = private.version_of(self.version_watch)

    def on_card(self) -> Any:
        """The tensor if it is there now, for whoever lists the card's holders."""
        return cards.tensor_over(self.block.storage, self.dtype, *self.view) if self.block.is_on_card else None


class SavedTensors:
    """``with_room(function)`` calls a function that allocates, making room if it must. ``lock`` guards all moves."""

    def __init__(
        self, ledger: SpillLedger, with_room: Callable[[Callable[[], Any]], Any], lock: Any, unused: UnusedTensors
    ) -> None:
        self._ledger, self._with_room, self._lock, self._unused = ledger, with_room, lock, unused
        self._on_card: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        """By storage, the oldest first."""
        self._slots = private.SlotReader()
        self._all: weakref.WeakSet[Block] = weakref.WeakSet()

    def adopt_graphs(self, tensors: Iterable[Any]) -> None:
        waiting = [private.saving_node(tensor) for tensor in tensors if tensor.requires_grad]
        new = []
        while waiting:
            node = waiting.pop()
            if node is not None and _ADOPTED not in (marks := node.metadata):
                marks[_ADOPTED] = True
                new.append(node)
                waiting += [following for following, _ in node.next_functions]
        for node in sorted(new, key=private.creation_order):
            self._adopt(self._slots.plainly_saved(node))

    def adopt_checkpoint(self, frame: Any) -> None:
        self._adopt(self._slots.checkpoint_inputs(frame))

    def _adopt(self, filled: list[tuple[Any, Any]]) -> None:
        for slot, tensor in filled:
            # Attention, for one, goes another way if its arguments are no longer one object.
            if self.takes(tensor) and sum(other is tensor for _, other in filled) == 1:
                with suppress(RuntimeError):  # it has hooks from before memkit looked
                    slot.register_hooks(self.pack, self._unpack_unchanged)

    def takes(self, tensor: Any) -> bool:
        return cards.is_worth_moving(tensor) and not private.is_part_of_a_leaf(tensor)

    def pack(self, tensor: Any) -> Packed:
        storage = tensor.untyped_storage()
        with self._lock:
            block = self._on_card.pop(private.identity_of(storage), None) or Block(storage)
            self._on_card[private.identity_of(storage)] = block
            self._all.add(block)
        return Packed(block, tensor)

    def _unpack_unchanged(self, packed: Packed) -> Any:
        if (version := private.version_of(packed.version_watch)) != packed.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{packed.dtype} {list(packed.view[1])}] is at version {version}; expected version {packed.version} "
                "instead."
            )
        return self.unpack(packed)

    def unpack(self, packed: Packed) -> Any:
        block = packed.block
        with self._lock:
            if block.is_away:
                self._with_room(lambda: self._bring_back(block))
            if self._unused.take(block.storage) or private.has_one_owner(block.storage):
                self._unused.note_unpacked(block.storage)
            tensor = cards.tensor_over(block.storage, packed.dtype, *packed.view)
        if (stream := cards.stream_of(block.device)) != block.stream:
            tensor.record_stream(stream)
        return tensor

    def _bring_back(self, block: Block) -> None:
        torch = sys.modules["torch"]
        with cards.on_stream(block.stream):
            storage = torch.empty(block.size, dtype=torch.uint8, device=block.device).untyped_storage()
            cards.copy_bytes(storage, block.storage)
        block.storage, block.is_away = storage, False
        self._on_card[private.identity_of(storage)] = block

    def has_any(self, device: Any) -> bool:
        with self._lock:
            return any(block.device == device for block in self._all)

    def movable(self, device: Any) -> Iterator[Callable[[], int | None]]:
        """For each block, a function that moves it and gives its size, or ``None`` if there is no RAM for it."""
        for block in list(self._on_card.values()):
            if block.device == device and block.is_on_card and private.has_one_owner(block.storage):
                yield lambda block=block: self._send_away(block)  # type: ignore[misc]

    def _send_away(self, block: Block) -> int | None:
        if (host := cards.host_storage(self._ledger, block.size)) is None:
            return None
        with cards.on_stream(block.stream):
            cards.copy_bytes(host, block.storage)
        del self._on_card[private.identity_of(block.storage)]
        block.storage, block.is_away = host, True
        self._ledger.count_move("saved", block.size)
        return int(block.size)
