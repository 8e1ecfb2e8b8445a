"""Every use of PyTorch's private API. The tests reach each one, so they fail when one moves."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

from memkit._shipped import replaced
from memkit.plugins import imported, when_imported

__tracebackhide__ = True  # these frames stand between the program and its operations

# The allocator


def call_before_start(callback: Callable[[], None]) -> None:
    """Run the callback as CUDA is about to be initialised. What it raises reaches the program as it is."""
    native = imported("torch")._C
    if not (initialise := getattr(native, "_cuda_init", None)):  # a CPU build
        return

    def start() -> None:
        callback()
        initialise()

    native._cuda_init = start


def allocator_settings() -> str:
    """The options that the allocator was last given, by its variable or by a call. Empty where PyTorch cannot tell."""
    return str(getattr(imported("torch")._C, "_accelerator_getAllocatorSettings", str)())


def caches_allocations() -> bool:
    """False once the program has called ``caching_allocator_enable(False)``, where PyTorch can tell."""
    return bool(getattr(imported("torch")._C, "_cuda_cudaCachingAllocator_is_enabled", lambda: True)())


def call_before_uncaching(callback: Callable[[], None]) -> None:
    """Run the callback before each ``caching_allocator_enable(False)``."""
    native = imported("torch")._C
    if not (enable := getattr(native, "_cuda_cudaCachingAllocator_enable", None)):
        return

    def checked(value: bool) -> None:
        if not value:
            callback()
        enable(value)

    native._cuda_cudaCachingAllocator_enable = checked


def call_at_start(callback: Callable[[], None]) -> None:
    """Run the callback while CUDA is being initialised, or now if it has been."""
    imported("torch").cuda._lazy_call(callback)


@cache
def native_statistics() -> Callable[[int], Any]:
    """The allocator's own counters, whatever the program is shown."""
    return imported("torch")._C._cuda_memoryStats  # type: ignore[no-any-return]


@cache
def native_peak_reset() -> Callable[[int], None]:
    return imported("torch")._C._cuda_resetPeakMemoryStats  # type: ignore[no-any-return]


def intercept_statistics(show: Callable[[int, Any], Any], on_reset: Callable[[int], object]) -> None:
    """Pass the counters that the program reads through ``show``, and tell of its resets."""
    native = imported("torch")._C
    native_statistics(), native_peak_reset()

    def read(plain: Callable[[int], Any], index: int) -> Any:
        return show(index, plain(index))

    def reset(plain: Callable[[int], None], index: int) -> None:
        on_reset(index)
        plain(index)

    readers = dict.fromkeys(("_cuda_memoryStats", "_accelerator_getDeviceStats"), read)
    resets = dict.fromkeys(("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"), reset)
    for name, wrapper in (*readers.items(), *resets.items()):
        if hasattr(native, name):
            setattr(native, name, partial(wrapper, getattr(native, name)))


@cache
def native_fraction_setter(name: str) -> Callable[[float, int], None]:
    """As it was before memkit took the program's calls."""
    return getattr(sys.modules["torch"]._C, f"_{name}_setMemoryFraction")  # type: ignore[no-any-return]


class FractionKnob:
    """The native functions behind ``set_per_process_memory_fraction``, for ``"cuda"`` or ``"xpu"``.

    The public ones go by ``device_count()``, which in older versions believes a variable that was set too late.
    """

    def __init__(self, name: str) -> None:
        self._name, self._native = name, imported("torch")._C
        self.set = native_fraction_setter(name)
        self.device_count: int = getattr(self._native, f"_{name}_getDeviceCount")()

    def get(self, index: int) -> float | None:
        """``None`` before PyTorch 2.6, which cannot tell."""
        getter = getattr(self._native, f"_{self._name}_getMemoryFraction", None)
        return getter(index) if getter else None

    def intercept(self, setter: Callable[[float, int], None]) -> None:
        """Take the program's own calls, below the public function: a call of that may be what is starting CUDA."""
        setattr(self._native, f"_{self._name}_setMemoryFraction", setter)

    def total_bytes(self, index: int) -> int:
        return int(getattr(imported("torch"), self._name)._get_device_properties(index).total_memory)


