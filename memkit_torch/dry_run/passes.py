"""Follows where the job is: in which phase of a step, and in which module."""

import inspect
import linecache
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal
from weakref import WeakValueDictionary

from memkit._shipped import DryRun, is_library_file
from memkit_torch.batches import tensors_in
from memkit_torch.dry_run.repeats import Repeats

Phase = Literal["setup", "forward", "inference", "backward", "optimizer", "between"]

# A job that uses no module has made a pass after this many operations.
_OPERATIONS_IN_A_PASS = 1000
_TRAINS = re.compile(r"\.backward\(|\.fit\(|\boptim\.|\btrain\w*\(")


class Passes:
    def __init__(self, run: DryRun, torch: Any) -> None:
        import wrapt

        self._run, self._torch = run, torch
        self.phase: Phase = "setup"
        self.before_change: Callable[[], None] = lambda: None
        self.modules: WeakValueDictionary[int, Any] = WeakValueDictionary()
        """Those that have a parameter or a child, or were called."""
        self.optimizers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.batches_vary = False
        self._sizes: dict[int, int] = {}
        self._thread = threading.local()
        self._is_stepping = False
        self._loose_operations = 0
        self._repeats = Repeats(run, torch)
        parameters = inspect.signature(torch.nn.modules.module.register_module_forward_hook).parameters
        self._hook_options = {"with_kwargs": True} if "with_kwargs" in parameters else {}
        self._hooks: list[Any] = []
        self._hook_modules()
        torch.nn.modules.module.register_module_parameter_registration_hook(self._register)
        torch.nn.modules.module.register_module_module_registration_hook(self._register)
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)
        wrapt.wrap_function_wrapper(optimizers, "Optimizer.__init__", self._construct_optimizer)
        wrapt.wrap_function_wrapper(torch.autograd, "backward", self._backward)
        wrapt.wrap_function_wrapper(torch.autograd, "grad", self._differentiate)

    @property
    def _stack(self) -> list[Any]:
        stack: list[Any] = vars(self._thread).setdefault("stack", [])
        return stack

    @property
    def running(self) -> tuple[int, ...]:
        """The ``id`` of each module that is running, innermost first."""
        return tuple(map(id, reversed(self._stack)))

    def _change(self, phase: Phase) -> None:
        self.before_change()
        self.phase = phase
        self._loose_operations = 0

    def _register(self, module: Any, name: str, member: object) -> None:
        self.modules[id(module)] = module

    def _hook_modules(self) -> None:
        hooks = self._torch.nn.modules.module
        self._hooks = [
            hooks.register_module_forward_pre_hook(self.enter),
            hooks.register_module_forward_hook(self.leave, always_call=True, **self._hook_options),
        ]

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        self._repeats.forget()
        was_hooked = bool(self._hooks)
        while self._hooks:
            self._hooks.pop().remove()
        try:
            yield
        finally:
            if was_hooked:
                self._hook_modules()

    def enter(self, module: Any, inputs: object) -> None:
        self.modules[id(module)] = module
        if not self._stack and self.phase != "backward":  # where checkpointed modules run again
            trains = self._torch.is_grad_enabled()
            if self.phase == "setup" and not trains and _calling_code_trains():
                self._run.expect_training()
            self._change("forward" if trains else "inference")
            size = sum(tensor.numel() for tensor in tensors_in(inputs))
            self.batches_vary |= trains and size > self._sizes.setdefault(id(module), size)
        self._stack.append(module)

    def leave(self, module: Any, inputs: object, *rest: object) -> None:
        """``rest`` is the output, after the keywords where PyTorch gives those."""
        if not self._stack or self._stack[-1] is not module:
            return
        self._stack.pop()
        # A transform or a loss is a module too, and a dataset's transforms run on the host.
        if not self._stack and self.phase != "backward" and _has_weights(module):
            if rest[-1] is not None and self._torch.cuda.is_initialized():  # or it has failed, or is compiled
                self._repeats.end(module, inputs, rest[0] if len(rest) > 1 else {}, rest[-1])
            self._run.end_pass(trains=self.phase == "forward")

    def count_operation(self) -> None:
        if self._stack or self.phase in ("backward", "optimizer"):
            return
        self._loose_operations += 1
        if self._loose_operations % _OPERATIONS_IN_A_PASS == 0:
            self._run.end_pass(trains=True)

    def _backward(self, backward: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        if self.phase == "backward":  # a reentrant checkpoint
            return backward(*args, **kwargs)
        self._change("backward")
        try:
            return backward(*args, **kwargs)
        finally:
            self._change("optimizer" if self._is_stepping else "between")

    def _differentiate(self, grad: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        self._repeats.keep_graphs()
        return grad(*args, **kwargs)

    def _construct_optimizer(self, construct: Callable[..., None], optimizer: Any, args: Any, kwargs: Any) -> None:
        construct(*args, **kwargs)
        self.optimizers[id(optimizer)] = optimizer
        self._run.expect_steps(optimizer)

    def _before_step(self, *arguments: object) -> None:
        if not self._torch.compiler.is_compiling():
            self._repeats.forget()
            self._is_stepping = True  # a closure may yet run both passes
            self._change("optimizer")

    def _after_step(self, *arguments: object) -> None:
        if not self._torch.compiler.is_compiling():
            self._is_stepping = False
            self._change("between")


def _has_weights(module: Any) -> bool:
    return not hasattr(module, "parameters") or next(module.parameters(), None) is not None


def _calling_code_trains() -> bool:
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
    return any(_TRAINS.search("".join(linecache.getlines(file))) for file in files if not is_library_file(file))
