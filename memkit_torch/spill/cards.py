"""All that spilling asks of a card, and the two settings of its allocator that a full one needs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from memkit._shipped import SpillLedger
from memkit_torch import internals, usage
from memkit_torch.spill import private

# Moving less than this would cost more time than it gives room.
_SMALLEST_BYTES = 1 << 16

# This part of the card, within these bounds.
_HEADROOM, _LEAST_HEADROOM, _MOST_HEADROOM = 1 / 64, 16 << 20, 512 << 20
# Holes in blocks of this part of a card can end a job. PyTorch takes no bound up to 20 MiB.
_HUGE_BLOCK, _LEAST_HUGE = 1 / 32, 20 << 20
_ROUNDING_OF_SEGMENTS = 20 << 20
_OWN_WAYS_AGAINST_HOLES = ("max_split_size_mb", "expandable_segments", "cudaMallocAsync")


class Fill(NamedTuple):
    peak: int
    room: int
    """The most that the pool could be."""
    requested: int
    """The sum of all requests so far. Two steps that add the same to it have done the same."""


def has_started() -> bool:
    return bool(sys.modules["torch"].cuda.is_initialized())


def is_card(device: Any) -> bool:
    return bool(device.type == "cuda")


def is_on_host(tensor: Any) -> bool:
    return bool(tensor.is_cpu)


def is_worth_moving(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and is_card(tensor.device)
    if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return False
    return bool(tensor.untyped_storage().nbytes() >= _SMALLEST_BYTES) and not private.has_attributes(tensor)


def device_at(index: int | None) -> Any:
    torch = sys.modules["torch"]
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def stream_of(device: Any) -> Any:
    return sys.modules["torch"].cuda.current_stream(device)


def on_stream(stream: Any) -> Any:
    return sys.modules["torch"].cuda.stream(stream)


def finish_work(device: Any) -> None:
    """Any stream may still be writing or reading a tensor that Python has let go of."""
    sys.modules["torch"].cuda.synchronize(device)


def is_capturing() -> bool:
    return has_started() and bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def generator_of(device: Any) -> Any:
    torch = sys.modules["torch"]
    torch.cuda.init()
    return torch.cuda.default_generators[device_at(device.index).index]


def room(device: Any) -> int:
    cuda = sys.modules["torch"].cuda
    possible = pool_bytes(device) + int(cuda.mem_get_info(device)[0])
    return min(possible, usage.cap(cuda, device.index) or possible)


def live_bytes(device: Any) -> int:
    return int(sys.modules["torch"].cuda.memory_allocated(device))


def pool_bytes(device: Any) -> int:
    return int(sys.modules["torch"].cuda.memory_reserved(device))


def free_bytes(device: Any) -> int:
    return room(device) - live_bytes(device)


def may_lack_room(device: Any, size: int) -> bool:
    """Gloo is sure to copy its tensors, and the pool's holes may all be too small. Other work in place seldom does."""
    distributed = sys.modules["torch"].distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_backend() == "gloo":
        return room(device) - pool_bytes(device) < size + _ROUNDING_OF_SEGMENTS
    return free_bytes(device) < size


def can_allocate(device: Any, size: int) -> bool:
    torch = sys.modules["torch"]
    try:
        torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return False
    return True


def fills() -> list[Fill]:
    cuda = usage.started_cuda()
    return [
        Fill(
            stats["allocated_bytes"]["all"]["peak"],
            room(device_at(index)),
            stats["requested_bytes"]["all"]["allocated"],
        )
        for index, stats in (usage.statistics(cuda) if cuda else {}).items()
    ]


def host_storage(ledger: SpillLedger, size: int) -> Any:
    torch, buffer = sys.modules["torch"], ledger.borrow(size)
    return None if buffer is None else torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def tensor_over(storage: Any, dtype: Any, *view: Any) -> Any:
    return sys.modules["torch"].empty(0, dtype=dtype, device=storage.device).set_(storage, *view)