# Tensors and modules


def without_torch_function() -> Any:
    """A context in which no tensor subclass or mode sees, or answers, a look-up."""
    return sys.modules["torch"]._C.DisableTorchFunction()


def registered_members(module: Any) -> list[list[tuple[str, Any]]]:
    """A module's own parameters, buffers and children by name, whatever its class has overridden.

    One whose constructor has not reached ``Module.__init__`` has none.
    """
    tables = (vars(module).get(name, {}) for name in ("_parameters", "_buffers", "_modules"))
    return [[pair for pair in list(table.items()) if pair[1] is not None] for table in tables]


class GlobalPreHook:
    """A context in which each module first calls ``hook``. Several threads may be in it.

    PyTorch's own way gives the hook a new key each time, and compiled code, being guarded on keys, is compiled again.
    """

    _KEY = -1
    _TABLES = ("forward_pre", "forward", "backward_pre", "backward")

    def __init__(self, hook: Callable[[Any, Any], None]) -> None:
        self._hook, self._module = hook, sys.modules["torch"].nn.modules.module
        self._users, self._lock = 0, threading.Lock()
        tables = [getattr(self._module, f"_global_{name}_hooks") for name in self._TABLES]
        # Only torch.compile asks this, to warn that hooks are called once more. That does this one no harm.
        self._module._has_any_global_hook = lambda: any(table.keys() - {self._KEY} for table in tables)

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            self._module._global_forward_pre_hooks[self._KEY] = self._hook

    def __exit__(self, *failure: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._module._global_forward_pre_hooks.pop(self._KEY, None)


def is_backward_running_elsewhere() -> bool:
    """Whether a thread is waiting in the autograd engine."""
    return any(frame.f_code.co_name == "_engine_run_backward" for frame in sys._current_frames().values())


@cache
def saved_tensor_names(node_type: type) -> tuple[str, ...]:
    """The attributes of an autograd node that hold what it saved, still packed."""
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def saved_slots(node: Any) -> list[tuple[Any, str, tuple[Any, ...]]]:
    """Where an autograd node keeps what it saved, by owner and attribute. One that works on a view wraps the owner."""
    owner, found = getattr(node, "_wrapped_node", None) or node, []
    for name in saved_tensor_names(owner.__class__):
        with suppress(RuntimeError):  # the backward pass has freed it
            raw = getattr(owner, name)
            found.append((owner, name, raw if isinstance(raw, tuple) else (raw,)))
    return found


def batch_norm_type() -> Any:
    return imported("torch").nn.modules.batchnorm._BatchNorm


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    torch = imported("torch")
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, tree)


# DistributedDataParallel


def flatten(tree: Any) -> tuple[list[Any], Any]:
    leaves, structure = sys.modules["torch.utils._pytree"].tree_flatten(tree)
    return leaves, structure


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return sys.modules["torch.utils._pytree"].tree_unflatten(leaves, structure)


def has_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


@contextmanager
def module_calls_replaced(call: Callable[..., Any]) -> Iterator[None]:
    """``call(plain, module, args, kwargs)`` stands in for every module's call, with its hooks."""
    module_type = sys.modules["torch"].nn.Module
    plain = module_type._call_impl
    module_type._call_impl = lambda module, /, *args, **kwargs: call(plain, module, args, kwargs)
    try:
        yield
    finally:
        module_type._call_impl = plain


def has_communication_hook(wrapper: Any) -> bool:
    return bool(wrapper._comm_hooks)


def sync_buffers(wrapper: Any) -> None:
    wrapper._sync_buffers()


# Transformers


