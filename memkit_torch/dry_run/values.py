"""Gives values to the small tensors of a pretend card, whose kernels compute nothing.

The card's memory is the host's. So each operation runs on the card, for the sake of its allocations, and a small one
whose inputs have values then runs again on the CPU, over the same memory. A result that depends on the model's
arithmetic has no value. Where a job may act on such a result, it gets a stand-in that keeps the job going.
"""

import math
import re
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

from memkit_torch import internals
from memkit_torch.batches import tensors_in
from memkit_torch.dry_run.operations import Call, replaced

# Token ids and masks decide what a job does, and can be large. Floats rarely do, and are many.
_LARGEST_INTEGER_BYTES = 16 << 20
_LARGEST_FLOAT_BYTES = 1 << 20
# The simulator skips a copy above this size.
_LARGEST_COPY_BYTES = 4 << 20
# Where the model's own arithmetic begins.
_ARITHMETIC = re.compile(r"\w*mm$|\w*(convolution|attention|_norm$|rnn|lstm|gru|_foreach_|_fused_)|embedding")
_CHOICES = ("argmax", "argmin", "max", "min", "topk", "sort", "multinomial")
# Not 0, which looks like convergence and cannot divide.
FLOAT_STAND_IN = 1.0


class Trust(IntEnum):
    """How good a tensor's values are. A result is as good as the worst of its inputs."""

    NONE = 0
    GUESSED = 1
    """It follows from a comparison of values that are not known, which was taken to hold everywhere."""
    PLAUSIBLE = 2
    """It follows from a choice among values that are not known, such as the next token or a token's expert."""
    TRUE = 3


