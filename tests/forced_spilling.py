"""Makes the CPU a card on which operations fail at random, so that spilling meets real numbers."""

import contextlib
import random
import weakref

import torch

import memkit
from memkit.recovery.spilling import spilling
from memkit_torch import dispatch, internals
from memkit_torch.batches import tensors_in
from memkit_torch.spill import cards, optimizers, retry


def protect_with_failures(seed, rate):
    """An operation that fails has run already, as one does that fails at its last allocation."""
    draw, has_just_failed = random.Random(seed), False

    def fail_at_random(operation, args, kwargs):
        nonlocal has_just_failed
        result, habits = operation(*args, **kwargs), retry.habits_of(operation)
        is_pure = habits.keeps_statistics or not internals.written_arguments(operation)
        allocates = (
            not operation.is_view
            and operation.namespace == "aten"
            and any(one.nbytes >= 64 for one in tensors_in(result))
        )
        if is_pure and allocates and not spiller._thread.is_making_room:
            has_just_failed = not has_just_failed and draw.random() < rate
            if has_just_failed:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.00 GiB")
        return result

    _take_the_cpu_for_a_card()
    memkit.protect()
    spiller = spilling()._spillers["torch"]
    spiller._alertness.note_failure()
    dispatch.Interceptor(fail_at_random, allows_compiling=True).enter()
    spiller._note_start()
    return spilling().ledger


def _take_the_cpu_for_a_card():
    host_storages, host_storage = weakref.WeakSet(), cards.host_storage

    def marked_host_storage(ledger, size):
        host_storages.add(storage := host_storage(ledger, size))
        return storage

    cards._SMALLEST_BYTES, optimizers._SLICE_BYTES = 64, 1024
    cards.host_storage = marked_host_storage
    cards.is_on_host = lambda tensor: tensor.untyped_storage() in host_storages
    cards.is_card, cards.device_at = lambda device: True, lambda index: torch.device("cpu")
    cards.stream_of, cards.on_stream = lambda device: None, contextlib.nullcontext
    cards.finish_work, cards.generator_of = lambda device: None, lambda device: torch.default_generator
    cards.room = cards.pool_bytes = cards.live_bytes = lambda device: 1 << 40
    cards.Headroom.leave = cards.WholeBlocks.keep = lambda *_: None
