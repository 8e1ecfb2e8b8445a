"""Joins PyTorch's tensors."""

from collections.abc import Sequence
from typing import Any

from memkit.plugins import imported


def is_array(value: object) -> bool:
    return isinstance(value, imported("torch").Tensor)


def concatenate(arrays: Sequence[Any]) -> Any:
    return imported("torch").cat(list(arrays))


def wait_for(array: Any) -> None:
    """PyTorch allocates before it queues a kernel, so its failures are never late."""
