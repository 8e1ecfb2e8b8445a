"""Keeps each of a Keras model's losses what it would be for the whole batch.

Each piece's loss counts by its share of the rows. That is wrong for a sum, and for a mean over unmasked steps or over
sample weights. Such a loss is scaled to make up for it, by the whole batch's count, which a rehearsal finds first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from memkit.plugins import Piece, imported, replaced
from memkit_tf import internals

_SUMS = ("sum", "none", None)


class Means:
    def __init__(self, model: Any, make_graph: Callable[[Callable[..., Any]], Any]) -> None:
        self._model = model
        self._rehearse = make_graph(self._counts)
        self._has_counts = True

    def scaled(self, step: Callable[[Any], Any]) -> Callable[..., Any]:
        """The step, taking one piece's ``arguments``."""

        def scaled_step(batch: Any, share: Any, totals: list[Any]) -> Any:
            tf, remaining = imported("tensorflow"), iter(totals)

            def scale(loss: Any, count: Any, reduction: str | None) -> Any:
                if reduction in _SUMS:
                    return loss / tf.cast(share, loss.dtype)
                if count is None:
                    return loss
                return loss * tf.cast(tf.math.divide_no_nan(count, next(remaining) * share), loss.dtype)

            with self._each_loss(scale):
                return step(batch)

        return scaled_step

    def arguments(self, pieces: Sequence[Piece], batches: list[Any], restore: Callable[[], None]) -> list[Any]:
        totals = []
        if self._has_counts:
            totals = [sum(column) for column in zip(*map(self._rehearse, batches), strict=True)]
            self._has_counts = bool(totals)
            restore()
        as_tensor = imported("tensorflow").constant
        return [(batch, as_tensor(piece.share), totals) for piece, batch in zip(pieces, batches, strict=True)]

    def _counts(self, batch: Any) -> list[Any]:
        counts = []

        def note(loss: Any, count: Any, reduction: str | None) -> Any:
            if count is not None:
                counts.append(count)
            return loss

        with self._each_loss(note):
            imported("keras").Model.test_step(self._model, batch)
        return counts

    @contextmanager
    def _each_loss(self, change: Callable[[Any, Any, str | None], Any]) -> Iterator[None]:
        """Pass each reduced loss through ``change``. A loss object that serves as a metric is left alone."""
        compute_loss = self._model.compute_loss

        def reduce(plain: Callable[..., Any], values: Any, **options: Any) -> Any:
            return change(plain(values, **options), _count(plain, values, options), options["reduction"])

        def compute_changed_loss(*args: Any, **kwargs: Any) -> Any:
            with internals.reducing_losses_with(reduce):
                return compute_loss(*args, **kwargs)

        with replaced(self._model, compute_loss=compute_changed_loss):
            yield


def _count(reduce: Callable[..., Any], values: Any, options: dict[str, Any]) -> Any:
    """What a loss is a mean over, or ``None`` if that goes with the rows."""
    tf, reduction = imported("tensorflow"), options["reduction"]
    weights = options["sample_weight"] if reduction == "mean_with_sample_weight" else None
    if reduction in _SUMS or (options["mask"] is None and weights is None):
        return None
    return reduce(tf.ones_like(values), sample_weight=weights, mask=options["mask"], reduction="sum", dtype="float32")
