"""``accumulate``."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from memkit.model import MemkitError, MemkitWarning
from memkit.plugins import ComputesGradients, GradientStep
from memkit.plugins._registry import active, guarded
from memkit.recovery import attempts, nested
from memkit.recovery.splitter import Splitter


def accumulate(
    model: object,
    loss_function: Callable[[Any], Any],
    *,
    weight: Callable[[Any], Any] | None = None,
    scale: Callable[[Any], Any] | None = None,
) -> Callable[[Any], tuple[Any, list[Any]]]:
    """Return ``step(batch) -> (loss, gradients)``, which computes both for the whole batch in pieces that fit.

    The gradients are this step's, in the order of the model's trainable weights. The optimizer's step stays outside.

    :param loss_function: Gives the mean loss of a piece.
    :param weight: Gives what a piece's loss is a mean over, such as its unmasked tokens. By default, its rows.
    :param scale: Gives the loss to differentiate, such as a loss scaler's ``scale``.
    """
    for name, function in {"loss_function": loss_function, "weight": weight, "scale": scale}.items():
        if not callable(function) and (function is not None or name == "loss_function"):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    return _Accumulator(_gradient_step(model), loss_function, weight, scale or (lambda loss: loss))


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
        step: GradientStep,
        loss_function: Callable[[Any], Any],
        weight: Callable[[Any], Any] | None,
        scale: Callable[[Any], Any],
    ) -> None:
        self._step, self._loss_function, self._weight, self._scale = step, loss_function, weight, scale
        self._splitter = Splitter()
        self._has_split = False

    def __call__(self, batch: Any) -> tuple[Any, list[Any]]:
        self._step.begin()
        try:
            rows = nested.count_rows(batch)
            while (total := self._attempt(batch, rows)) is None:
                self._step.discard()
                attempts.free_memory()
        except BaseException:
            self._step.abandon()
            raise
        return self._step.finish(total)

    def _attempt(self, batch: Any, rows: int) -> float | None:
        """Run the whole batch and return its weight, or ``None`` to be run again.

        A backward pass that fails has already added to some gradients. Starting over undoes that without a second copy.
        """
        bounds = self._splitter.bounds(0, rows)
        if len(bounds) > 1:
            self._warn_once()

        def piece(start: int, stop: int) -> Any:
            return batch if len(bounds) == 1 else nested.cut(batch, start, stop)

        try:
            weights = [self._weigh(piece(*bound)) if self._weight else bound[1] - bound[0] for bound in bounds]
            total = sum(weights)
            for bound, weight in zip(bounds, weights, strict=True):
                if weight:  # a mean over nothing would be NaN
                    self._step.add(lambda: self._loss_function(piece(*bound)), weight / total, self._scale)  # noqa: B023
        except Exception as error:
            if self._splitter.shrink(error, bounds[0][1], rows):
                return None
            raise
        return total

    def _weigh(self, piece: Any) -> float:
        assert self._weight
        weight = float(self._weight(piece))
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight must give a count of 0 or more, not {weight}")
        return weight

    def _warn_once(self) -> None:
        if not self._has_split:
            self._has_split = True
            if self._step.depends_on_batch:
                message = "BatchNorm takes its statistics from each piece, so the result differs from the unsplit step."
                warnings.warn(message, MemkitWarning, stacklevel=4)
