"""Every remedy that memkit knows, in words that fit any framework. ``plans.py`` says when each is given."""

from collections.abc import Callable
from typing import NamedTuple

from memkit._shipped import Extras
from memkit.plugins import AppliesLimits

ANY_JOB = "-- python train.py"
"""Ends a command in place of the job's own, until that is known."""


class Entry(NamedTuple):
    id: str
    text: str | None = None
    """``None``: only a backend knows how, so it is given only where one offers it."""
    code: str | None = None
    code_needs: Callable[..., object] | None = None
    """What the framework's backend must be able to do for memkit's code to work."""
    is_code_only: bool = False
    """Whether the remedy is nothing without its code."""


_ENTRIES = (
    Entry("smaller_batch", "Use a smaller batch."),
    Entry(
        "split_batch",
        "If the model treats each row by itself, let memkit run the batch in pieces that fit. It checks that first.",
        "loss, gradients = memkit.accumulate(model, loss_function)(batch)",
        code_needs=Extras.gradient_step,
        is_code_only=True,
    ),
    Entry("smaller_input", "Even one row is too much: crop or downscale the input, or shorten the sequence."),
    Entry("mixed_precision", "Compute in 16 bits, which about halves the activations."),
    Entry("checkpointing", "Recompute activations in the backward pass instead of keeping them."),
    Entry(
        "smaller_model", "The batch is not the matter: use a smaller model, quantise it, or spread it over more cards."
    ),
    Entry("lighter_optimizer", "Use an optimizer with less state: Adam keeps two copies of every weight."),
    Entry("stream_data", "This looks like a whole data set sent at once: keep it on the host and feed batches."),
    Entry(
        "check_shapes",
        "Check the shapes: a size like this often comes from an unintended broadcast, such as (N,) with (N, 1). "
        "If every pair is really needed, compute a block of rows at a time.",
    ),
    Entry(
        "check_device",
        "If another process or notebook holds the device, stop it, or use another card.",
        "memkit status",
    ),
    Entry("free_device", "Use a card that has room.", code_needs=AppliesLimits.apply_share),
    Entry("spread_ranks", "If those are this job's other ranks, give each rank its own card before it uses one."),
    Entry("stop_process", "Stop the other process, wait for it, or use another card.", "memkit status"),
    Entry(
        "share_device",
        "Cap each job that shares the card.",
        f"memkit run --fraction 0.45 {ANY_JOB}",
        code_needs=AppliesLimits.apply_share,
    ),
    Entry(
        "share_process",
        "Give the frameworks one budget before either starts; add shares= to split it or keep one off the GPU.",
        "memkit.limit(fraction=0.9)",
        code_needs=AppliesLimits.apply_share,
    ),
    Entry("raise_limit", "Raise the cap."),
    Entry("defragment", "Allocate large tensors first and keep shapes constant, so that freed blocks fit again."),
    Entry("fix_leak", "Stop keeping each step's tensors: store plain numbers, or move them to the host."),
    Entry(
        "leave_room", "Cap the pool, so that the libraries have room beside it.", code_needs=AppliesLimits.apply_share
    ),
    Entry("rule_out_versions", "If the device has room, check that the driver and the libraries' versions match."),
    Entry(
        "less_host_data",
        "Hold less in RAM at once: work in chunks or smaller batches, load lazily, or use smaller types.",
    ),
    Entry("fewer_workers", "Use fewer loader workers or ranks: each has its own copy of the data it touches."),
    Entry("more_host_memory", "Give the job more RAM or swap, or raise the limit of its container, scheduler or WSL."),
    Entry("less_pinned", "Pin less memory, and leave more RAM free: page-locked memory cannot be swapped."),
    Entry(
        "more_shared_memory",
        "Enlarge /dev/shm (Docker's default is 64 MiB). In Kubernetes, mount an emptyDir with medium: Memory.",
        "docker run --shm-size=8g IMAGE",
    ),
    Entry("drop_holder", "Keep less in the variable that holds most of the memory."),
    Entry(
        "release_memory",
        "Let go of the earlier run before the next one starts.",
        "memkit.release()",
    ),
    Entry(
        "wait_for_room",
        "Let memkit wait until a card is free, and run the job there.",
        f"memkit run --devices auto --wait {ANY_JOB}",
        code_needs=AppliesLimits.apply_share,
        is_code_only=True,
    ),
    Entry("no_gradients", "Turn gradients off: nothing here is being trained."),
    Entry("reduce_outputs", "Reduce each batch's output, or move it to the host, before the next batch runs."),
    Entry("cap_lengths", "Truncate the few long inputs, or batch by tokens rather than by rows."),
    Entry("fused_attention", "Use an attention kernel that never builds the score matrix, such as FlashAttention."),
    Entry("shorter_context", "Allow a shorter context or fewer sequences at once: the cache grows with both."),
    Entry("checkpoint_on_host", "Save and restore the checkpoint through the host's memory, not the device's."),
    Entry("spill", is_code_only=True),
    Entry("check_gradients"),
    Entry("larger_share"),
    Entry("unified_memory"),
    Entry("check_kernel_log"),
    Entry("fused_loss"),
    Entry("offload"),
    Entry("train_adapters"),
)

CATALOGUE = {entry.id: entry for entry in _ENTRIES}
