"""Answers the operations whose result is a number or a shape that depends on values, or that the simulator lacks."""

import ctypes
import re
from itertools import chain
from typing import Any

from memkit._shipped import DryRun
from memkit_torch.batches import tensors_in
from memkit_torch.dry_run.operations import Call, calling_source, replaced, users_line
from memkit_torch.dry_run.values import FLOAT_STAND_IN, Trust, Values

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# These read from the card only to copy, or for a number to fill with.
_READS_NO_SIZE = re.compile(r"_to_copy|_?copy_\w*|\w*_fill_?|_?index_put\w*")
# Metrics use these on predictions, and their results are small whatever the values.
_TALLIES = re.compile(r"bincount|_?unique\w*")
_SOLVERS = re.compile(r"_?linalg_(?!vector_norm|cross|matrix_exp|check_errors)\w+|cholesky\w*|geqrf|ormqr")
# A solver's workspace is not known, which matters little for a matrix up to this size.
_LARGEST_SOLVED_BYTES = 4 << 20
# A float on such a line is taken to become a count, unless it is only shown or rounded to some decimals.
_MAKES_WHOLE = re.compile(r"\b(int|round|ceil|floor|range)\(")
_PLAIN_RANGE = re.compile(r"\brange\([\w, *+-]*\)")
_ONLY_SHOWS = re.compile(r"""\b(print|info|log|write|set_postfix)\(|\bf["']|\bround\(.*, *[1-9]\)""")


