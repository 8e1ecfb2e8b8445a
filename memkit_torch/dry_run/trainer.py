"""Brings forward the evaluation of a Transformers Trainer, which can need more than its steps do."""

from collections.abc import Callable
from typing import Any

from memkit.plugins import DryRun, when_imported


def evaluate_before_stop(run: DryRun) -> None:
    import wrapt

    def train(method: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
        def evaluate() -> None:
            trainer.model.zero_grad()
            trainer.evaluate()

        with run.evaluating_early(None if trainer.eval_dataset is None else evaluate):
            return method(*args, **kwargs)

    when_imported("transformers.trainer", lambda module: wrapt.wrap_function_wrapper(module, "Trainer.train", train))
