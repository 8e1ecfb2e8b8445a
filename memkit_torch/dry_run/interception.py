"""Sees each of the job's operations, in every thread and below autograd, and stands aside for the compiler."""

import functools
from collections.abc import Callable
from typing import Any

from memkit._shipped import DryRun
from memkit.plugins import when_imported
from memkit_torch import dispatch, internals
from memkit_torch.batches import tensors_in
from memkit_torch.dry_run.host import HostWeights
from memkit_torch.dry_run.operations import Call, describe, users_line
from memkit_torch.dry_run.passes import Passes
from memkit_torch.dry_run.peaks import Peaks
from memkit_torch.dry_run.questions import Questions
from memkit_torch.dry_run.values import Values


class Interception:
    def __init__(self, run: DryRun, torch: Any, passes: Passes, peaks: Peaks) -> None:
        self._run, self._torch, self._passes, self._peaks = run, torch, passes, peaks
        self._host = HostWeights(torch)
        self._questions = Questions(run, torch, Values(torch))
        interceptor = dispatch.Interceptor(self._dispatch)
        interceptor.enter()
        dispatch.call_in_new_threads(interceptor.enter)
        self.suspended = interceptor.suspended

    def _dispatch(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if describe(function).is_view:
            return function(*args, **kwargs)
        call = Call.of(function, args, kwargs)
        if not call.is_on_card:
            return self._host.run(call)
        self._require_dense(call.tensors)
        result = self._questions.run(call)
        outputs = tensors_in(result)
        self._require_dense(outputs)
        self._peaks.add(outputs)
        self._passes.count_operation()
        return result

    def _require_dense(self, tensors: list[Any]) -> None:
        if any(tensor.layout != self._torch.strided or tensor.is_nested for tensor in tensors):
            self._run.give_up(f"At {users_line()} the job uses sparse or nested tensors, which are not simulated.")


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
