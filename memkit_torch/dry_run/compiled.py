"""Lets ``torch.compile`` work as it would on a real card. It compiles nothing while operations are intercepted."""

import functools
from collections.abc import Callable
from typing import Any

from memkit.plugins import DryRun, when_imported
from memkit_torch import internals
from memkit_torch.dry_run.interception import Interception
from memkit_torch.dry_run.passes import Passes


def leave_compiled_code_alone(run: DryRun, torch: Any, passes: Passes, interception: Interception) -> None:
    import wrapt

    def out_of_sight(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            passes.enter(call, args)
            try:
                with interception.suspended(), passes.unhooked():
                    return function(*args, **kwargs)
            finally:
                if internals.compiled_code_has_read_shapes():
                    run.give_up("In compiled code, the size of a tensor depends on values. Try without torch.compile.")
                passes.leave(call, args, None)

        return call

    def compile_out_of_sight(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if not args and kwargs.get("model") is None:  # a decorator, which comes here again with the function
            return compiled
        if not isinstance(compiled, torch.nn.Module):
            return out_of_sight(compiled)
        vars(compiled)["forward"] = out_of_sight(compiled.forward)
        return compiled

    wrapt.wrap_function_wrapper(torch, "compile", compile_out_of_sight)
    # Inductor pads a matrix if that runs faster, which cannot be timed here. Padding takes the more memory.
    when_imported(internals.INDUCTOR_CONFIG, lambda config: setattr(config, "force_shape_pad", True))
