"""Which remedies suit a case and in what order, in words that fit any framework."""

import math
from collections.abc import Iterator

from memkit.advice.shapes import batch_size
from memkit.causes.figures import Figures
from memkit.causes.rules import LARGER_THAN_ANY_DEVICE
from memkit.model import Cause, Remedy
from memkit.model import format_size as size
from memkit.model._diagnosis import breakdown
from memkit.model._sizes import MIB
from memkit.plugins import Case

_STOCK = {
    remedy.id: remedy
    for remedy in (
        Remedy("smaller_batch", "Use a smaller batch.", "batch_size = memkit.find_batch_size(run_one_step)"),
        Remedy(
            "split_batch",
            "Keep the batch and its result, and let memkit run it in pieces that fit (memkit.chunked for inference).",
            "loss, gradients = memkit.accumulate(model, loss_function)(batch)",
        ),
        Remedy("smaller_input", "The batch is already 1: crop or downscale the input, or shorten the sequence."),
        Remedy("mixed_precision", "Compute in 16 bits, which about halves the activations."),
        Remedy("checkpointing", "Recompute activations in the backward pass instead of keeping them."),
        Remedy("smaller_model", "A smaller batch will not help a weight: shrink the model, quantise it or shard it."),
        Remedy("lighter_optimizer", "Use an optimizer with less state: Adam keeps two copies of every weight."),
        Remedy("stream_data", "This looks like a whole data set sent at once: keep it on the host and feed batches."),
        Remedy(
            "check_shapes",
            "Check the shapes: a size like this often comes from an unintended broadcast, such as (N,) with (N, 1). "
            "If every pair is really needed, compute a block of rows at a time.",
        ),
        Remedy("check_device", "See whether another process or notebook holds the device.", "memkit status"),
        Remedy("free_device", "Use a card that has room."),
        Remedy("spread_ranks", "If those are this job's other ranks, give each rank its own card before it uses one."),
        Remedy("stop_process", "Stop the other process, or wait for it.", "memkit status"),
        Remedy("share_device", "Cap each job that shares the card.", "memkit run --fraction 0.45 -- python train.py"),
        Remedy(
            "share_process",
            "Give the frameworks one budget before either starts; add shares= to split it or keep one off the GPU.",
            "memkit.limit(fraction=0.9)",
        ),
        Remedy("raise_limit", "Raise the cap."),
        Remedy("defragment", "Allocate large tensors first and keep shapes constant, so that freed blocks fit again."),
        Remedy("fix_leak", "Stop keeping each step's tensors: store plain numbers, or move them to the host."),
        Remedy("leave_room", "Cap the pool, so that the libraries have room beside it.", "memkit.limit(fraction=0.8)"),
        Remedy("rule_out_versions", "If the device has room, look for mismatched CUDA, cuDNN and driver versions."),
        Remedy("less_host_data", "Hold less in RAM at once: load lazily, memory-map, use smaller types or batches."),
        Remedy("fewer_workers", "Use fewer loader workers or ranks: each has its own copy of the data it touches."),
        Remedy("more_host_memory", "Give the job more RAM, or raise its container's or scheduler's limit."),
        Remedy("less_pinned", "Pin less memory, and leave more RAM free: page-locked memory cannot be swapped."),
        Remedy(
            "more_shared_memory",
            "Enlarge /dev/shm (Docker's default is 64 MiB). In Kubernetes, mount an emptyDir with medium: Memory.",
            "docker run --shm-size=8g IMAGE",
        ),
    )
}
STOCK_IDS = frozenset(_STOCK)

# A request this small fails only when the device was full already.
_TINY = MIB
# Room for the part of the step that had not yet run.
_HEADROOM = 1.1
# A saving below this share of live memory is not worth a line.
_WORTH_SAVING = 0.1
# With less than this share to spare, a pool without any slack would fail a moment later.
_WORTH_COMPACTING = 0.03
# Siamese and adversarial steps go through their weights two or three times.
_MANY_PASSES = 4


def plan(case: Case, figures: Figures) -> list[Remedy]:
    """The remedies for the main cause, then the best one for each other cause."""
    remedies = list(_for_cause(case.cause, case, figures))
    for position, cause in enumerate(() if case.cause == "oversized_request" else case.also, 1):
        remedies.insert(position, next(_for_cause(cause, case, figures)))
    if not case.failure.certain and case.failure.outside_allocator:
        remedies.append(_STOCK["rule_out_versions"])
    return remedies


def _stock(*ids: str) -> Iterator[Remedy]:
    return (_STOCK[id_] for id_ in ids)


def _reworded(id_: str, text: str) -> Remedy:
    return Remedy(id_, text, _STOCK[id_].code)


