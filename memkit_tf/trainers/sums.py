"""Sums the pieces' gradients inside their graph, so that each gradient is freed as soon as it has been added."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from memkit.plugins import imported


class Sums:
    """A variable for each weight, which holds a single zero between steps."""

    def __init__(self) -> None:
        self._variables: dict[int, Any] = {}
        self._with_gradients: set[int] = set()

    def _variable(self, weight: Any) -> Any:
        tf = imported("tensorflow")
        if id(weight) not in self._variables:
            self._variables[id(weight)] = tf.Variable(0, False, dtype=weight.dtype, shape=tf.TensorShape(None))
        return self._variables[id(weight)]

    @contextmanager
    def of(self, weights: Sequence[Any]) -> Iterator[None]:
        """A context for one step."""
        for weight in weights:  # a graph cannot make them
            self._variable(weight)
        try:
            yield
        finally:
            for variable in self._variables.values():
                variable.assign(0)

    def add(self, weights: Sequence[Any], gradients: Sequence[Any], share: Any) -> None:
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient is not None:
                self._with_gradients.add(id(weight))
                total = self._variable(weight)
                total.assign(gradient * imported("tensorflow").cast(share, gradient.dtype) + total)

    def read(self, weights: Sequence[Any]) -> list[Any]:
        return [self._variable(one).read_value() if id(one) in self._with_gradients else None for one in weights]
