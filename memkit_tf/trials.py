"""Guards against the two kinds of damage that XLA does when it runs out of memory in a training step.

It takes over a variable's buffer to update it in place, and frees that buffer if it then fails. The variable is left
pointing at free memory: training on goes wrong in silence, and a second failure or the exit aborts the process.

It allocates its one large buffer first, and never frees it if a small output then finds no room. That happens when the
large one nearly fits, since the pool hands out its last piece whole.
"""

import ctypes
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any

from memkit.plugins import imported
from memkit_tf import internals, usage

# A variable that is not trained is updated only if it is a statistic or a seed, and those are small.
_SMALL = 1 << 20
_HOLES = 8
_HOLE_FLOATS = 1 << 14

_walls: list[Any] = []
"""They outlive the search, so that a size that ran in it also runs afterwards."""


def guard_trial() -> Callable[[], None]:
    if internals.has_compiled_with_xla():
        _leave_holes()
    before = _live_bytes()
    return lambda: _repair(before - _live_bytes())


def _leave_holes() -> None:
    """Wall off some small free pieces of each pool in use, which a large buffer cannot take."""
    tf = imported("tensorflow")
    _walls.clear()
    for pool in usage.report_usage():
        if pool.allocator.allocated_bytes:
            with tf.device(f"GPU:{usage.cards()[pool.device.index or 0].logical[0]}"):
                _walls.extend([tf.fill([_HOLE_FLOATS], 0.0) for _ in range(2 * _HOLES)][1::2])


def _live_bytes() -> int:
    return sum(pool.allocator.allocated_bytes or 0 for pool in usage.report_usage())


def _size(variable: Any) -> int:
    return int(math.prod(variable.shape) * variable.dtype.size)


def _repair(vanished: int) -> None:
    """Only a model whose buffers the allocator has just lost count of is repaired: a sound one's would be wasted."""
    for variables in _updated_variables() if vanished > 0 else ():
        if vanished >= sum(map(_size, variables)) / 2:
            values = [variable.numpy() for variable in variables]  # all of them, before anything reuses that memory
            # Never released, because each buffer has been freed already.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object([variable.read_value() for variable in variables]))
            vanished -= sum(map(_size, variables))
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)


def _updated_variables() -> Iterator[list[Any]]:
    """For each model that is compiled with XLA, the variables that a training step writes to."""
    keras, tf = imported("keras"), imported("tensorflow")
    if not keras or keras.backend.backend() != "tensorflow":
        return
    for model in [value for value in gc.get_objects() if issubclass(type(value), keras.Model)]:
        if getattr(model, "compiled", False) and model.jit_compile and model.optimizer:
            state = [
                one for one in (*model.non_trainable_variables, *model.metrics_variables) if _size(one.value) < _SMALL
            ]
            every = {id(one): one.value for one in (*model.trainable_variables, *model.optimizer.variables, *state)}
            yield [variable for variable in every.values() if isinstance(variable, tf.Variable)]
