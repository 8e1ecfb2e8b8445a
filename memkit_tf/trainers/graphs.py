"""Turns a Keras model's steps into graphs, as far as the model was compiled to use them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from memkit.plugins import imported

# Pieces of this many shapes get a graph each. Rows of ever new lengths then share one graph, which fixes no length.
_MOST_EXACT_GRAPHS = 16


class Graphs:
    def __init__(self, model: Any) -> None:
        self._model = model

    def of(self, function: Callable[..., Any], *, xla: bool = False) -> Any:
        if self._model.run_eagerly:
            return function
        jit_compile = xla and bool(self._model.jit_compile)
        return imported("tensorflow").function(
            function, autograph=False, reduce_retracing=True, jit_compile=jit_compile
        )

    def for_pieces(self, function: Callable[..., Any]) -> Any:
        """Pieces come in few shapes, and a graph that knows its shapes works out none of them on the card."""
        if self._model.run_eagerly:
            return function
        tf, for_any_shape = imported("tensorflow"), self.of(function)
        exact: dict[str, Any] = {}

        def call(*arguments: Any) -> Any:
            shapes = str(tf.nest.map_structure(lambda one: getattr(one, "shape", None), arguments))
            if shapes not in exact and len(exact) < _MOST_EXACT_GRAPHS:
                exact[shapes] = self.of(function).get_concrete_function(*arguments)
            with _no_rewriting():
                return exact.get(shapes, for_any_shape)(*arguments)

        return call


@contextmanager
def _no_rewriting() -> Iterator[None]:
    """Grappler's rewrites leave tensors as large as activations on the card for good.

    It makes a constant of each block of zeros, such as dropout's, and its temporary variables outlive a failure.
    """
    optimizer = imported("tensorflow").config.optimizer
    was_off = optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        optimizer.set_experimental_options({"disable_meta_optimizer": was_off})
