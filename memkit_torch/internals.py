"""Every use of PyTorch's private API. The tests reach each one, so they fail when one moves."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from memkit.plugins import imported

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


class FractionKnob:
    """The native functions behind ``set_per_process_memory_fraction``, for ``"cuda"`` or ``"xpu"``.

    The public ones go by ``device_count()``, which in older versions believes a variable that was set too late.
    """

    def __init__(self, name: str) -> None:
        self._name, self._native = name, imported("torch")._C
        self.set: Callable[[float, int], None] = getattr(self._native, f"_{name}_setMemoryFraction")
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
    return imported("torch")._C.DisableTorchFunction()


def registered_members(module: Any) -> list[list[tuple[str, Any]]]:
    """A module's own parameters, buffers and children by name, whatever its class has overridden.

    One whose constructor has not reached ``Module.__init__`` has none.
    """
    tables = (vars(module).get(name, {}) for name in ("_parameters", "_buffers", "_modules"))
    return [[pair for pair in list(table.items()) if pair[1] is not None] for table in tables]


def is_backward_running_elsewhere() -> bool:
    """Whether a thread is waiting in the autograd engine."""
    return any(frame.f_code.co_name == "_engine_run_backward" for frame in sys._current_frames().values())


@cache
def saved_tensor_names(node_type: type) -> tuple[str, ...]:
    """The attributes of an autograd node that hold what it saved, still packed."""
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def batch_norm_type() -> Any:
    return imported("torch").nn.modules.batchnorm._BatchNorm


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    torch = imported("torch")
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, tree)


# DistributedDataParallel


def has_communication_hook(wrapper: Any) -> bool:
    return bool(wrapper._comm_hooks)


def sync_buffers(wrapper: Any) -> None:
    wrapper._sync_buffers()


# Transformers


def call_before_generating(generator_type: Any, callback: Callable[[int | None], None]) -> None:
    """Tell each ``generate``'s padding token, once its arguments and the model's defaults have been merged."""
    prepare = generator_type._prepare_special_tokens

    def prepare_and_tell(model: Any, generation_config: Any, *args: Any, **kwargs: Any) -> None:
        prepare(model, generation_config, *args, **kwargs)
        padding, ends = generation_config._pad_token_tensor, generation_config._eos_token_tensor
        if (generation_config.num_beams or 1) > 1 and ends is not None and not padding:
            padding = ends[0]  # beam search takes a padding token of 0 for none
        callback(None if padding is None else int(padding))

    generator_type._prepare_special_tokens = prepare_and_tell
