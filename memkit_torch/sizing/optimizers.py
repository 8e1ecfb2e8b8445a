"""What an optimizer keeps on the device, whether or not it has taken its first step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from attrs import evolve

from memkit.plugins import Footprint
from memkit_torch.batches import tensors_in

# How many tensors of a weight's size each keeps.
_COPIES = {"SGD": 0, "Adafactor": 0, "Adagrad": 1, "ASGD": 1, "RMSprop": 1, "Lion": 1, "Muon": 1}
_COPIES |= dict.fromkeys(["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta", "Rprop", "FusedAdam", "Lamb"], 2)
# Each of these options adds one.
_OPTIONS = ("amsgrad", "centered", "momentum", "beta1")
# An update that goes weight by weight needs this many tensors of the weight's size.
_SCRATCH_COPIES = 3


class OptimizerCost(NamedTuple):
    state_bytes: int
    update_bytes: int


def unwrapped(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers both keep the real one in an attribute of this name."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return optimizer if inner is None else unwrapped(inner)


def trained_weights(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"


def bytes_here(tensor: Any) -> int:
    """Of a sharded tensor, only this rank's part."""
    return int((tensor.detach().to_local() if is_sharded(tensor) else tensor).nbytes)


def existing_state(optimizer: Any) -> int:
    return sum(bytes_here(tensor) for tensor in tensors_in(list(optimizer.state.values())))


def cost_of(optimizer: Any) -> OptimizerCost | None:
    """``None`` for an unknown optimizer that has no state yet."""
    name, existing = type(optimizer).__name__, existing_state(optimizer)
    if name not in _COPIES and not existing:
        return None
    costs = [_group_cost(name, group) for group in optimizer.param_groups]
    return OptimizerCost(
        max(existing, sum(cost.state_bytes for cost in costs)), max(cost.update_bytes for cost in costs)
    )


def with_adafactor(footprint: Footprint, model: Any, *, halved: bool = False, in_place: bool = False) -> Footprint:
    """The same step with an optimizer that keeps almost no state, and perhaps with the weights in 16 bits.

    PyTorch's own Adafactor works ``in_place``, and Transformers' does not.
    """
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    second, largest = [0, 0, *sorted(weight.numel() for weight in trained)][-2:]
    # It works on one weight at a time, in 32 bits, and still has the last weight's update.
    is_narrow = halved or any(weight.element_size() < 4 for weight in trained)
    copies = 4 if is_narrow else 2
    update = 4 * ((1 if in_place else copies) * largest + second)
    lighter = evolve(footprint, optimizer_bytes=0, update_bytes=update)
    if not halved:
        return lighter
    halves = {name: getattr(lighter, name) // 2 for name in ("weight_bytes", "gradient_bytes", "pass_bytes")}
    return evolve(lighter, **halves)


def _group_cost(name: str, group: Mapping[str, Any]) -> OptimizerCost:
    sizes = [bytes_here(weight) for weight in group["params"] if weight.requires_grad]
    copies = _COPIES.get(name, 0) + sum(bool(group.get(option)) for option in _OPTIONS if name != "Muon")
    if group.get("fused") or name == "SGD":
        return OptimizerCost(copies * sum(sizes), 0)
    # On a GPU, PyTorch's optimizers work on all of a group's weights at once unless told not to.
    is_at_once = group.get("foreach", False) is not False and name != "Adafactor"
    return OptimizerCost(copies * sum(sizes), sum(sizes) if is_at_once else _SCRATCH_COPIES * max(sizes, default=0))