def call_before_generating(generator_type: Any, callback: Callable[[int | None, int], None]) -> None:
    """Tell each ``generate``'s padding token and beams, once its arguments and the model's defaults are merged."""
    prepare = generator_type._prepare_special_tokens

    def prepare_and_tell(model: Any, generation_config: Any, *args: Any, **kwargs: Any) -> None:
        prepare(model, generation_config, *args, **kwargs)
        padding, ends = generation_config._pad_token_tensor, generation_config._eos_token_tensor
        if (generation_config.num_beams or 1) > 1 and ends is not None and not padding:
            padding = ends[0]  # beam search takes a padding token of 0 for none
        callback(None if padding is None else int(padding), generation_config.num_beams or 1)

    generator_type._prepare_special_tokens = prepare_and_tell


# Dispatch modes and dry runs. These start while PyTorch's import is ending, when `imported` does not see it yet.

INDUCTOR_CONFIG = "torch._inductor.config"


_MODE_NAME = "MemkitMode"


def dispatch_mode(
    dispatch: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any], *, allows_compiling: bool = False
) -> Any:
    """A mode that passes each operation on plain tensors to ``dispatch``. A subclass first takes its own apart."""

    def __torch_dispatch__(self: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if native._get_dispatch_mode(native._TorchDispatchModeKey.FAKE):  # DTensor is working out a shape
            return function(*args, **kwargs or {})
        if any(kind.__torch_dispatch__ is not plain for kind in types):
            return NotImplemented
        return dispatch(function, args, kwargs or {})

    plain, native = sys.modules["torch"].Tensor.__torch_dispatch__, sys.modules["torch"]._C
    members = {
        "ignore_compile_internals": classmethod(lambda kind: allows_compiling),
        "supports_higher_order_operators": allows_compiling,
    }
    mode: Any = type(_MODE_NAME, (import_module("torch.utils._python_dispatch").TorchDispatchMode,), members)
    mode.__torch_dispatch__ = __torch_dispatch__  # set late, or it would import the compiler
    if allows_compiling:
        when_imported(
            "torch._dynamo", lambda dynamo: setattr(mode, "__torch_dispatch__", dynamo.disable(__torch_dispatch__))
        )
    return mode()


def is_own_mode(mode: Any) -> bool:
    return type(mode).__name__ == _MODE_NAME


def push_dispatch_mode(mode: Any) -> None:
    """For this thread alone. Entering the mode would also set flags of the whole process."""
    sys.modules["torch"]._C._push_on_torch_dispatch_stack(mode)


def dispatch_stack() -> list[Any]:
    """This thread's modes, the one that sees an operation last first."""
    native = sys.modules["torch"]._C
    return [native._get_dispatch_stack_at(place) for place in range(native._len_torch_dispatch_stack())]


def set_dispatch_stack(modes: list[Any]) -> None:
    for _ in dispatch_stack():
        sys.modules["torch"]._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        push_dispatch_mode(mode)


def is_tracing() -> bool:
    """Whether one of PyTorch's own modes is on, under which tensors have no memory."""
    return any(getattr(mode, "_mode_key", None) is not None for mode in dispatch_stack())


def has_schema(operation: Any) -> bool:
    return hasattr(operation, "_schema")


def argument_names(operation: Any) -> list[str]:
    return [one.name for one in operation._schema.arguments]


def written_arguments(operation: Any) -> tuple[tuple[int, str], ...]:
    arguments = enumerate(operation._schema.arguments)
    return tuple((at, one.name) for at, one in arguments if one.alias_info and one.alias_info.is_write)


def argument(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """The value that an operation was given under this name, or else its default, or else ``None``."""
    for at, one in enumerate(operation._schema.arguments):
        if one.name == name:
            return args[at] if at < len(args) else kwargs.get(name, one.default_value)
    return None


def host_alias(tensor: Any) -> Any:
    """A CPU tensor over the memory of one on a pretend card."""
    torch, storage = sys.modules["torch"], tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def local_storage(tensor: Any) -> Any:
    """The storage of a tensor, or of this rank's shard of it. ``None`` for other tensors that have none."""
    try:
        with sys.modules["torch"]._C.DisableTorchFunction():
            return getattr(tensor, "_local_tensor", tensor).untyped_storage()
    except (RuntimeError, ValueError):
        return None


def own_tensors(module: Any) -> list[Any]:
    """A module's parameters and buffers, without its children's, and without running any code of its own."""
    stores = (vars(module).get(name, {}) for name in ("_parameters", "_buffers"))
    return [tensor for store in stores for tensor in store.values() if tensor is not None]


def wrap_data_loaders(start: Callable[..., Any], advance: Callable[..., Any]) -> None:
    """Put wrapt's wrappers around every loader's ``__iter__``, and its iterator's ``__next__``."""
    import wrapt

    wrapt.wrap_function_wrapper("torch.utils.data.dataloader", "DataLoader.__iter__", start)
    wrapt.wrap_function_wrapper("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", advance)


def second_iterator(loader: Any) -> Any:
    """``iter(loader)`` would restart the one in use, if the loader's workers are persistent."""
    return loader._get_iterator()


def compiled_code_has_read_shapes() -> bool:
    """Whether the compiler has left to eager code an operation whose result's shape depends on values."""
    reasons = import_module("torch._dynamo.utils").counters["graph_break"]
    return any("dynamic shape operator" in reason.lower() for reason in reasons)


def fake_store() -> Any:
    """Importing its module also registers the backend ``"fake"``."""
    return import_module("torch.testing._internal.distributed.fake_pg").FakeStore()


def count_items(trainer: Any, inputs: Any) -> Any:
    """What a Trainer would divide this evaluation batch's loss by, or ``None``."""
    count = getattr(trainer, "_get_num_items_in_batch", None)
    return count([inputs], trainer.args.device) if count else None


def shifts_labels(trainer: Any) -> bool:
    return bool(getattr(trainer, "_loss_shifts_labels", False))


def items_counted(trainer: Any, items: Any) -> AbstractContextManager[None]:
    return replaced(trainer, _get_num_items_in_batch=lambda *_: items)


# Lightning


def attached(module: Any, trainer: Any) -> AbstractContextManager[None]:
    return replaced(module, _trainer=trainer)


def starts_fresh_processes(strategy: Any) -> bool:
    return getattr(strategy, "_start_method", None) in ("spawn", "forkserver")


# Rehearsals


@contextmanager
def fake_tensors(observe: Callable[[Any, tuple[Any, ...], Callable[[], Any]], Any]) -> Iterator[None]:
    """A context in which new tensors have a shape and a device, but no memory, and no kernel runs.

    Each operation becomes ``observe(operation, args, run)``. One that gets a real tensor, or wants a pointer, raises.
    """
    from unittest import mock

    module, dispatch = import_module("torch._subclasses.fake_tensor"), import_module("torch.utils._python_dispatch")

    def on_operation(_: Any, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return observe(operation, args, lambda: operation(*args, **(kwargs or {})))

    observer = type("Observer", (dispatch.TorchDispatchMode,), {"__torch_dispatch__": on_operation})
    # Otherwise torch.tensor(..., device="cuda") is made on the card first.
    mode = type("OffTheCard", (module.FakeTensorMode,), {"avoid_device_init": True})(allow_fallback_kernels=False)
    assert mode._allow_unsafe_data_ptr_access is not None  # without it, a custom kernel would get a null pointer
    mode._allow_unsafe_data_ptr_access = False
    with (
        # The old and the new name of a function that allocates on the card.
        mock.patch.multiple(module, init_cuda_context=lambda: None, init_gpu_context=lambda *_: None, create=True),
        mock.patch.object(module.log, "disabled", True),
        mode,
        observer(),
    ):
        yield


def asks_for_a_value(operation: Any) -> bool:
    return operation is imported("torch").ops.aten._local_scalar_dense.default


def is_module_call(file: str, function: str) -> bool:
    """Whether a frame is the one in which a module is called, with ``self``, ``args`` and ``kwargs``."""
    return function == "_call_impl" and file.endswith("torch/nn/modules/module.py")


def is_call_machinery(attribute: str) -> bool:
    """Whether an attribute of a module holds hooks or a compiled call, rather than a part of the model."""
    return (
        attribute.endswith(("_hooks", "_hooks_with_kwargs", "_hooks_always_called"))
        or attribute == "_compiled_call_impl"
    )
