"""Skips the initialisation of weights on the host. Memory that is never written costs neither time nor RAM."""

from typing import Any
from weakref import WeakSet

from memkit_torch.dry_run.operations import Call

# Smaller parameters are cheap, and some are read on the host.
_SKIPPED_FROM_BYTES = 1 << 18
_RANDOM_FILLS = ("normal_", "uniform_")
# What truncated and scaled initialisers go on to do.
_ADJUSTMENTS = ("erfinv_", "mul_", "div_", "add_", "clamp_")


class HostWeights:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._weights: WeakSet[Any] = WeakSet()
        self._blank: WeakSet[Any] = WeakSet()
        torch.nn.modules.module.register_module_parameter_registration_hook(self._register)

    def _register(self, module: object, name: str, parameter: Any) -> None:
        if type(parameter) is self._torch.nn.Parameter and (storage := self._large_storage(parameter)) is not None:
            self._weights.add(storage)

    def _large_storage(self, tensor: Any) -> Any:
        if not tensor.is_cpu or tensor.layout != self._torch.strided or tensor.is_nested:
            return None
        return tensor.untyped_storage() if tensor.nbytes >= _SKIPPED_FROM_BYTES else None

    def run(self, call: Call) -> Any:
        storage = self._large_storage(call.tensors[0]) if call.tensors else None
        if storage is None:
            return call.run()
        name, first = call.operation.name, call.tensors[0]
        if name in _RANDOM_FILLS and storage in self._weights:
            self._blank.add(storage)
        if storage not in self._blank:
            return call.run()
        if name in _RANDOM_FILLS or name in _ADJUSTMENTS:
            return first
        if name in ("_to_copy", "clone") and not call.kwargs.get("pin_memory"):  # as in model.half() or a deep copy
            copy = self._torch.empty_like(
                first, **{key: call.kwargs.get(key) for key in ("dtype", "device", "memory_format")}
            )
            self._blank.add(copy.untyped_storage())
            return copy
        if name == "copy_":
            self._blank.discard(storage)
        return call.run()
