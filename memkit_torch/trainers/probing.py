"""What the trainers' trials share: a batch of the longest rows, and a way back to the state before."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

from memkit.model import MemkitError
from memkit.plugins import imported
from memkit_torch import internals

# The second step is the first that runs beside the optimizer's state.
STEPS = 2
# The second batch of a step is the first that runs beside the gradients.
ACCUMULATED_STEPS = 2
# Text is read in full up to this many rows. Rows as large as images are slow to load, and mostly of one size.
_MOST_ROWS = 100_000
_LARGE_ROW = 100_000
_MOST_LARGE_ROWS = 256


class LongestRows:
    """For each field of a loader's rows, such as the source and the target, the row in which it is longest."""

    def __init__(self, loader: Any) -> None:
        dataset = getattr(loader, "dataset", None)
        if dataset is None or not hasattr(loader, "collate_fn"):
            raise TypeError(f"find_batch_size needs a DataLoader to make batches with, not {type(loader).__name__}")
        self._collate = loader.collate_fn
        self.count = len(dataset) if isinstance(dataset, Sized) else None
        longest: dict[int, tuple[int, Any]] = {}
        for row in self._sample(dataset):
            for field, size in enumerate(map(_size, _fields(row))):
                if field not in longest or size > longest[field][0]:
                    longest[field] = size, row
        if not longest:
            raise MemkitError("The dataset is empty, so there is nothing to try.")
        self._rows = [row for _, row in sorted(longest.values(), key=lambda found: -found[0])]

    def _sample(self, dataset: Any) -> Iterator[Any]:
        first = list(islice(dataset, 1)) if self.count != 0 else []
        most = _MOST_LARGE_ROWS if _size(first) > _LARGE_ROW else _MOST_ROWS
        if self.count is None or isinstance(dataset, imported("torch").utils.data.IterableDataset):
            return islice(dataset, most)
        return (dataset[index] for index in range(0, self.count, math.ceil(self.count / most) or 1))

    def batch(self, size: int) -> Any:
        return self._collate([copy.copy(row) for row in islice(cycle(self._rows), size)])


def _fields(row: Any) -> Sequence[Any]:
    if isinstance(row, Mapping):
        return list(row.values())
    return row if isinstance(row, tuple) else [row]


def _size(value: Any) -> int:
    if hasattr(value, "shape"):
        return int(math.prod(value.shape))
    if isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int | float)):
        return len(value)
    if isinstance(value, Mapping):
        return _size(tuple(value.values()))
    return sum(map(_size, value)) if isinstance(value, list | tuple) else 1


def refuse_ranks(world_size: int) -> None:
    if world_size > 1:
        raise MemkitError(
            "find_batch_size cannot search on several ranks: one that fails would leave the others waiting. "
            "Search with one device, and use that size for each."
        )


@contextmanager
def undone(model: Any, others: Sequence[Any] = ()) -> Iterator[None]:
    """Put a model and other things with a ``state_dict`` back as they were. The copies wait on the host."""
    tensors = [*model.parameters(), *model.buffers()]
    is_changed = [tensor.requires_grad or not isinstance(tensor, imported("torch").nn.Parameter) for tensor in tensors]
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    values = {name: _host_copy(tensor) for name, tensor, kept in zip(names, tensors, is_changed, strict=True) if kept}
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    modes = [(module, module.training) for module in model.modules()]
    states = [(one, internals.map_tensors(_host_copy, one.state_dict())) for one in others if one is not None]
    model.zero_grad()
    try:
        yield
    finally:
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):  # a move makes new buffers
            if name in values:
                tensor.detach().copy_(values[name])
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for module, is_training in modes:
            module.training = is_training
        for one, state in states:
            one.load_state_dict(state)


def _host_copy(tensor: Any) -> Any:
    return tensor.detach().to("cpu", copy=True)
