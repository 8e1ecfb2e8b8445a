"""Spilling's uses of PyTorch's private API, but for the compiler's. The tests reach each, and fail when one moves."""

import functools
import inspect
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from typing import Any

import wrapt

from memkit.plugins import when_imported
from memkit_torch import internals

__tracebackhide__ = True  # these frames stand between the program and its operations

_MOST_HOOKED_SPANS = 256

# Autograd


def is_in_backward() -> bool:
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def running_node() -> Any:
    return sys.modules["torch"]._C._current_autograd_node()


def is_compiled(node: Any) -> bool:
    return "CompiledFunction" in type(node).__name__


def call_before_building_backward_graphs(callback: Callable[[], None]) -> None:
    """Before each backward pass with ``create_graph``."""
    autograd = sys.modules["torch"].autograd
    plain, hidden = autograd._engine_run_backward, _unless_compiled(callback)

    def run(outputs: Any, gradients: Any, keeps_graph: bool, creates_graph: bool, *args: Any, **kwargs: Any) -> Any:
        if creates_graph:
            hidden()
        return plain(outputs, gradients, keeps_graph, creates_graph, *args, **kwargs)

    autograd._engine_run_backward = run
    when_imported("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(run.__code__))


def saving_node(tensor: Any) -> Any:
    """A view's own node saves nothing, and asking for it below autograd could build it wrongly."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def creation_order(node: Any) -> int:
    return int(node._sequence_nr())


def next_creation_order() -> int:
    return int(sys.modules["torch"]._C._autograd._get_sequence_nr())


class SlotReader:
    """Finds what a node has saved without hooks. Reading a slot that has hooks could recompute a whole checkpoint."""

    def __init__(self) -> None:
        self._autograd = sys.modules["torch"]._C._autograd
        self._slots_tell = hasattr(self._autograd.SavedTensor, "unpack_hook")
        self._hooked_spans: deque[list[float]] = deque(maxlen=_MOST_HOOKED_SPANS)
        """Where slots do not tell: the numbers of the nodes that were made in each block with default hooks."""
        if not self._slots_tell:
            wrapt.wrap_function_wrapper("torch.autograd.graph", "saved_tensors_hooks.__enter__", self._enter_hooks)
            wrapt.wrap_function_wrapper("torch.autograd.graph", "saved_tensors_hooks.__exit__", self._exit_hooks)

    def _enter_hooks(self, enter: Callable[[], Any], hooks: Any, args: Any, kwargs: Any) -> Any:
        hooks.memkit_span = [next_creation_order(), math.inf]
        self._hooked_spans.append(hooks.memkit_span)
        return enter()

    def _exit_hooks(self, leave: Callable[..., Any], hooks: Any, args: Any, kwargs: Any) -> Any:
        getattr(hooks, "memkit_span", [0, 0])[1] = next_creation_order()
        return leave(*args)

    def plainly_saved(self, node: Any) -> list[tuple[Any, Any]]:
        """Each slot with its tensor. One that has changed since it was saved is left for autograd to report."""
        number = creation_order(node)
        if any(first <= number < end for first, end in list(self._hooked_spans)):
            return []
        found: list[tuple[Any, Any]] = []
        for owner, name, slots in internals.saved_slots(node):
            if not any(getattr(slot, "unpack_hook", None) for slot in slots):
                with suppress(RuntimeError):
                    found += zip(slots, self._unchanged(owner, name, slots), strict=False)
        return found

    def _unchanged(self, owner: Any, name: str, slots: Sequence[Any]) -> Sequence[Any]:
        if self._slots_tell:
            tensors = [slot.data for slot in slots]
            if not any(tensor is not None and tensor._version for tensor in tensors):
                return tensors
        if getattr(getattr(owner, "_forward_cls", None), "clear_saved_tensors_on_access", False):
            return []
        saved = getattr(owner, "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw"))
        return saved if isinstance(saved, tuple) else [saved]

    def checkpoint_inputs(self, frame: Any) -> list[tuple[Any, Any]]:
        if hasattr(frame, "input_saver"):
            node = frame.input_saver.grad_fn
            return self.plainly_saved(node) if node else []
        slots = (one for one in frame.saved_args if isinstance(one, self._autograd.SavedTensor))
        return [(slot, slot.data) for slot in slots if slot.unpack_hook is None]


def is_part_of_a_leaf(tensor: Any) -> bool:
    """A weight stays in sight anyway, and sharded training empties and refills its storage."""
    base = tensor if tensor._base is None else tensor._base
    return isinstance(base, sys.modules["torch"].nn.Parameter) or bool(base.requires_grad and base.is_leaf)


def version_watch(tensor: Any) -> Any:
    """An empty tensor that shares this one's count of changes."""
    native = sys.modules["torch"]._C
    with native._SetExcludeDispatchKeyGuard(native.DispatchKey.ADInplaceOrView, False):
        watch = tensor.detach()
    watch.data = tensor.new_empty(0)
    return watch


def version_of(tensor: Any) -> int:
    return int(tensor._version)


def unversioned(tensor: Any) -> Any:
    return tensor.data


def has_attributes(tensor: Any) -> bool:
    """They would be lost in a move. The compiler's hints on which sizes vary may be."""
    return any(not (name.startswith("_dynamo_") and name.endswith("_dynamic_indices")) for name in vars(tensor))


def has_storage(tensor: Any) -> bool:
    return bool(sys.modules["torch"]._C._has_storage(tensor))


def identity_of(storage: Any) -> int:
    return int(storage._cdata)


def has_one_owner(storage: Any) -> bool:
    return bool(sys.modules["torch"]._C._storage_Use_Count(storage._cdata) == 1)


def resize(storage: Any, size: int) -> None:
    """With no second try of its own."""
    sys.modules["torch"]._C.StorageBase.resize_(storage, size)


def show_uploads_to_modes(is_shown: bool) -> None:
    """``torch.tensor(..., device="cuda")`` otherwise copies to the card out of a mode's sight. For this thread."""
    sys.modules["torch"]._C._set_only_lift_cpu_tensors(is_shown)


# The allocator


def configure_allocator(settings: str) -> None:
    """Only where the settings can be read, since this replaces them all."""
    if hasattr(native := sys.modules["torch"]._C, "_accelerator_getAllocatorSettings"):
        native._accelerator_setAllocatorSettings(settings)


def wrap_undispatched_allocations(try_again: Callable[[Callable[[], Any]], Any]) -> None:
    """The ways to the allocator that no dispatch mode sees. ``try_again`` gets a call that has failed."""
    torch = sys.modules["torch"]

    def with_second_try(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def allocate(*args: Any, **kwargs: Any) -> Any:
            try:
                return plain(*args, **kwargs)
            except torch.OutOfMemoryError:
                pass
            return try_again(functools.partial(plain, *args, **kwargs))

        return allocate

    for owner, name in (
        (torch._C._dynamo.guards, "_empty_strided_cuda"),  # Inductor's code looks it up as it is loaded
        (torch.UntypedStorage, "resize_"),  # FSDP, for each layer's gathered weights
        (torch.UntypedStorage, "__new__"),  # deepcopy and torch.load
        (torch._C, "_cuda_cudaCachingAllocator_raw_alloc"),  # libraries that share the pool
    ):
        if hasattr(owner, name):  # a build without CUDA lacks the last
            setattr(owner, name, with_second_try(getattr(owner, name)))


# Checkpoints

CHECKPOINT_BEGINS = "_checkpoint_hook.__init__"
CHECKPOINT_RECOMPUTES = "_recomputation_hook.__init__"
CHECKPOINT_COMPARES_SHAPES = "_CheckpointFrame.check_recomputed_tensors_match"


# Modules


class _Depth(threading.local):
    is_inside = False


def call_around_outermost_modules(before: Callable[[Any, Any], None], after: Callable[[], None]) -> None:
    """Hooks would put every module on PyTorch's slow path, and would be compiled and pickled with it."""
    torch, depth = sys.modules["torch"], _Depth()
    plain, is_compiling = torch.nn.Module.__call__, torch.compiler.is_dynamo_compiling
    is_pytorchs_own = plain is torch.nn.Module._wrapped_call_impl
    callbacks: list[Any] = [before, after]

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return plain(self, *args, **kwargs)
        if depth.is_inside:
            if is_pytorchs_own:  # it is written out, so that a layer costs no more calls than it did
                return (self._compiled_call_impl or self._call_impl)(*args, **kwargs)
            return plain(self, *args, **kwargs)
        callbacks[0](self, (args, kwargs))
        depth.is_inside = True
        try:
            return plain(self, *args, **kwargs)
        finally:
            depth.is_inside = False
            callbacks[1]()

    def hide_from(dynamo: Any) -> None:
        callbacks[:] = map(dynamo.disable, callbacks)
        dynamo.eval_frame.skip_code(call.__code__)
        dynamo.variables.nn_module.unpatched_nn_module_call = call  # so that it traces what it would without memkit

    torch.nn.Module.__call__ = functools.update_wrapper(call, plain)
    when_imported("torch._dynamo", hide_from)


# Optimizers


def _hidden_from_the_compiler(method: Callable[..., Any]) -> Any:
    return sys.modules["torch"]._disable_dynamo(lambda *args, **kwargs: method(*args, **kwargs))


def _unless_compiled(callback: Callable[..., None]) -> Callable[..., None]:
    torch, hidden = sys.modules["torch"], _hidden_from_the_compiler(callback)
    return lambda *args: None if torch.compiler.is_compiling() else hidden(*args)


def call_around_optimizer_steps(before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    module, before, after = import_module("torch.optim.optimizer"), _unless_compiled(before), _unless_compiled(after)
    module.register_optimizer_step_pre_hook(lambda optimizer, *_: before(optimizer))
    module.register_optimizer_step_post_hook(lambda optimizer, *_: after(optimizer))


def _call_after(module: str, method: str, callback: Callable[[], None]) -> None:
    callback = _unless_compiled(callback)

    def call(plain: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
        plain(*args, **kwargs)
        callback()

    wrapt.wrap_function_wrapper(module, method, call)


def call_after_scaled_steps(callback: Callable[[], None]) -> None:
    """Also after one whose update ``GradScaler`` skipped, as it often does the first."""
    _call_after("torch.amp.grad_scaler", "GradScaler.update", callback)


def call_after_new_weights(callback: Callable[[], None]) -> None:
    """Whenever an optimizer is made, or is given more to train."""
    _call_after("torch.optim.optimizer", "Optimizer.add_param_group", callback)


def bare_step(kind: Any) -> Any:
    return inspect.unwrap(kind.step)


def wrap_bare_step(kind: Any, wrapper: Callable[..., Any]) -> None:
    """Make the step ``wrapper(step, optimizer, ...)``, inside PyTorch's wrapper that runs the hooks."""
    if "step" not in vars(kind):
        return
    torch, outer = sys.modules["torch"], kind.step
    is_hooked = getattr(outer, "hooked", False)
    inner, hidden = outer.__wrapped__ if is_hooked else outer, _hidden_from_the_compiler(wrapper)

    @functools.wraps(inner)
    def step(*args: Any, **kwargs: Any) -> Any:
        return inner(*args, **kwargs) if torch.compiler.is_compiling() else hidden(inner, *args, **kwargs)

    if is_hooked:  # a scheduler may hold that wrapper already
        outer.__closure__[outer.__code__.co_freevars.index("func")].cell_contents = step
    else:
        kind.step = step


def wrap_state_loading(wrapper: Callable[..., Any]) -> None:
    def load_state_dict(load: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
        return wrapper(lambda _, *args, **kwargs: load(*args, **kwargs), optimizer, *args, **kwargs)

    wrapt.wrap_function_wrapper("torch.optim.optimizer", "Optimizer.load_state_dict", load_state_dict)


def placing_state_with(place: Callable[[Callable[[], Any], Any, Any], Any]) -> AbstractContextManager[object]:
    """A context in which each tensor that an optimizer loads becomes ``place(plain_way, weight, value)``."""
    from unittest import mock

    kind, name = sys.modules["torch"].optim.Optimizer, "_process_value_according_to_param_policy"
    plain = getattr(kind, name)

    def placed(weight: Any, value: Any, *args: Any) -> Any:
        return place(functools.partial(plain, weight, value, *args), weight, value)

    return mock.patch.object(kind, name, staticmethod(placed))


def local_part(tensor: Any) -> Any:
    """This rank's shard of a ``DTensor``, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def with_local_part(like: Any, local: Any) -> Any:
    return type(like)(local, like._spec, requires_grad=False) if hasattr(like, "_local_tensor") else local
