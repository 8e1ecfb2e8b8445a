"""Runs one pass of a model on tensors that take no memory, and notes what each row would cost at the peak."""

import math
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

from memkit.plugins import imported
from memkit_torch import internals
from memkit_torch.batches import tensors_in
from memkit_torch.sizing.purity import is_repeatable
from memkit_torch.sizing.stand_in import StandIn

# A prime that no layer's width is a multiple of, so that a size tells whether it grows with the batch.
_ROWS = 211
# Somebody is waiting for the diagnosis. A model of 80 layers takes about half of this.
_MOST_SECONDS = 20
_KNOWN_OPERATORS = ("aten", "prim", "prims", "profiler")


class Call(NamedTuple):
    model: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    method: str | None = None
    keeps_output: bool = False
    """Whether the caller may hold the whole output during the backward pass. A trainer takes only the loss."""


class Cost(NamedTuple):
    row_bytes: int
    score_bytes: int
    """How much of that is attention scores."""
    shared_bytes: int
    """What the peak has whatever the batch, such as the weights' copies in 16 bits or a new gradient."""
    largest_bytes: int
    """One row of the largest tensor."""


def rehearse(call: Call, rows: int, device: Any, *, is_training: bool, autocast: Any) -> Cost | None:
    """``None`` if the model cannot run without its values, or might do more than compute."""
    torch, ledger = imported("torch"), _Ledger(device)
    try:
        if not is_repeatable(call.model, call.method or "forward"):
            return None
        with (
            warnings.catch_warnings(),
            torch.inference_mode(False),
            torch.set_grad_enabled(is_training),
            internals.fake_tensors(ledger.observe),
        ):
            warnings.simplefilter("ignore")
            model = StandIn(device).copy(call.model)
            if is_training:  # as from the second piece of an accumulated batch on
                for weight in model.parameters():
                    weight.grad = torch.empty_like(weight) if weight.requires_grad else None
            ledger.is_open = True
            args, kwargs = _resized([call.args, call.kwargs], rows)
            with torch.autocast(device.type, autocast, enabled=autocast is not None):
                output = (getattr(model, call.method) if call.method else model)(*args, **kwargs)
            if is_training:
                loss = _loss_of(output)
                output = output if call.keeps_output else None
                loss.backward(torch.ones_like(loss))
    except Exception:  # whatever stopped it, there is no number to give
        return None
    return ledger.cost()


def _resized(value: Any, rows: int) -> Any:
    torch = imported("torch")
    if isinstance(value, torch.Tensor):
        shape = (_ROWS, *value.shape[1:]) if value.shape[:1] == (rows,) else value.shape
        return torch.empty(shape, dtype=value.dtype, device=value.device, requires_grad=value.requires_grad)
    if isinstance(value, Mapping):
        return {key: _resized(item, rows) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_resized(item, rows) for item in value)
    if isinstance(value, int | float | str | None):
        return value
    raise TypeError("the model might change this argument")


def _loss_of(output: Any) -> Any:
    if isinstance(output, Mapping) and "loss" in output:
        output = output["loss"]
    first = next(tensor for tensor in tensors_in(output) if tensor.requires_grad)
    # Where the loss is computed outside the model, cross entropy stands in for it: few need more.
    return first.float().log_softmax(-1) if first.ndim else first


class _Change(NamedTuple):
    bytes: int
    shape: tuple[int, ...]


class _Ledger:
    """Follows each storage from the operation that makes it to its death."""

    def __init__(self, device: Any) -> None:
        self.is_open = False
        self._device, self._deadline = device, time.process_time() + _MOST_SECONDS
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._changes: list[_Change] = []
        self._score_shapes: set[tuple[int, ...]] = set()

    def observe(self, operation: Any, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        if time.process_time() > self._deadline or operation.namespace not in _KNOWN_OPERATORS:
            raise RuntimeError("the rehearsal ends here")
        if internals.asks_for_a_value(operation):
            return False  # models ask whether to skip a layer or a mask, and "no" is the dearer answer
        if operation.__name__ == "nonzero.default":  # and here it is that no element is zero
            result = args[0].new_empty([args[0].numel(), args[0].ndim], dtype=imported("torch").long)
        else:
            result = run()
        for tensor in tensors_in(result):
            self._note(tensor, operation.__name__.startswith(("_softmax", "_safe_softmax")))
        return result

    def _note(self, tensor: Any, is_softmax: bool) -> None:
        storage, shape = tensor.untyped_storage(), tuple(tensor.shape)
        if storage in self._known:
            return
        self._known.add(storage)
        if not self.is_open or tensor.device.type != self._device.type:
            return
        if is_softmax and len(shape) >= 3 and shape[-1] == shape[-2]:
            self._score_shapes.add(_flattened(shape))
        size = storage.nbytes()
        if tensor.numel() % _ROWS == 0:
            size += -size % _ROWS  # where rows are padded, as in an attention bias, the last lacks its padding
        self._change(size, shape)
        weakref.finalize(storage, self._change, -size, shape)

    def _change(self, size: int, shape: tuple[int, ...]) -> None:
        self._changes.append(_Change(size, shape))

    def cost(self) -> Cost:
        changes = list(self._changes)
        per_row = [_Change(size // _ROWS, shape) for size, shape in changes if size % _ROWS == 0]
        peak = _peak(change.bytes for change in per_row)
        fused = _peak(size for size, shape in per_row if _flattened(shape) not in self._score_shapes)
        # The more rows, the less the moments beside their peak matter, so what holds for one row holds for any number.
        of_one_row = _peak(size if size % _ROWS else size // _ROWS for size, _ in changes)
        return Cost(peak, peak - fused, of_one_row - peak, max((change.bytes for change in per_row), default=0))


def _flattened(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Rows and heads are one axis in some operations, and two in others."""
    return math.prod(shape[:-2]), *shape[-2:]


def _peak(changes: Iterable[int]) -> int:
    return max(accumulate(changes), default=0)
