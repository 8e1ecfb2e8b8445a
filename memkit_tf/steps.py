"""Reports the steps of Keras's ``fit``, on any of its backends."""

from collections.abc import Callable
from typing import Any

from memkit.plugins import when_imported
from memkit_tf import internals


def count_steps(on_step: Callable[[object], None]) -> None:
    def report(method: Callable[..., Any], callbacks: Any, args: Any, kwargs: Any) -> Any:
        on_step(getattr(callbacks, "model", None) or callbacks)
        return method(*args, **kwargs)

    def cover(module: Any) -> None:
        import wrapt

        wrapt.wrap_function_wrapper(module, "CallbackList.on_train_batch_end", report)

    for name in internals.CALLBACK_LIST_MODULES:
        when_imported(name, cover)
