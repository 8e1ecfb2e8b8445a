"""The remedies in TensorFlow's terms."""

from collections.abc import Iterator

from memkit.model import Remedy
from memkit.plugins import Advice, Case


def advise(case: Case) -> Advice:
    return Advice((*_allocator(case), *_training(case), *_host(case)), tuple(_about_the_hint(case)))


def _about_the_hint(case: Case) -> Iterator[str]:
    if case.cause == "limit" and "memkit" in case.settings:
        yield "Do not follow TensorFlow's hint to set TF_GPU_ALLOCATOR=cuda_malloc_async: no cap holds under it."


def _allocator(case: Case) -> Iterator[Remedy]:
    settings, pool = case.settings, case.failure.allocator
    if "growth" in settings:
        text = "Let TensorFlow take its pool in one piece: growing splits it into regions that never merge."
        fix = "Pass grow=False to memkit.limit." if "memkit" in settings else "Turn memory growth off."
        yield Remedy("defragment", f"{text} {fix}")
    elif "memkit" not in settings and "malloc_async" not in settings and _is_recent(case):
        text = "Use CUDA's own allocator, which does not fragment. No memory cap holds under it."
        yield Remedy("defragment", text, "export TF_GPU_ALLOCATOR=cuda_malloc_async")
    if "growth" not in settings:
        text = "Stop TensorFlow from taking nearly the whole card at its start, so that the libraries have room."
        yield Remedy("leave_room", text)
    if pool and pool.limit_kind == "workspace" and case.failure.requested_bytes:
        mebibytes = (case.failure.requested_bytes >> 20) + 1
        yield Remedy(
            "raise_limit", "Let cuDNN use a larger workspace.", f"export TF_CUDNN_WORKSPACE_LIMIT_IN_MB={mebibytes}"
        )
    elif pool and pool.limit_kind == "pool" and "memkit" not in settings:
        yield Remedy("raise_limit", "Raise memory_limit in the LogicalDeviceConfiguration: the device has room.")


def _is_recent(case: Case) -> bool:
    """Whether the text shows TensorFlow 2.5 or later."""
    return "has_malloc_async" in case.settings or case.failure.format == "tensorflow-no-size"


def _training(case: Case) -> Iterator[Remedy]:
    if _is_recent(case):
        yield Remedy("mixed_precision", "", 'tf.keras.mixed_precision.set_global_policy("mixed_float16")')
        yield Remedy("checkpointing", "", "block = tf.recompute_grad(block)")
    yield Remedy("lighter_optimizer", "", "optimizer = tf.keras.optimizers.SGD()")
    yield Remedy("stream_data", "", 'with tf.device("CPU"): data = tf.data.Dataset.from_tensor_slices(x).batch(256)')
    yield Remedy("fix_leak", "", "losses.append(float(loss))")


def _host(case: Case) -> Iterator[Remedy]:
    if case.failure.memory == "pinned":
        text = "Raise TensorFlow's own limit on pinned memory (in MiB), if the machine has the RAM."
        yield Remedy("raise_pinned_limit", text, "export TF_GPU_HOST_MEM_LIMIT_IN_MB=131072")
        text = "Copy less at once: save with several Savers over parts of the variables, or fetch smaller results."
        yield Remedy("less_pinned", text)
