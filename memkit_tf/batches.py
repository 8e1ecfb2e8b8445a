"""Joins TensorFlow's tensors."""

from collections.abc import Sequence
from typing import Any

from memkit.plugins import imported


def is_array(value: object) -> bool:
    tf = imported("tensorflow")
    return isinstance(value, tf.Tensor | tf.RaggedTensor | tf.Variable)


def concatenate(arrays: Sequence[Any]) -> Any:
    return imported("tensorflow").concat(list(arrays), axis=0)


def wait_for(array: Any) -> None:
    """TensorFlow allocates before an op returns, so its failures are never late."""
