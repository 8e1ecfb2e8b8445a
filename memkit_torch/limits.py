"""PyTorch's memory knobs."""

import threading
from collections.abc import Callable
from typing import Any

from memkit.model import Device
from memkit.plugins import Share, imported
from memkit_torch import internals

# PyTorch's own high-water mark, to go back to when the cap is lifted.
_MPS_DEFAULT = 1.7


class _Fractions:
    """Each device's fraction is the lower of memkit's and the program's own, whichever was set last."""

    def __init__(self, name: str) -> None:
        self._module, self._knob = getattr(imported("torch"), name), internals.FractionKnob(name)
        self.device_count = self._knob.device_count
        self._ours: dict[int, float] = {}
        self._theirs: dict[int, float] = {}
        self._knob.intercept(self._set_theirs)

    def _set_theirs(self, fraction: float, index: int) -> None:
        self._knob.set(min(fraction, self._ours.get(index, 1.0)), index)
        self._theirs[index] = fraction

    def cap(self, index: int, size: int | None) -> None:
        if index not in self._ours and (theirs := self._knob.get(index)) is not None:
            self._theirs[index] = theirs
        self._ours[index] = 1.0 if size is None else min(size / self._knob.total_bytes(index), 1.0)
        self._knob.set(min(self._ours[index], self._theirs.get(index) or 1.0), index)
        if size is not None and self._module.memory_reserved(index) > size:
            self._module.empty_cache()  # cached blocks would go on serving requests above the cap


_fractions: dict[str, _Fractions] = {}
_starting_thread: int | None = None
_is_available: Any = None
"""The real ``torch.cuda.is_available``, while PyTorch is kept off the devices."""


def call_before_start(callback: Callable[[], None]) -> None:
    def start() -> None:
        global _starting_thread
        _starting_thread = threading.get_ident()
        callback()

    # Setting the fraction at once would initialise CUDA, which spoils fork and freezes the visible devices.
    internals.call_at_start(start)


def has_started() -> bool:
    return bool(imported("torch").cuda.is_initialized())


def check_share(share: Share) -> None:
    """The fraction holds under every allocator backend, so nothing can defeat it."""


def apply_share(share: Share) -> list[str]:
    torch = imported("torch")
    knobs = _hide(torch, share.off_device)
    name = "cuda" if share.devices[0].kind == "gpu" else share.devices[0].kind or ""
    module = getattr(torch, name)
    if name == "mps":
        # Here the fraction is of the recommended working set, and 0 would mean no limit at all.
        cap = share.caps[0]
        module.set_per_process_memory_fraction(
            _MPS_DEFAULT if cap is None else max(cap, 1) / module.recommended_max_memory()
        )
    elif name in _fractions or module.is_initialized() or threading.get_ident() == _starting_thread:
        fractions = _fractions.get(name) or _fractions.setdefault(name, _Fractions(name))
        for index, cap in enumerate(share.caps[: fractions.device_count]):
            fractions.cap(index, cap)
    else:
        return knobs
    return [*knobs, f"torch.{name}.set_per_process_memory_fraction"]


def _hide(torch: Any, hidden: bool) -> list[str]:
    """Make the usual ``"cuda" if torch.cuda.is_available() else "cpu"`` choose the CPU, or undo that."""
    global _is_available
    if hidden and not _is_available:
        _is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    elif _is_available and not hidden:
        _is_available, torch.cuda.is_available = None, _is_available
    return ["torch.cuda.is_available() is False"] if hidden else []


def find_devices() -> list[Device]:
    torch = imported("torch")
    if torch.backends.mps.is_available() and hasattr(torch.mps, "recommended_max_memory"):
        return [Device(kind="mps", index=0, total_bytes=torch.mps.recommended_max_memory())]
    if (_is_available or torch.cuda.is_available)():  # ROCm, or a Jetson
        kind, module = "gpu", torch.cuda
    elif torch.xpu.is_available() and hasattr(torch.xpu, "set_per_process_memory_fraction"):
        kind, module = "xpu", torch.xpu
    else:
        return []
    sizes = [module.get_device_properties(index).total_memory for index in range(module.device_count())]
    return [Device(kind=kind, index=index, total_bytes=size) for index, size in enumerate(sizes)]
