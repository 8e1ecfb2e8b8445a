"""Keras's training step: the gradients first, in pieces if need be, and only then the update."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from memkit.plugins import Piece, StepGuard, imported, replaced
from memkit_tf.trainers.feeding import Feeder, can_feed
from memkit_tf.trainers.graphs import HOST
from memkit_tf.trainers.means import Means
from memkit_tf.trainers.steps import Steps
from memkit_tf.trainers.sums import Sums


class _Summed(NamedTuple):
    """A step whose gradients wait in the sums."""

    logs: Any


class Training(Steps):
    phase, function_name = "train", "train_function"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        tf = imported("tensorflow")
        self._weights: list[Any] = []
        self._means = Means(model, self._graphs.for_pieces)
        self._compiled_gradients = self._graphs.of(self._gradients, xla=True)
        self._compiled_update = self._graphs.of(self._update, xla=True)
        self._sums = Sums()
        self._piece = self._graphs.for_pieces(self._add_piece)
        self._update_from_sums = self._graphs.of(lambda: self._compiled_update(self._sums.take(self._weights)))
        self._steps = 0
        self._feeder: Feeder | None = None
        with tf.device(HOST):
            self._updating_step = tf.Variable(0, dtype="int64", trainable=False)

    def run_next(self, guard: StepGuard, batches: Any, device: str | None) -> Any:
        model = self._model
        if self._has_failed or model.run_eagerly or model.steps_per_execution > 1 or not can_feed(batches):
            return super().run_next(guard, batches, device)
        if self._feeder is None or self._feeder.form != batches.element_spec:
            self._prepare(batches.element_spec)
            self._updating_step.assign(0)
            self._feeder = Feeder(self._graphs, batches.element_spec, self._state, self._gradients_and_update)
        try:
            logs = self._feeder.run(batches)
        except imported("tensorflow").errors.ResourceExhaustedError as error:
            has_begun = int(self._feeder.number) != 0 or "IteratorGetNext" in error.message
            if has_begun and int(self._updating_step) == int(self._feeder.number):  # in the fetch, or in the update
                raise
            failures: list[Exception] = [error]
        else:
            guard.count(self.phase)
            return logs
        feeder, self._feeder = self._feeder, None
        if not has_begun:  # the graph's constants did not fit
            self._has_failed = True
            del feeder, failures
            return super().run_next(guard, batches, device)
        self._largest_whole, batch = int(feeder.largest), feeder.take_back()
        del feeder  # its graph may keep constants as large as activations
        return self._run(guard, batch, device, failures)

    def let_go(self) -> None:
        if self._feeder:
            self._feeder.let_go()

    def _gradients(self, batch: Any) -> tuple[Any, list[Any]]:
        """Keras's own ``train_step``, with an optimizer that only takes note of the gradients."""
        tf, optimizer = imported("tensorflow"), self._model.optimizer
        gradients: list[Any] = []

        def take_note(found: Sequence[Any], weights: Sequence[Any]) -> None:
            if not optimizer.built:
                with imported("keras").name_scope(optimizer.name, caller=optimizer):
                    optimizer.build(weights)
            self._weights = list(weights)
            gradients.extend(None if one is None else tf.convert_to_tensor(one) for one in found)

        with replaced(optimizer, apply=take_note):
            return self._model.train_step(batch), gradients

    def _update(self, gradients: list[Any]) -> None:
        if gradients:
            self._model.optimizer.apply(gradients, self._weights)

    def _gradients_and_update(self, batch: Any, step: Any) -> Any:
        """One call for both, since passing every gradient through Python would cost milliseconds."""
        tf = imported("tensorflow")
        logs, gradients = self._compiled_gradients(batch)
        # Waiting for the call itself would wait only for its side effects, once TensorFlow has inlined it.
        results = [tf.identity(one) for one in tf.nest.flatten((logs, gradients)) if one is not None]
        with tf.control_dependencies(results):
            has_begun_update = self._updating_step.assign(step, read_value=False)
        with tf.control_dependencies([has_begun_update]):
            self._compiled_update(gradients)
        return logs

    def _new_whole_graph(self) -> Any:
        return self._graphs.of(self._gradients_and_update)

    def _trace(self, batch: Any) -> None:
        self._whole.get_concrete_function(batch, self._step_number())

    def _step_number(self) -> Any:
        return imported("numpy").int64(self._steps)

    def _run_whole(self, batch: Any) -> Any:
        self._steps += 1
        try:
            return self._whole(batch, self._step_number())
        except imported("tensorflow").errors.OpError as error:
            if int(self._updating_step) != self._steps:
                raise
            return error  # the weights are half updated, so the guard must not see it and retry

    def _run_pieces(
        self, guard: StepGuard, pieces: Sequence[Piece], batches: list[Any], restore: Callable[[], None]
    ) -> Any:
        with self._sums.started(self._model.trainable_weights):
            logs = [self._piece(*arguments) for arguments in self._means.arguments(pieces, batches, restore)]
        return _Summed(logs[-1])

    def _add_piece(self, batch: Any, share: Any, totals: list[Any]) -> Any:
        logs, gradients = self._means.scaled(self._gradients)(batch, share, totals)
        self._sums.add(self._weights, gradients, share)
        return logs

    def _finish(self, result: Any) -> Any:
        if isinstance(result, Exception):
            raise result
        if not isinstance(result, _Summed):
            return result
        self._update_from_sums()
        return result.logs
