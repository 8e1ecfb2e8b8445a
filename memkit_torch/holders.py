"""The storages behind PyTorch's tensors, modules, optimizers and autograd graphs."""

import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from memkit._shipped import Holding
from memkit.model import Category, Device
from memkit.plugins import imported
from memkit_torch import internals


def holder_types() -> tuple[type, ...]:
    torch = imported("torch")
    return torch.Tensor, torch.nn.Module, torch.optim.Optimizer


def list_holdings(value: Any, device: Device | None, seen: dict[int, object]) -> Sequence[Holding]:
    torch = sys.modules["torch"]
    index = -1 if device is None else device.index
    # A leak can be 100,000 plain tensors, so those take the shortest way.
    if type(value) is torch.Tensor and not torch.overrides.has_torch_function_unary(value) and not value.requires_grad:
        return _storage(value, index, "other", "")
    # A subclass or a mode must not see, or answer, these look-ups.
    with internals.without_torch_function():
        if isinstance(value, torch.Tensor):
            return list(_tensor(value, index, seen, issubclass(type(value), torch.nn.Parameter)))
        if isinstance(value, torch.optim.Optimizer):
            # A wrapper has no state of its own, and answers for an optimizer that the scan finds anyway.
            state = (item for slots in list(vars(value).get("state", {}).values()) for item in list(slots.values()))
            tensors = (item for item in state if isinstance(item, torch.Tensor))
            return [held for tensor in tensors for held in _storage(tensor, index, "optimizer", ".state")]
        return list(_module(value, index, seen))


def _module(root: Any, index: int | None, seen: dict[int, object]) -> Iterator[Holding]:
    waiting = [(".", root)]
    while waiting:
        path, module = waiting.pop()
        if id(module) in seen:
            continue
        seen[id(module)] = module
        parameters, buffers, children = internals.registered_members(module)
        for name, parameter in parameters:
            yield from _tensor(parameter, index, seen, True, path + name)
        for name, buffer in buffers:
            yield from _storage(buffer, index, "parameters", path + name)
        waiting += [(f"{path}{name}.", child) for name, child in reversed(children)]


def _tensor(
    tensor: Any, index: int | None, seen: dict[int, object], is_weight: bool, name: str = ""
) -> Iterator[Holding]:
    node = tensor.grad_fn
    yield from _storage(tensor, index, "parameters" if is_weight else "other" if node is None else "activations", name)
    if node is not None:
        for saved in _saved_tensors(node, seen):
            yield from (held._replace(indirect=True) for held in _storage(saved, index, "activations", name))
    elif tensor.requires_grad and (gradient := tensor.grad) is not None:
        yield from _storage(gradient, index, "gradients", name + ".grad")


def _storage(tensor: Any, index: int | None, category: Category, name: str) -> tuple[Holding, ...]:
    try:
        if tensor.get_device() != index:
            return ()
        storage = tensor.untyped_storage()
        # A compiler's fake tensor claims to be on a card, and warns if it is asked where.
        address = storage.data_ptr() if storage.device.type != "meta" else 0
        shape = None if tensor.is_nested else tuple(tensor.shape)
    except RuntimeError:  # sparse, fake and wrapper tensors have no storage of their own
        return ()
    return (Holding(address, storage.nbytes(), shape, _dtype(tensor.dtype), category, name),) if address else ()


@cache
def _dtype(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _saved_tensors(root: Any, seen: dict[int, object]) -> Iterator[Any]:
    """What autograd keeps for the backward pass, which the garbage collector cannot see."""
    tensor_type = imported("torch").Tensor
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node is None or id(node) in seen:
            continue
        if internals.is_backward_running_elsewhere():
            return  # it frees what the nodes saved, without the GIL and without a lock that Python could take
        seen[id(node)] = node
        waiting.extend(following for following, _ in node.next_functions)
        # Not the _saved_ attributes: unpacking a checkpointed or offloaded tensor would allocate.
        packed = (getattr(slot, "data", None) for *_, slots in internals.saved_slots(node) for slot in slots)
        spilling = imported("memkit_torch.spill.saved")  # loaded only where something may have been spilled
        unspilled = (item.on_card() if spilling and isinstance(item, spilling.Packed) else item for item in packed)
        yield from (item for item in unspilled if isinstance(item, tensor_type))