class Values:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._trust: WeakKeyDictionary[Any, Trust] = WeakKeyDictionary()
        self._large_masks: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()

    def trust(self, tensor: Any) -> Trust:
        if tensor.requires_grad or tensor.is_meta:
            return Trust.NONE
        return self._trust.get(tensor.untyped_storage(), Trust.NONE) if tensor.is_cuda else Trust.TRUE

    def on_host(self, tensor: Any) -> Any:
        return internals.host_alias(tensor) if tensor.is_cuda else tensor

    def to_card(self, values: Any, device: Any, trust: Trust) -> Any:
        tensor = self._torch.empty_like(values, device=device)
        if _is_small(tensor):
            self.on_host(tensor).copy_(values)
            self._record(tensor, trust, is_new=True)
        return tensor

    def run(self, call: Call) -> Any:
        result, name = call.run(), call.operation.name
        written = call.written
        if name == "_amp_foreach_non_finite_check_and_unscale_":  # its flag stays 0, so GradScaler makes every step
            return result
        if name == "lift_fresh":  # torch.tensor(...) has copied it from the host, out of sight
            self._record(result, Trust.TRUE if result.nbytes <= _LARGEST_COPY_BYTES else Trust.NONE, is_new=True)
            return result
        outputs = written or tensors_in(result)
        if not outputs or (call.operation.namespace != "aten" and not written):
            return result
        trust = min(map(self.trust, call.read), default=Trust.TRUE)
        if trust and "empty" not in name and self._compute(call, outputs):
            trusts = [trust] * len(outputs)
        else:  # only the last output can have a stand-in, such as the indices of topk
            trusts = [Trust.NONE] * (len(outputs) - 1) + [self._stand_in(call, outputs)]
        for output, trust in zip(outputs, trusts, strict=True):
            self._record(output, trust, is_new=not written)
        return result

    def _record(self, tensor: Any, trust: Trust, *, is_new: bool) -> None:
        storage = tensor.untyped_storage()
        if not is_new and tensor.nbytes < storage.nbytes():
            trust = min(trust, self.trust(tensor))
        if trust and _is_small(tensor):
            self._trust[storage] = trust
        else:
            self._trust.pop(storage, None)

    def _compute(self, call: Call, outputs: list[Any]) -> bool:
        operation = call.operation
        if operation.namespace != "aten" or _ARITHMETIC.match(operation.name):
            return False
        if not all(map(_is_small, (*call.read, *outputs))):
            return False
        try:
            result = self.run_on_host(call)
        except (RuntimeError, IndexError):  # the CPU lacks the kernel, or checks what the card does not
            return False
        for output, values in zip(outputs, tensors_in(result), strict=False):
            if not operation.written:
                self.on_host(output).copy_(values)
        return True

    def run_on_host(self, call: Call) -> Any:
        kwargs = {name: replaced(value, self.on_host) for name, value in call.kwargs.items() if name != "generator"}
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        return call.operation.function(*replaced(call.args, self.on_host), **kwargs)

    def _stand_in(self, call: Call, outputs: list[Any]) -> Trust:
        name, last = call.operation.name, outputs[-1]
        if not last.is_cuda:
            if name in ("_to_copy", "copy_"):  # any other result on the host, such as a packed batch's sizes, is real
                self._fill(last, FLOAT_STAND_IN if last.is_floating_point() else 0, Trust.NONE)
            return Trust.NONE
        if last.is_floating_point() or last.is_complex():
            return Trust.NONE
        if "empty" in name:  # it may be filled piece by piece
            return self._fill(last, 0, Trust.TRUE)
        if name in _CHOICES and call.tensors[0].is_floating_point():
            self._choose(call, last)
            return Trust.PLAUSIBLE
        if name in ("sum", "count_nonzero") and call.tensors[0].dtype == self._torch.bool:
            return self._fill(last, call.tensors[0].numel() // max(last.numel(), 1), Trust.GUESSED)
        if last.dtype != self._torch.bool or len(outputs) > 1 or name == "bernoulli_":
            return Trust.NONE
        guess = self._large_masks[last.untyped_storage()] = self._guess(call)
        return self._fill(last, guess, Trust.PLAUSIBLE if name in ("isnan", "isinf") else Trust.GUESSED)

    def _fill(self, tensor: Any, value: float, trust: Trust) -> Trust:
        if tensor.nbytes > _LARGEST_INTEGER_BYTES:
            return Trust.NONE
        self.on_host(tensor).fill_(value)
        return trust

    def _choose(self, call: Call, indices: Any) -> None:
        """Go round from the middle: that spreads tokens evenly over experts, and keeps clear of a vocabulary's ends."""
        if not _is_small(indices) or not indices.numel():
            return
        source, operation = call.tensors[0], call.operation
        dim = (
            -1
            if operation.name == "multinomial"
            else internals.argument(operation.function, call.args, call.kwargs, "dim")
        )
        count = source.numel() if dim is None or not source.dim() else source.shape[dim]
        target = self.on_host(indices)
        if dim is not None and target.dim() == source.dim() > 0:
            target = target.movedim(dim, -1)
        target.copy_(((self._torch.arange(target.numel()) + count // 2) % count).view(target.shape))

    def _guess(self, call: Call) -> bool:
        """What a mask is taken to hold everywhere. True selects the most, so it errs towards more memory."""
        name, inputs = call.operation.name, call.read
        if name in ("isnan", "isinf", "isposinf", "isneginf"):
            return False
        if name in ("eq", "ne"):  # x != x is a test for NaN
            return (len(inputs) == 2 and inputs[0] is inputs[1]) == (name == "eq")
        is_logic = all(tensor.dtype == self._torch.bool for tensor in inputs)
        if not inputs or not (is_logic or math.prod(tensor.numel() for tensor in inputs) == 1):
            return True
        try:
            return bool(call.operation.function(*replaced(call.args, self._one_element)).all())
        except (RuntimeError, IndexError, TypeError):  # it is not an elementwise operation
            return True

    def _one_element(self, tensor: Any) -> Any:
        if self.trust(tensor) and tensor.numel() == 1:
            return self.on_host(tensor)
        value = self._large_masks.get(tensor.untyped_storage(), FLOAT_STAND_IN)
        return self._torch.full([1] * tensor.dim(), value, dtype=tensor.dtype)


def _is_small(tensor: Any) -> bool:
    is_float = tensor.is_floating_point() or tensor.is_complex()
    return bool(tensor.nbytes <= (_LARGEST_FLOAT_BYTES if is_float else _LARGEST_INTEGER_BYTES))