def _for_cause(cause: Cause, case: Case, figures: Figures) -> Iterator[Remedy]:
    match cause:
        case "oversized_request":
            yield from _shrink_request(case, figures)
        case "limit":
            yield _raise_limit(figures)
            yield from _shrink(case, figures)
        case "other_process":
            # On a card of its own, only rank 0 would count it as the first.
            is_stacked = figures.live_facts.beside_own_ranks or (figures.device.index == 0 and any(case.failure.ranks))
            yield from _stock("spread_ranks") if is_stacked else _free_device(figures)
            yield from _stock("stop_process", "share_device")
        case "other_framework":
            yield from _stock("share_process")
        case "fragmentation":
            yield from _stock("defragment")
            yield from _shrink(case, figures)
        case "leak":
            held = figures.live_facts.growth.holders if figures.live_facts.growth else ()
            stock = _STOCK["fix_leak"]
            yield (
                _reworded("fix_leak", stock.text.replace("tensors:", f"tensors in {held[0].name}:")) if held else stock
            )
        case "outside_allocator":
            yield from _stock(*(("leave_room",) if figures.held else ("check_device", "leave_room")), "smaller_batch")
        case "host_memory":
            yield from _host(case)
        case "shared_memory":
            yield from _stock("more_shared_memory", "fewer_workers")
        case "unknown":
            yield from _stock("check_device", "more_host_memory")
        case "working_set":
            at_start = (
                case.tensor_kind in ("weight", "optimizer")
                and figures.request is not None
                and figures.request < 1024 * MIB
            )
            is_tiny = figures.request is not None and figures.request < _TINY
            if figures.live is None and (at_start or is_tiny or (figures.request and not case.failure.certain)):
                yield from _stock("check_device")
            remedies = list(_shrink(case, figures))
            if (
                figures.unused
                and figures.need
                and figures.capacity
                and figures.need < figures.capacity * (1 - _WORTH_COMPACTING)
            ):
                remedies.insert(2, _STOCK["defragment"])
            yield from remedies


def _host(case: Case) -> Iterator[Remedy]:
    if case.failure.memory == "pinned":
        yield from _stock("less_pinned", "more_host_memory")
        return
    yield from _stock(*{"pairwise": ["check_shapes"], "weight": ["smaller_model"]}.get(case.tensor_kind, []))
    if case.tensor_kind != "pairwise" and (case.failure.requested_bytes or 0) > LARGER_THAN_ANY_DEVICE:
        yield from _stock("check_shapes")
    yield from _stock("less_host_data", "more_host_memory")
    if case.failure.requested_bytes is None:
        yield from _stock("fewer_workers")


def _free_device(figures: Figures) -> Iterator[Remedy]:
    best = max(figures.live_facts.other_devices, key=lambda device: device.free_bytes or 0, default=None)
    if (
        best
        and best.free_bytes
        and best.free_bytes > max(figures.need or figures.request or 0, figures.free or 0, figures.own_bytes or 0)
    ):
        text = f"Use {best}, which has {size(best.free_bytes)} free. Put this before the first use of the GPU."
        yield Remedy("free_device", text, f"memkit.limit(devices=[{best.index}])")