class Questions:
    def __init__(self, run: DryRun, torch: Any, values: Values) -> None:
        self._run, self._torch, self._values = run, torch, values
        self._reads = ctypes.c_size_t.in_dll(ctypes.CDLL(None), "gpusim_reads")

    def run(self, call: Call) -> Any:
        """Answer an operation or else run it, and see that it has taken no size from values that are made up."""
        if (answer := self._answer(call)) is not NotImplemented:
            return answer
        reads = self._reads.value
        try:
            return self._values.run(call)
        finally:  # a made-up size can also make it fail
            if self._reads.value != reads and not self._has_read_true_values(call):
                self._require([], Trust.PLAUSIBLE, call.operation.name)

    def _has_read_true_values(self, call: Call) -> bool:
        """An operation may read its own lengths or offsets. It takes a kernel to count what a mask selects."""
        operation = call.operation
        if _READS_NO_SIZE.fullmatch(operation.name) or "c10d" in operation.namespace:
            return True
        integers = [tensor for tensor in call.read if not tensor.is_floating_point()]
        if operation.namespace != "aten" or any(tensor.dtype == self._torch.bool for tensor in integers):
            return False
        if self._torch.Tag.dynamic_output_shape in operation.function.tags and operation.name != "_ctc_loss":
            return False
        return all(self._values.trust(tensor) >= Trust.PLAUSIBLE for tensor in integers)

    def _answer(self, call: Call) -> Any:
        """``NotImplemented`` for an operation that is none of these."""
        name = call.operation.name
        if name == "_local_scalar_dense":
            return self._read(call)
        if name == "_to_copy" and str(call.kwargs.get("device")) == "cpu":
            self._note_unknown_counts(call.tensors[0])
        if name in ("equal", "allclose"):
            return all(map(self._values.trust, call.tensors)) and self._values.run_on_host(call)
        if name in _INDEXING:
            return self._index(call)
        if name == "masked_select":
            source, mask = self._torch.broadcast_tensors(*call.args)
            return self._index(Call.of(self._torch.ops.aten.index.Tensor, (source, [mask]), {}))
        if name == "masked_scatter_backward":  # it selects by the mask, and then fills up to the source's shape
            return call.args[0].new_empty(call.args[2])
        if name in ("nonzero", "nms") or _TALLIES.fullmatch(name) or self._repeats_by_values(call):
            return self._shaped_by_values(call)
        if name.startswith("_fft_") or _SOLVERS.fullmatch(name):
            return self._shaped_only(call)
        if name in ("_linalg_check_errors", "_nested_tensor_from_mask_left_aligned"):
            return None if name == "_linalg_check_errors" else False  # no error; and no way into nested tensors
        return NotImplemented

    def _read(self, call: Call) -> Any:
        tensor = call.tensors[0]
        trust = self._values.trust(tensor)
        if trust == Trust.GUESSED and tensor.dtype == self._torch.bool:
            self._run.note(f"At {users_line()} the job tests a value that was not computed, so it may go another way.")
        if trust:
            return call.run()
        source = _PLAIN_RANGE.sub("", calling_source())
        if not tensor.is_floating_point() or (_MAKES_WHOLE.search(source) and not _ONLY_SHOWS.search(source)):
            self._run.give_up(
                f"At {users_line()} the job takes a count from values that a pretend card does not compute."
            )
        return FLOAT_STAND_IN

    def _note_unknown_counts(self, tensor: Any) -> None:
        """Most are predictions on their way to a metric, so they are no reason to give up."""
        if tensor.dtype in (self._torch.int32, self._torch.int64) and not self._values.trust(tensor):
            self._run.note(
                f"At {users_line()} the job reads integers that were not computed, and got zeros. If it takes sizes "
                "from them, it needs more."
            )

    def _require(self, tensors: list[Any], least: Trust, what: str) -> Trust:
        trust = min(map(self._values.trust, tensors), default=Trust.NONE)
        if trust < least:
            self._run.give_up(
                f"At {users_line()} the size of a tensor ({what}) depends on values that a pretend card does not "
                "compute."
            )
        if trust < Trust.TRUE and not _TALLIES.fullmatch(what):
            self._run.note("Some sizes depend on the model's choices, such as its experts, which were spread evenly.")
        return trust

    def _repeats_by_values(self, call: Call) -> bool:
        return call.operation.name == "repeat_interleave" and call.kwargs.get("output_size") is None

    def _shaped_by_values(self, call: Call) -> Any:
        name = call.operation.name
        trust = self._require(call.tensors, Trust.GUESSED if _TALLIES.fullmatch(name) else Trust.PLAUSIBLE, name)
        device = call.tensors[0].device
        result = replaced(self._values.run_on_host(call), lambda values: self._values.to_card(values, device, trust))
        return tuple(result) if isinstance(result, list) else result

    def _positions(self, mask: Any) -> list[Any]:
        trust = self._require([mask], Trust.PLAUSIBLE, "selected by a mask")
        return list(self._values.to_card(self._values.on_host(mask).nonzero(), mask.device, trust).unbind(1))

    def _index(self, call: Call) -> Any:
        """PyTorch would turn a mask into positions on the card, out of sight."""
        source, indices, *rest = call.args
        masks = [
            index
            for index in tensors_in(indices)
            if index.is_cuda and index.dtype in (self._torch.bool, self._torch.uint8)
        ]
        is_masked_fill = (
            bool(rest)
            and len(tensors_in(indices)) == 1
            and rest[0].numel() == 1
            and rest[0].is_cpu
            and not any(rest[1:2])
        )
        if not masks or is_masked_fill:
            return NotImplemented
        parts = [self._positions(index) if any(index is mask for mask in masks) else [index] for index in indices]
        return self._values.run(Call.of(call.operation.function, (source, list(chain(*parts)), *rest), call.kwargs))

    def _shaped_only(self, call: Call) -> Any:
        """cuFFT and cuSOLVER do not run on the simulator, but the shapes of their results are known."""
        name, source = call.operation.name, call.tensors[0]
        if call.written or (_SOLVERS.fullmatch(name) and source.nbytes > _LARGEST_SOLVED_BYTES):
            self._run.give_up(f"At {users_line()} the job calls {name}, which is not simulated.")
        self._run.note(f"The workspace of {name} is not simulated, and was taken to be as large as its result.")
        shapes = call.operation.function(*replaced(call.args, lambda tensor: tensor.to("meta")), **call.kwargs)
        result = replaced(shapes, lambda shape: self._torch.empty_like(shape, device=source.device))
        self._torch.empty(
            sum(tensor.nbytes for tensor in tensors_in(result)), dtype=self._torch.uint8, device=source.device
        )
        return tuple(result) if isinstance(result, list) else result
