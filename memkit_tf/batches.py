"""Joins TensorFlow's tensors, reads its datasets, and saves its random state."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from memkit.model import MemkitError
from memkit.plugins import imported
from memkit_tf import internals

_seeds_of_models: "weakref.WeakKeyDictionary[Any, list[Any]]" = weakref.WeakKeyDictionary()
"""Walking a large model's layers at every step would cost milliseconds."""


def is_array(value: object) -> bool:
    tf = imported("tensorflow")
    return isinstance(value, tf.Tensor | tf.RaggedTensor | tf.Variable)


def concatenate(arrays: Sequence[Any]) -> Any:
    return imported("tensorflow").concat(list(arrays), axis=0)


def wait_for(array: Any) -> None:
    """TensorFlow allocates before an op returns, so its failures are never late."""


def read_dataset(value: Any, options: Mapping[str, Any]) -> tuple[Iterable[Any], Callable[[Any], Any]] | None:
    data = imported("tensorflow").data
    if not isinstance(value, data.Dataset):
        return None
    if options.get("steps") or value.cardinality() == data.INFINITE_CARDINALITY:
        raise MemkitError("chunked runs every batch of a dataset. Pass dataset.take(steps) in place of steps=.")
    return value, data.Dataset.from_tensors


def save_random_state(model: object) -> Callable[[], None]:
    if not imported("tensorflow").executing_eagerly():
        return lambda: None
    restore_operation_seeds = internals.save_operation_seeds()
    variables = [*internals.global_generator_states(), *_seeds(getattr(model, "__self__", model))]
    saved = [(variable, variable.read_value()) for variable in variables]

    def restore() -> None:
        restore_operation_seeds()
        for variable, value in saved:
            variable.assign(value)

    return restore


def _seeds(model: Any) -> list[Any]:
    """Each random layer of a Keras model has a generator of its own."""
    keras = imported("keras")
    if not keras or keras.backend.backend() != "tensorflow" or not isinstance(model, keras.Layer) or not model.built:
        return []
    if model not in _seeds_of_models:
        _seeds_of_models[model] = [one.value for one in model.variables if one.name == "seed_generator_state"]
    return _seeds_of_models[model]
