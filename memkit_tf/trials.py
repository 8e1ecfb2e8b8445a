"""Guards against the two kinds of damage that XLA does when it runs out of memory in a training step.

It frees the variables that the step was to update, as ``damage`` explains.

It allocates its one large buffer first, and never frees it if a small output then finds no room. That happens when the
large one nearly fits, since the pool hands out its last piece whole.
"""

from collections.abc import Callable
from typing import Any

from memkit.plugins import imported
from memkit_tf import damage, internals, usage

_HOLES = 8
_HOLE_FLOATS = 1 << 14

_walls: list[Any] = []
"""They outlive the search, so that a size that ran in it also runs afterwards."""


def guard_trial() -> Callable[[], None]:
    if internals.has_compiled_with_xla():
        leave_holes()
    before = damage.live_bytes()
    return lambda: _repair(before - damage.live_bytes())


def leave_holes() -> None:
    """Wall off some small free pieces of each pool in use, which a large buffer cannot take."""
    tf = imported("tensorflow")
    _walls.clear()
    for pool in usage.report_usage():
        if pool.allocator.allocated_bytes:
            with tf.device(f"GPU:{usage.cards()[pool.device.index or 0].logical[0]}"):
                _walls.extend([tf.fill([_HOLE_FLOATS], 0.0) for _ in range(2 * _HOLES)][1::2])


def _repair(vanished: int) -> None:
    """Only a model whose buffers the allocator has just lost count of is repaired: a sound one's would be wasted."""
    for variables in damage.updated_variables() if vanished > 0 else ():
        if vanished >= damage.size_of(variables) / 2:
            values = [variable.numpy() for variable in variables]  # all of them, before anything reuses that memory
            damage.never_free(variables)
            vanished -= damage.size_of(variables)
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