def _raise_limit(figures: Figures) -> Remedy:
    if figures.pool.limit_kind != "pool":
        return _reworded("raise_limit", "Shrink that one operation: use a smaller batch, input or block size.")
    budget = figures.live_facts.budget_bytes
    if not figures.total or not figures.cap:
        return _STOCK["raise_limit"]
    needed = max((figures.held or figures.cap) + (figures.request or figures.cap // 2), figures.cap) * _HEADROOM
    if budget is None:
        return _reworded("raise_limit", f"Raise the cap to {min(needed / figures.total, 1):.0%} of the device or more.")
    fraction = min(math.ceil(20 * needed * budget / figures.cap / figures.total) / 20, 1)
    split = ", or give this framework more of it with shares=" if budget > figures.cap * 1.01 else ""
    code = (
        "memkit run --fraction {:g} -- python train.py"
        if figures.live_facts.launched
        else "memkit.limit(fraction={:g})"
    )
    return Remedy("raise_limit", f"Raise the budget where you set it{split}.", code.format(fraction))


def _shrink_request(case: Case, figures: Figures) -> Iterator[Remedy]:
    batch, capacity = batch_size(case.failure), figures.total or figures.ceiling
    if figures.cap and figures.pool.limit_kind == "pool":
        capacity = figures.cap
    if case.tensor_kind != "activation" or batch == 1:
        yield from _shrink(case, figures)
        return
    times = (
        math.ceil(figures.request / capacity)
        if figures.request and capacity and figures.request < capacity << 20
        else None
    )
    if times and batch and batch >= times:
        yield _reworded("smaller_batch", f"Use a batch of {batch // times} at most, down from {batch}.")
        yield from _stock("split_batch", "check_shapes")
    elif times and not batch and times <= 8:
        yield _reworded("smaller_batch", f"Make the batch or the input at least {times} times smaller.")
        yield from _stock("check_shapes", "split_batch")
    else:
        yield from _stock("check_shapes", "smaller_batch")


def _shrink(case: Case, figures: Figures) -> Iterator[Remedy]:
    held = breakdown(case.holders)
    fixed = held.get("parameters", 0) + held.get("gradients", 0) + held.get("optimizer", 0)
    everything = sum(held.values())
    optimizer = _STOCK["lighter_optimizer"]
    if held.get("optimizer"):
        optimizer = _reworded(
            optimizer.id, f"Use an optimizer with less state, to save up to {size(held['optimizer'])}."
        )
    if figures.capacity and held.get("parameters", 0) > figures.capacity * (1 - _WORTH_SAVING):
        text = f"The weights alone take {size(held['parameters'])}, so no batch fits: shrink, quantise or shard them."
        yield _reworded("smaller_model", text)
    elif case.tensor_kind == "optimizer" or (figures.capacity and fixed > figures.capacity * (1 - _WORTH_SAVING)):
        yield from (optimizer, _STOCK["smaller_model"])
    elif case.tensor_kind != "activation":
        first = {"weight": "smaller_model", "dataset": "stream_data", "pairwise": "check_shapes"}[case.tensor_kind]
        yield from _stock(first)
    else:
        yield from _drop_holder(case, figures, everything)
        yield from _shrink_activations(case, figures, everything - held.get("activations", 0))
        if held.get("optimizer", 0) > everything * _WORTH_SAVING:
            yield optimizer


def _drop_holder(case: Case, figures: Figures, everything: int) -> Iterator[Remedy]:
    largest = next((holder for holder in case.holders if holder.tensor and holder.bytes > everything / 2), None)
    if largest and largest.category == "other":
        yield Remedy("drop_holder", f"Keep less in {largest.label}, which holds {size(largest.bytes)}.")
    elif largest and largest.category == "activations" and (figures.live_facts.forward_passes or 0) >= _MANY_PASSES:
        yield _reworded(
            "fix_leak",
            f"The graph behind {largest.label} goes through the weights about "
            f"{figures.live_facts.forward_passes:.0f} times. "
            "If those are finished steps, store plain numbers, or run them with gradients off.",
        )


def _shrink_activations(case: Case, figures: Figures, fixed: int) -> Iterator[Remedy]:
    batch = batch_size(case.failure)
    activations = [holder for holder in case.holders if holder.category == "activations"]
    scaling = sum(holder.bytes for holder in activations)
    if batch == 1:
        yield from _stock("smaller_input")
    else:
        text = f"Use a batch below {batch}, the tensor's first dimension." if batch else "Use a smaller batch."
        text += _what_would_fit(figures, batch, fixed, scaling)
        if "inference" in case.settings:
            yield Remedy("smaller_batch", f"{text} Shorter inputs and outputs help too.")
            split = "Keep the batch and its result, and let memkit run it in pieces that fit."
            yield Remedy("split_batch", split, "outputs = memkit.chunked(model)(batch)")
        else:
            yield from (_reworded("smaller_batch", text), _STOCK["split_batch"])
    tensors = [case.failure.tensor, *(holder.tensor for holder in activations)]
    if "mixed_precision" not in case.settings and not any(t and "float16" in (t.dtype or "") for t in tensors):
        saving = f"Compute in 16 bits, which would save up to {size(scaling // 2)} of activations."
        yield _reworded("mixed_precision", saving) if scaling > fixed * _WORTH_SAVING else _STOCK["mixed_precision"]
    if not {"checkpointing", "inference"} & set(case.settings):
        yield from _stock("checkpointing")


def _what_would_fit(figures: Figures, batch: int | None, fixed: int, scaling: int) -> str:
    if not scaling or not figures.capacity:
        return ""
    progress = figures.live_facts.forward_passes if (figures.live_facts.forward_passes or 0) <= 1 else None
    whole_pass = (scaling + (figures.request or 0)) / (progress or 1)
    share = (figures.capacity - fixed) / whole_pass
    if not 0.01 < share < 1 / _HEADROOM:
        return ""
    share /= _HEADROOM
    part = f"a batch of {int(batch * share)}" if batch and batch * share >= 1 else f"{share:.0%} of it"
    if progress:
        return f" The pass was about {progress:.0%} through the model, so roughly {part} would fit."
    return f" Up to this point {part} would fit; the rest of the step may need less."