def copy_bytes(target: Any, source: Any) -> None:
    """Between storages, on the current stream. It returns once the bytes have arrived."""
    as_bytes = sys.modules["torch"].uint8
    tensor_over(target, as_bytes).copy_(tensor_over(source, as_bytes))


class Headroom:
    """Stops a pool a little short of its card, since cuBLAS, NCCL and new kernels allocate beside it.

    That also spares the driver a failed allocation each time, for which PyTorch would print a warning. A failure that
    the program can see happens without it, or it would read as a cap.
    """

    def __init__(self, ledger: SpillLedger) -> None:
        self._ledger = ledger
        self._fractions: dict[int, tuple[float, float | None]] = {}
        """For each card, the fraction that was there and the one that was set."""

    def leave(self, device: Any) -> None:
        knob, index = internals.FractionKnob("cuda"), device.index
        if index in self._fractions or (earlier := knob.get(index)) is None:
            return
        cuda = sys.modules["torch"].cuda
        free, total = cuda.mem_get_info(device)
        headroom = min(max(total * _HEADROOM, _LEAST_HEADROOM), _MOST_HEADROOM)
        if 0 < (fraction := (pool_bytes(device) + free - headroom) / total) < earlier:
            knob.set(fraction, index)
            self._ledger.note_ceiling(round(fraction * total))
        self._fractions[index] = earlier, knob.get(index)

    def give_up(self) -> list[int]:
        """Gives the cards that had it."""
        fractions, self._fractions = self._fractions, {}
        for index, (earlier, own) in fractions.items():
            if (knob := internals.FractionKnob("cuda")).get(index) == own != earlier:  # or another was set since
                knob.set(earlier, index)
        return list(fractions)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """It stays given up if the block fails."""
        indexes = self.give_up()
        yield
        for index in indexes:
            self.leave(device_at(index))


class WholeBlocks:
    """Keeps huge blocks from being split, so that a small tensor which stays cannot keep the room of one that moved.

    That must begin before the failure, so it holds from the start, and in each later step not yet known to fit.
    """

    def __init__(self) -> None:
        self._earlier = self._own = ""
        self._mib = 0

    def keep(self) -> None:
        cuda, settings = sys.modules["torch"].cuda, internals.allocator_settings()
        has_own_way = any(way in settings for way in _OWN_WAYS_AGAINST_HOLES)
        if not self._own and not has_own_way and cuda.get_allocator_backend() == "native":
            self._earlier, huge = settings, int(internals.FractionKnob("cuda").total_bytes(0) * _HUGE_BLOCK)
            self._set(max(_mib_above(huge), _lowest_safe_mib()))

    def tighten(self) -> None:
        """Once a card is full, each hole must be made up for by moving more."""
        is_in_force = self._own and internals.allocator_settings() == self._own
        if is_in_force and self._mib > _mib_above(_LEAST_HUGE) and (mib := _lowest_safe_mib()) < self._mib:
            self._set(mib)

    def _set(self, mib: int) -> None:
        self._mib, self._own = mib, f"{self._earlier},max_split_size_mb:{mib}".lstrip(",")
        private.configure_allocator(self._own)
        if (safe := _lowest_safe_mib()) > mib and internals.allocator_settings() == self._own:
            self._set(safe)  # another thread has split a segment meanwhile

    def give_up(self) -> None:
        if self._own and internals.allocator_settings() == self._own:
            private.configure_allocator(self._earlier)
        self._own = ""


def _lowest_safe_mib() -> int:
    """PyTorch frees a block above the bound without asking whether it is only a part of its segment."""
    split = [one["total_size"] for one in sys.modules["torch"].cuda.memory_snapshot() if len(one["blocks"]) > 1]
    return _mib_above(max([_LEAST_HUGE, *split]))


def _mib_above(size: int) -> int:
    return (size >> 20) + 1
