"""Watches a job from outside: its optimizers' steps, Lightning's clean-up, and the modules that mix rows."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from memkit._shipped import PieceObserver
from memkit.plugins import imported, when_imported
from memkit_torch import internals

_observer: ContextVar[PieceObserver | None] = ContextVar("observer", default=None)

_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


@contextmanager
def observe_piece(observer: PieceObserver) -> Iterator[None]:
    if imported("torch") is None:
        yield
        return
    if generation := imported("transformers.generation.utils"):
        _report_generation(generation.GenerationMixin)
    token = _observer.set(observer)
    try:
        with _module_hook():
            yield
    finally:
        _observer.reset(token)


@functools.cache
def _module_hook() -> internals.GlobalPreHook:
    return internals.GlobalPreHook(_before_module)


def _before_module(module: Any, inputs: tuple[Any, ...]) -> None:
    torch = imported("torch")
    if torch.compiler.is_compiling() or (observer := _observer.get()) is None:
        return
    if isinstance(module, internals.batch_norm_type()) and (module.training or module.running_mean is None):
        observer.batch_statistics(type(module).__name__)
    own = [tensor for tensor in (*inputs, *module.parameters(recurse=False)) if isinstance(tensor, torch.Tensor)]
    if any(_rounds_coarsely(tensor) for tensor in own):
        observer.computes_in_16_bits()
    if module.training and getattr(vars(module).get("config"), "output_router_logits", False):
        observer.batch_statistics("The router's load-balancing loss")
    if isinstance(module, torch.nn.RNNBase | torch.nn.MultiheadAttention) and not module.batch_first:
        shape: Any = getattr(inputs[0], "shape", ()) if inputs else ()
        if len(shape) == 3:
            observer.time_major(type(module).__name__, steps=shape[0], rows=shape[1])


def _rounds_coarsely(tensor: Any) -> bool:
    torch, kind = imported("torch"), tensor.device.type
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return bool(is_cast or (tensor.is_floating_point() and tensor.element_size() < 4))


def mixing_layer(model: Any, *, in_any_mode: bool = False) -> str | None:
    """The name of a layer that normalises by the batch, and keeps running statistics that a retry would spoil."""
    batch_norm = internals.batch_norm_type()
    norms = (module for module in model.modules() if isinstance(module, batch_norm))
    return next((type(module).__name__ for module in norms if in_any_mode or module.training), None)


@functools.cache
def _report_generation(generator_type: type) -> None:
    """The hook stays, since another thread may be in a piece of its own."""

    def report(padding: int | None, beams: int) -> None:
        if observer := _observer.get():
            observer.generation(padding, {"beam_indices": beams})

    internals.call_before_generating(generator_type, report)


def count_steps(on_step: Callable[[object], None]) -> None:
    def report(optimizer: object, args: object, kwargs: object) -> None:
        # The compiler would trace memkit's code along with the step.
        if not sys.modules["torch"].compiler.is_compiling():
            on_step(optimizer)

    when_imported("torch.optim.optimizer", lambda module: module.register_optimizer_step_post_hook(report))


def call_before_cleanup(callback: Callable[[BaseException], None]) -> None:
    """Lightning's strategy moves the model and the optimizer to the host while it handles an error."""

    def announce(teardown: Callable[..., Any], strategy: object, args: Any, kwargs: Any) -> Any:
        if error := sys.exc_info()[1]:
            callback(error)
        return teardown(*args, **kwargs)

    def cover(module: Any) -> None:
        import wrapt

        wrapt.wrap_function_wrapper(module, "Strategy.teardown", announce)

    for package in _LIGHTNING_PACKAGES:
        when_imported(f"{package}.strategies.strategy", cover)
