"""Steers DataLoaders and a Trainer's evaluation, so that a few steps show what all batches need."""

import copy
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from attrs import define

from memkit._shipped import DryRun
from memkit.plugins import when_imported
from memkit_torch import internals
from memkit_torch.batches import tensors_in
from memkit_torch.dry_run.passes import Passes

# How long to read ahead for the largest batch. Batches that have all been alike are not worth waiting for.
_SECONDS_IF_ALIKE = 1
_SECONDS_IF_VARIED = 10
_BATCHES_BEFORE_CUT = 20


@define
class _Reading:
    """One pass over a loader."""

    loader: Any
    first_step: int
    batches: int = 0
    has_looked_ahead: bool = False
    largest: Any = None


def steer(run: DryRun, torch: Any, passes: Passes) -> None:
    readings: WeakKeyDictionary[object, _Reading] = WeakKeyDictionary()

    def start(method: Callable[[], Any], loader: Any, args: Any, kwargs: Any) -> Any:
        iterator = method()
        readings[iterator] = _Reading(loader, run.steps)
        return iterator

    def advance(method: Callable[[], Any], iterator: object, args: Any, kwargs: Any) -> Any:
        batch, reading = method(), readings.get(iterator)
        if reading is None:
            return batch
        reading.batches += 1
        trains = run.steps > reading.first_step
        only_repeats = passes.phase == "inference" and run.is_steady and reading.batches > _BATCHES_BEFORE_CUT
        if not trains and only_repeats and reading.has_looked_ahead:
            run.note("A loop without gradients was cut short once its batches needed no more memory.")
            raise StopIteration
        if (trains or only_repeats) and not reading.has_looked_ahead:
            reading.has_looked_ahead = True
            reading.largest = _largest_batch(run, reading.loader)
        return copy.deepcopy(reading.largest) if _size(reading.largest) > _size(batch) else batch

    internals.wrap_data_loaders(start, advance)


def _size(batch: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(batch))


def _largest_batch(run: DryRun, loader: Any) -> Any:
    """``None`` unless the batches differ. A smaller last batch does not count as a difference."""
    began, largest, sizes = time.monotonic(), None, []
    extent = "all"
    for batch in internals.second_iterator(loader):
        if any(tensor.is_cuda for tensor in tensors_in(batch)):  # keeping one would add to the need
            return None
        sizes.append(_size(batch))
        largest = batch if sizes[-1] > _size(largest) else largest
        if time.monotonic() - began > (
            _SECONDS_IF_ALIKE if sizes[-1] == sizes[0] == _size(largest) else _SECONDS_IF_VARIED
        ):
            extent = "the first"
            break
    if not sizes or (len(set(sizes[:-1])) <= 1 and sizes[-1] <= sizes[0]):
        return None
    run.note(f"Batches differ in size, so the job was given the largest of {extent} {len(sizes):,} in one shuffle.")
    return largest


def evaluate_before_stop(run: DryRun) -> None:
    import wrapt

    def train(method: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
        def evaluate() -> None:
            trainer.model.zero_grad()
            trainer.evaluate()

        with run.evaluating_early(None if trainer.eval_dataset is None else evaluate):
            return method(*args, **kwargs)

    when_imported("transformers.trainer", lambda module: wrapt.wrap_function_wrapper(module, "Trainer.train", train))
