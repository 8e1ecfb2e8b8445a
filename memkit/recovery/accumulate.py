"""``accumulate``."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from memkit.model import MemkitError
from memkit.plugins import ComputesGradients, GradientStep
from memkit.plugins._registry import active, guarded, warn
from memkit.recovery import attempts, randomness
from memkit.recovery.batch import Batch
from memkit.recovery.observer import SAY_AXIS, Observer, check_axis
from memkit.recovery.splitter import Splitter


def accumulate(
    model: object,
    loss_function: Callable[[Any], Any],
    *,
    weight: Callable[[Any], Any] | None = None,
    scale: Callable[[Any], Any] | None = None,
    axis: int | None = None,
) -> Callable[[Any], tuple[Any, list[Any]]]:
    """Return ``step(batch) -> (loss, gradients)``, which computes both for the whole batch in pieces that fit.

    The optimizer's step stays outside::

        step = memkit.accumulate(model, lambda piece: criterion(model(piece[0]), piece[1]))
        loss, gradients = step(batch)
        optimizer.step()

    :param model: The model whose trainable weights get gradients.
    :param loss_function: Gives the mean loss of a piece.
    :param weight: Gives what a piece's loss is a mean over, such as its unmasked tokens. By default, its rows.
    :param scale: Gives the loss to differentiate, such as a loss scaler's ``scale``.
    :param axis: The axis of the batch's arrays that has the rows, such as 1 for time-major ones. By default the first.
    :returns: The step. Its gradients are that step's alone, in the order of the model's trainable weights.
    :raises MemkitError: If the model cannot be retried safely, or the step cannot tell how to cut a batch. If even one
        row does not fit, the step raises the framework's own error with the diagnosis as a note.
    """
    for name, function in {"loss_function": loss_function, "weight": weight, "scale": scale}.items():
        if not callable(function) and (function is not None or name == "loss_function"):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    check_axis(axis)
    return _Accumulator(model, loss_function, weight, scale or (lambda loss: loss), axis)


def _gradient_step(model: object) -> GradientStep:
    for backend, computer in active(ComputesGradients):
        refusal = None
        with guarded(backend.name, "take the model"):
            try:
                if step := computer.gradient_step(model):
                    return step
            except MemkitError as error:
                refusal = error
        if refusal:
            raise refusal
    raise TypeError(f"No memkit backend computes gradients for {type(model).__name__}. Pass the model itself.")


class _Accumulator:
    def __init__(
        self,
        model: object,
        loss_function: Callable[[Any], Any],
        weight: Callable[[Any], Any] | None,
        scale: Callable[[Any], Any],
        axis: int | None,
    ) -> None:
        self._model, self._step = model, _gradient_step(model)
        self._loss_function, self._weight, self._scale, self._axis = loss_function, weight, scale, axis
        self._splitter = Splitter()
        self._observer = Observer(self._warn_of_statistics, knows_axis=axis is not None, say_axis=SAY_AXIS)
        self._has_warned = False

    def __call__(self, batch: Any) -> tuple[Any, list[Any]]:
        self._step.begin()
        try:
            whole = Batch({"batch": batch}, self._axis or 0)
            restore_random_state = randomness.save(self._model)
            while (total := self._attempt(whole)) is None:
                self._step.discard()
                attempts.free_memory()
                restore_random_state()
        except BaseException:
            self._step.abandon()
            raise
        return self._step.finish(total)

    def _attempt(self, batch: Batch) -> float | None:
        """Run the whole batch and return its weight, or ``None`` to be run again.

        A backward pass that fails has already added to some gradients. Starting over undoes that without a second copy.
        """
        bounds = self._splitter.bounds(batch)
        if len(bounds) > 1 and not self._has_warned and self._step.depends_on_batch:
            self._warn_of_statistics("BatchNorm")
        try:
            weights = [self._weigh(batch, start, stop) for start, stop in bounds]
            total = sum(weights)
            for (start, stop), weight in zip(bounds, weights, strict=True):
                if weight:  # a mean over nothing would be NaN
                    self._add(batch, start, stop, weight / total)
        except Exception as error:
            largest = bounds[0][1]
            if not self._splitter.shrink(error, batch, largest):
                raise
            self._splitter.log_retry(batch, largest)
            return None
        return total

    def _add(self, batch: Batch, start: int, stop: int, factor: float) -> None:
        def compute_loss() -> Any:
            with self._observer.piece(stop - start) if stop - start < batch.rows else nullcontext():
                return self._loss_function(batch.cut(start, stop)["batch"])

        self._step.add(compute_loss, factor, self._scale)

    def _weigh(self, batch: Batch, start: int, stop: int) -> float:
        if self._weight is None:
            return stop - start
        weight = float(self._weight(batch.cut(start, stop)["batch"]))
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight must give a count of 0 or more, not {weight}")
        return weight

    def _warn_of_statistics(self, layer: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{layer} takes its statistics from each piece, so the result differs from the unsplit step.")
