"""Reports the steps of every PyTorch optimizer, and the moment before Lightning empties the card."""

import sys
from collections.abc import Callable
from typing import Any

from memkit.plugins import when_imported

_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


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
