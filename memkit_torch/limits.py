"""PyTorch's memory knobs."""

from collections.abc import Callable
from typing import Any

from memkit.model import Device
from memkit.plugins import Share, imported

# PyTorch's own high-water mark, to go back to when the cap is lifted.
_MPS_DEFAULT = 1.7

_starting = False
_hidden: dict[str, Any] = {}
"""What ``torch.cuda`` answered with before it was put off the devices."""


def call_before_start(callback: Callable[[], None]) -> None:
    def start() -> None:
        global _starting
        _starting = True
        callback()

    # Setting the fraction at once would initialise CUDA, which spoils fork and freezes the visible devices.
    imported("torch").cuda._lazy_call(start)


def has_started() -> bool:
    return _starting or bool(imported("torch").cuda.is_initialized())


def check_share(share: Share) -> None:
    """The fraction holds under every allocator backend, so nothing can defeat it."""


def apply_share(share: Share) -> list[str]:
    torch = imported("torch")
    knobs = _hide(torch, share.off_device)
    kind = share.devices[0].kind
    if kind == "gpu" and not has_started():
        return knobs
    for index, cap in enumerate(share.caps):
        if kind == "mps":
            # Here the fraction is of the recommended working set, and 0 would mean no limit at all.
            fraction = _MPS_DEFAULT if cap is None else max(cap, 1) / torch.mps.recommended_max_memory()
            torch.mps.set_per_process_memory_fraction(float(fraction))
            continue
        module = torch.xpu if kind == "xpu" else torch.cuda
        if index >= module.device_count():
            break
        total = module.get_device_properties(index).total_memory
        module.set_per_process_memory_fraction(1.0 if cap is None else min(cap / total, 1.0), index)
        if cap is not None and module.memory_reserved(index) > cap:
            module.empty_cache()  # cached blocks would go on serving requests above the cap
    return [*knobs, f"torch.{'cuda' if kind == 'gpu' else kind}.set_per_process_memory_fraction"]


def _hide(torch: Any, hidden: bool) -> list[str]:
    """Make the usual ``"cuda" if torch.cuda.is_available() else "cpu"`` choose the CPU, or undo that."""
    if hidden and not _hidden:
        _hidden["is_available"] = torch.cuda.is_available
        torch.cuda.is_available = lambda: False
    elif not hidden and _hidden:
        torch.cuda.is_available = _hidden.pop("is_available")
    return ["torch.cuda.is_available() is False"] if hidden else []


def find_devices() -> list[Device]:
    torch = imported("torch")
    if torch.backends.mps.is_available() and hasattr(torch.mps, "recommended_max_memory"):
        return [Device(kind="mps", index=0, total_bytes=torch.mps.recommended_max_memory())]
    if torch.cuda.is_available():  # ROCm, or a Jetson
        kind, module = "gpu", torch.cuda
    elif torch.xpu.is_available() and hasattr(torch.xpu, "set_per_process_memory_fraction"):
        kind, module = "xpu", torch.xpu
    else:
        return []
    sizes = [module.get_device_properties(index).total_memory for index in range(module.device_count())]
    return [Device(kind=kind, index=index, total_bytes=size) for index, size in enumerate(sizes)]
