"""Fetches a batch and trains on it in one call, as Keras does, since each further call would cost half a millisecond.

A call that fails returns nothing. So it first leaves, in variables, all that is needed to redo its step. That copies
nothing: a variable shares the buffer that it is given.
"""

from collections.abc import Callable, Sequence
from typing import Any

from memkit.plugins import imported
from memkit_tf.trainers.graphs import HOST, Graphs


def can_feed(batches: Any) -> bool:
    tf = imported("tensorflow")
    if not isinstance(batches, tf.data.Iterator):
        return False
    return all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(batches.element_spec))


class Feeder:
    """For batches of one form. ``step`` takes a batch and the step's number, and may change the ``state``."""

    def __init__(self, graphs: Graphs, form: Any, state: Sequence[Any], step: Callable[[Any, Any], Any]) -> None:
        tf = imported("tensorflow")
        self.form, self._state, self._step = form, state, step
        self._batch = [_holder(spec.dtype, HOST) for spec in tf.nest.flatten(form)]
        self._earlier_state = [_holder(variable.dtype, variable.device) for variable in state]
        self.run = graphs.of(self._run)
        with tf.device(HOST):
            self.number = tf.Variable(0, False, dtype="int64")
            """Of the last step whose batch is at hand. It counts down, to differ from those of steps run otherwise."""
            self.largest = tf.Variable(0, False, dtype="int64")
            """The numbers in the largest batch that has fitted."""

    def _run(self, batches: Any) -> Any:
        tf = imported("tensorflow")
        parts = tf.nest.flatten(batches.get_next())
        values = [*parts, *(variable.read_value() for variable in self._state)]
        saved = [
            holder.assign(value, read_value=False)
            for holder, value in zip((*self._batch, *self._earlier_state), values, strict=True)
        ]
        with tf.device(HOST), tf.control_dependencies(saved):
            number = tf.identity(self.number.assign_sub(1))
            with tf.control_dependencies([number]):  # even the copy to the card may fail
                parts = [tf.identity(part) for part in parts]
        with tf.control_dependencies([number]):
            logs = self._step(tf.nest.pack_sequence_as(self.form, parts), number)
        with tf.device(HOST), tf.control_dependencies([tf.identity(one) for one in tf.nest.flatten(logs)]):
            self.largest.assign(tf.maximum(self.largest, sum(tf.size(part, "int64") for part in parts)))
        return logs

    def take_back(self) -> Any:
        """After a failure, put the state back as it was before the step, and return the step's batch."""
        tf = imported("tensorflow")
        for variable, holder in zip(self._state, self._earlier_state, strict=True):
            with tf.device(variable.device):
                variable.assign(holder.read_value())
        with tf.device(HOST):
            return tf.nest.pack_sequence_as(self.form, [holder.read_value() for holder in self._batch])

    def let_go(self) -> None:
        for holder in (*self._batch, *self._earlier_state):
            holder.assign(imported("tensorflow").zeros([], holder.dtype))


def _holder(dtype: Any, device: str) -> Any:
    tf = imported("tensorflow")
    with tf.device(device):
        return tf.Variable(tf.zeros([], dtype), False, shape=tf.TensorShape(None))
