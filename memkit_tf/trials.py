"""Repairs Keras models after XLA has run out of memory in a training step.

XLA takes over a variable's buffer to update it in place, and frees that buffer if it then fails. The variable is left
pointing at free memory: training on goes wrong in silence, and a second failure or the exit aborts the process.
"""

import ctypes
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any

from memkit.plugins import imported
from memkit_tf import usage

# A variable that is not trained is updated only if it is a statistic or a seed, and those are small.
_SMALL = 1 << 20


def guard_trial() -> Callable[[], None]:
    before = _live_bytes()
    return lambda: _repair(before - _live_bytes())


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
