"""Spilling's uses of the private API of ``torch.compile``. The tests reach each one, so they fail when one moves."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import wrapt

from memkit.plugins import when_imported
from memkit_torch import internals

__tracebackhide__ = True  # these frames stand between the program and its operations


def build_guards_as_they_are_checked(is_watching: Callable[[], bool]) -> None:
    """In older versions, such as 2.8, a tensor's guard records if a mode is on, yet is built with none.

    It would fail at each watched call, until the compiler gave up. So a mode that does nothing stands in meanwhile.
    """

    def build(construct: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
        stack = internals.dispatch_stack()
        if stack or not is_watching():
            return construct(*args, **kwargs)
        internals.push_dispatch_mode(internals.dispatch_mode(lambda function, args, kwargs: function(*args, **kwargs)))
        try:
            return construct(*args, **kwargs)
        finally:
            internals.set_dispatch_stack(stack)

    when_imported(
        "torch._dynamo.guards",
        lambda module: wrapt.wrap_function_wrapper(module, "CheckFunctionManager.__init__", build),
    )


class _Opaque(wrapt.FunctionWrapper):  # type: ignore[misc]
    def __getattr__(self, name: str) -> Any:
        if name == "_torchdynamo_orig_callable":  # the compiler would follow it past this wrapper
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class KernelLaunches:
    """Shows the arguments of Inductor's own kernels, which pass no dispatch mode."""

    _LAUNCHERS = (
        ("torch._inductor.runtime.triton_heuristics", "CachingAutotuner"),
        ("torch._inductor.codegen.cutedsl.cutedsl_kernel", "CuteDSLKernelWrapper"),
    )

    def __init__(self, before: Callable[[Any], None]) -> None:
        self._before = before
        self._plain: dict[Any, Callable[..., Any]] = {}

    def watch(self) -> None:
        for module, name in self._LAUNCHERS:
            if (kind := getattr(sys.modules.get(module), name, None)) and kind not in self._plain:
                self._plain[kind], kind.run = kind.run, wrapt.FunctionWrapper(kind.run, self._launch)

    def _launch(self, run: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        self._before([getattr(one, "base", one) for one in (*args, *kwargs.values())])  # a descriptor has its tensor
        return run(*args, **kwargs)

    def unwatch(self) -> None:
        while self._plain:
            kind, run = self._plain.popitem()
            kind.run = run


def _launches_in_sight(backend: Any) -> bool:
    """Whether a backend's code passes tensors to nothing but operations and ``KernelLaunches``."""
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)  # under DDP
    name = getattr(backend, "__name__", None)
    if name != "inductor" or not hasattr(backend, "get_compiler_config"):
        return name == "aot_eager"
    settings = backend.get_compiler_config()
    kernels = {settings.get("cuda_backend", "triton"), *settings.get("max_autotune_gemm_backends", "aten").split(",")}
    is_native = settings.get("cpp_wrapper") or settings.get("triton.cudagraphs")
    return not is_native and {kind.strip().lower() for kind in kernels} <= {"aten", "triton", "cpp"}


def wrap_compiled_graphs(caller_for: Callable[[Any, bool], Callable[[Any, Sequence[Any]], Any]]) -> None:
    """Make each call of a compiled graph ``caller_for(traced_module, launches_in_sight)(compiled, args)``."""

    def compile_graph(compile_it: Callable[..., Any], output: Any, args: Any, kwargs: Any) -> Any:
        call = caller_for(args[0], _launches_in_sight(output.compiler_fn))
        compiled = compile_it(*args, **kwargs)
        if getattr(compiled, "__self__", compiled) is args[0]:
            return compiled  # it runs operation by operation already
        return _Opaque(compiled, lambda compiled, _, args, kwargs: call(compiled, args))

    when_imported(
        "torch._dynamo.output_graph",
        lambda module: wrapt.wrap_function_wrapper(module, "OutputGraph.call_user_compiler", compile_graph),
    )


def changed_inputs(traced: Any) -> set[int]:
    """The positions of the inputs that a traced module changes in place."""
    examples = (node.meta.get("example_value") for node in traced.graph.nodes if node.op == "placeholder")
    is_tensor = sys.modules["torch"].is_tensor
    return {index for index, one in enumerate(examples) if is_tensor(one) and not one.is_inference() and one._version}


def talks_to_other_ranks(traced: Any) -> bool:
    nodes = (node for module in traced.modules() if hasattr(module, "graph") for node in module.graph.nodes)
    return any("c10d" in str(node.target) or hasattr(node.meta.get("example_value"), "_local_tensor") for node in nodes)


def save_grad_and_autocast_modes() -> Callable[[], None]:
    """A graph that fails may be inside a block of its own."""
    torch = sys.modules["torch"]
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")

    def restore() -> None:
        torch._C._set_grad_enabled(modes[0])
        torch.set_autocast_enabled("cuda", modes[1])
        torch.set_autocast_dtype("cuda", modes[2])

    return restore
