"""Watches operations while that is needed, and makes room for one that fails."""

import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from memkit._shipped import Impasse, SpillLedger
from memkit_torch import dispatch, internals, usage
from memkit_torch.batches import tensors_in
from memkit_torch.spill import cards, private, private_compiler, retry
from memkit_torch.spill.alertness import Alertness
from memkit_torch.spill.cards import Headroom, WholeBlocks
from memkit_torch.spill.checkpoints import Checkpoints
from memkit_torch.spill.compiled import Graph
from memkit_torch.spill.optimizers import OptimizerStates
from memkit_torch.spill.saved import SavedTensors
from memkit_torch.spill.unused import UnusedTensors

__tracebackhide__ = True  # these frames stand between the program and its operations

# A library that still fails with this many times its usual room has another trouble.
_TRIES_BESIDE_THE_POOL = 4
# Each failure waits for the card and empties the pool's cache, which costs about as much as moving this.
_LEAST_MOVE = 32 << 20


class _ThisThread(threading.local):
    is_making_room = False
    optimizer: Any = None
    """The one that is in its step."""


class TorchSpiller:
    def __init__(self, ledger: SpillLedger) -> None:
        self._torch, self._ledger = sys.modules["torch"], ledger
        self._short_device: Any = None
        """The last one that ran out."""
        self._detach = self._torch.ops.aten.detach.default
        self._is_on = self._is_attached = self._has_started = self._has_just_spilled = False
        self._thread, self._lock = _ThisThread(), threading.RLock()
        self._paused_threads: list[int] = []
        """Each as often as it is paused."""
        self._alertness, self._headroom, self._whole_blocks = Alertness(), Headroom(ledger), WholeBlocks()
        self._interceptor = dispatch.Interceptor(self._dispatch, allows_compiling=True)
        self._unused = UnusedTensors(ledger, self._moving_with_room, self._lock, self._interceptor.is_in_this_thread)
        self._saved = SavedTensors(ledger, self._moving_with_room, self._lock, self._unused)
        self._states = OptimizerStates(ledger, self._moving_with_room, self._lock, self._is_watching, self._alertness)

    def switch(self, is_on: bool) -> None:
        self._is_on = is_on
        if is_on and not self._is_attached:
            self._is_attached = True
            self._attach()
        if not is_on:
            self._headroom.give_up()
            self._whole_blocks.give_up()
        self._follow()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused_threads.append(threading.get_ident())
        self._headroom.give_up()
        self._follow()
        try:
            yield
        finally:
            self._paused_threads.remove(threading.get_ident())
            self._follow()

    def _attach(self) -> None:
        internals.call_at_start(self._note_start)
        dispatch.call_in_new_threads(self._follow)
        if hasattr(os, "register_at_fork"):  # a loader's worker would be slowed for nothing
            os.register_at_fork(after_in_child=self._interceptor.leave)
        private.call_around_outermost_modules(self._before_model, self._after_model)
        private.call_around_optimizer_steps(self._before_update, self._after_update)
        private.call_before_building_backward_graphs(self._before_backward_graph)
        private.call_after_scaled_steps(self._count_step)
        private.call_after_new_weights(self._look_afresh)
        Checkpoints(self._saved, self._is_watching).attach()
        private.wrap_undispatched_allocations(self._allocate_again)
        private_compiler.wrap_compiled_graphs(
            lambda plain, in_sight: Graph(plain, in_sight, self._saved, self._ledger, self._is_watching).call
        )
        private_compiler.build_guards_as_they_are_checked(self._is_watching)
        self._states.attach()

    def _note_start(self) -> None:
        self._has_started = True
        if self._is_on:
            self._whole_blocks.keep()
        self._follow()

    def _is_watching(self) -> bool:
        return self._is_on and self._alertness.is_alert and not self._is_paused() and self._has_started

    def _is_paused(self) -> bool:
        """A backward pass has threads of its own. They have no mode if the one that started it had none."""
        if not self._paused_threads:
            return False
        is_unwatched_backward = private.is_in_backward() and not self._interceptor.is_in_this_thread()
        return is_unwatched_backward or threading.get_ident() in self._paused_threads

    def _follow(self) -> None:
        """Enter or leave this thread. The backward pass's threads take after the one that starts it."""
        if self._is_attached and not private.is_in_backward():
            is_watching = self._is_watching()
            if is_watching:
                self._interceptor.enter()
            if is_watching or self._interceptor.leave():
                private.show_uploads_to_modes(is_watching)

    def _before_model(self, module: Any, inputs: Any) -> None:
        if self._is_real_work() and not internals.is_tracing() and not self._torch.jit.is_tracing():
            with internals.without_torch_function():
                self._alertness.note_call(module, inputs)
            if self._alertness.is_round_new and self._torch.is_grad_enabled():
                self._whole_blocks.keep()
            if self._has_just_spilled and self._torch.is_grad_enabled():  # between steps, few segments are split
                self._has_just_spilled = False
                self._whole_blocks.tighten()
        self._follow()

    def _before_backward_graph(self) -> None:
        """A gradient penalty doubles a step, and often comes only in some steps."""
        if self._is_real_work() and not internals.is_tracing():
            self._alertness.note_backward_graph()
            self._follow()

    def _after_model(self) -> None:
        if not self._alertness.trains and self._is_real_work():  # without gradients, each call is a round
            self._end_round()

    def _end_round(self) -> None:
        self._alertness.end_round()
        if not self._alertness.has_failed:
            self._whole_blocks.give_up()
        if not self._alertness.is_alert:
            self._unused.rest()

    def _look_afresh(self) -> None:
        self._alertness.forget()
        self._follow()

    def _before_update(self, optimizer: Any) -> None:
        self._thread.optimizer = optimizer
        self._follow()

    def _after_update(self, optimizer: Any) -> None:
        self._thread.optimizer = None
        if self._is_real_work():
            self._count_step()
            self._end_round()
        self._follow()

    def _count_step(self) -> None:
        if self._short_device is not None:
            self._ledger.count_step(cards.live_bytes(self._short_device))
            self._has_just_spilled = True

    def _is_real_work(self) -> bool:
        return self._is_on and self._has_started and not private.is_in_backward() and not cards.is_capturing()

    def _dispatch(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = functools.partial(operation, *args, **kwargs)
        # Autograd detaches a result in order to save it, when its node is not complete yet.
        if operation is self._detach or self._thread.is_making_room:
            return run()
        self._unused.prepare((args, kwargs))
        if not self._is_on:
            return run()
        torch, habits = self._torch, retry.habits_of(operation)
        # While a backward pass runs, other threads may be freeing its graph, unless it builds a new one.
        if torch.is_grad_enabled() or not private.is_in_backward():
            with internals.without_torch_function():
                self._saved.adopt_graphs(tensors_in(args))
        if not habits.is_repeatable:
            return self._run_once(
                run, [one for one in tensors_in(args) if habits.may_allocate and cards.is_worth_moving(one)]
            )
        if habits.draws or habits.keeps_statistics:
            first = next((one for one in args if isinstance(one, torch.Tensor)), None)
            device = torch.device(kwargs.get("device") or ("cpu" if first is None else first.device))
            if cards.is_card(device) and not cards.is_capturing():
                undo = self._with_room(functools.partial(retry.save_traces, operation, args, kwargs, device))
                return self._with_room(run, undo)
        return self._with_room(run)

    def _run_once(self, run: Callable[[], Any], tensors: list[Any]) -> Any:
        """An operation that cannot be tried again gets room beforehand, for a copy of each of these tensors."""
        if tensors and not cards.is_capturing():
            size, device = sum(tensor.nbytes for tensor in tensors), tensors[0].device
            if self._alertness.has_failed or cards.may_lack_room(device, size):
                shortage = retry.Shortage(device, size, is_in_the_pool=True)
                while not cards.can_allocate(device, size) and not self._make_room(shortage):
                    self._alertness.note_failure()
        try:
            with self._headroom.lent():
                return run()
        except self._torch.OutOfMemoryError as error:
            self._alertness.note_failure()
            self._ledger.give_up(error, "unrepeatable")
            raise

    def _allocate_again(self, allocate: Callable[[], Any]) -> Any:
        """It goes round the dispatcher, and has failed once already."""
        if not self._is_on or self._is_paused():
            return allocate()
        return self._with_room(allocate)

    def _moving_with_room(self, move: Callable[[], Any]) -> Any:
        with self._making_room():
            return self._with_room(move)

    @contextmanager
    def _making_room(self) -> Iterator[None]:
        """A context for memkit's own operations, whose time is counted."""
        was_making_room, self._thread.is_making_room, began = self._thread.is_making_room, True, time.monotonic()
        try:
            with internals.without_torch_function(), self._torch.no_grad():
                yield
        finally:
            self._thread.is_making_room = was_making_room
            if not was_making_room:
                self._ledger.count_time(time.monotonic() - began)

    def _with_room(self, run: Callable[[], Any], undo: Callable[[], None] | None = None) -> Any:
        tries_beside_the_pool, has_collected = 0, False
        while True:
            try:
                return run()
            except RuntimeError as error:
                shortage = retry.shortage_in(error)
                tries_beside_the_pool += bool(shortage and not shortage.is_in_the_pool)
                if not shortage or tries_beside_the_pool > _TRIES_BESIDE_THE_POOL or cards.is_capturing():
                    raise
                self._alertness.note_failure()
                impasse = self._make_room(shortage)
                if impasse and has_collected:
                    self._ledger.give_up(error, impasse)
                    raise
            if impasse:
                has_collected = True
                gc.collect()
                self._headroom.give_up()
            elif not has_collected:
                self._headroom.leave(shortage.device)
            if not shortage.is_in_the_pool:
                usage.release()
            if undo:
                undo()

    def _make_room(self, shortage: retry.Shortage) -> Impasse | None:
        """Move about as much as is missing. The result says why nothing could move."""
        device, freed, lacks_ram = shortage.device, 0, False
        room = cards.room(device)
        if shortage.size > room:
            return "in_use"
        unused = room - cards.pool_bytes(device) if shortage.is_in_the_pool else 0
        missing = max(shortage.size - unused, min(shortage.size, _LEAST_MOVE))
        with self._lock, self._making_room():
            cards.finish_work(device)
            for move in chain(self._saved.movable(device), self._states.movable(device), self._unused.movable(device)):
                moved = move()
                freed, lacks_ram = freed + (moved or 0), moved is None
                if lacks_ram or freed >= missing:
                    break
        if freed:
            self._short_device = device
            self._ledger.count_shortage(room, self._alertness.rows)
            return None
        return "no_ram" if lacks_ram else self._why_nothing_moves(shortage)

    def _why_nothing_moves(self, shortage: retry.Shortage) -> Impasse:
        optimizer, saved = self._thread.optimizer, self._saved.has_any(shortage.device)
        if private.is_compiled(private.running_node()):
            return "compiled"
        if optimizer is not None and not saved and not self._states.can_slice(optimizer):
            return "foreign_optimizer"
        if cards.free_bytes(shortage.device) > shortage.size and shortage.is_in_the_pool:
            return "holes"
        return "in_use" if saved or optimizer is not None or private.is_in_backward() else "nothing_saved"
