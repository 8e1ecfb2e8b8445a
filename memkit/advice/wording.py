"""Puts a case's figures into the catalogue's remedies."""

import json
import math
from collections.abc import Callable

from attrs import evolve

from memkit.advice import phases, signs
from memkit.advice.catalogue import ANY_JOB, Entry
from memkit.causes.figures import Figures
from memkit.machine import context
from memkit.model import Remedy
from memkit.model import format_size as size
from memkit.model._diagnosis import breakdown
from memkit.model._sizes import GIB
from memkit.plugins import AppliesLimits, Case
from memkit.registry.asking import capable

# Room for the part of the step that had not yet run.
_HEADROOM = 1.1
# The share of the device that a pool gives up to the libraries.
_LIBRARIES_SHARE = 0.1
# The share of the pool for one block of a pairwise result, which later operations copy.
_BLOCK_SHARE = 0.1
SEARCH_BY_HAND = " To find the largest that fits, put one step in a function run_one_step(batch_size)."


def worded(entry: Entry, case: Case, figures: Figures) -> Remedy:
    remedy = Remedy(entry.id, entry.text or "", entry.code)
    return _WORDINGS[entry.id](remedy, case, figures) if entry.id in _WORDINGS else remedy


def _smaller_batch(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    batch, fitting, times = signs.rows(case), case.fitting_batch, signs.times_too_large(figures)
    if batch and fitting:
        text = f"Use a batch of {fitting}, down from {batch}: roughly {fitting / batch:.0%} of it fits the whole step."
        return evolve(remedy, text=text, code=f"batch_size = {fitting}")
    if times and signs.batch_explains_the_request(case, figures):
        text = f"Make the batch or the input at least {times} times smaller; the rest of the step may need more."
    elif case.workload.batch_size:
        text = f"Use a batch below {batch}."
    elif batch:
        text = f"Use a batch below {batch}, the tensor's first dimension."
    elif case.trace.is_live:
        text = remedy.text
    else:
        text = "Use a smaller batch, or smaller inputs: a lower resolution, or shorter sequences."
    if case.failure.phase == "generate":
        text += " Shorter inputs and outputs help too." if batch or case.trace.is_live else ""
    if case.cause == "outside_allocator" and signs.pool_is_unknown(case, figures):
        text += " Stop any other process that holds the device."
    if signs.graphs_pile_up(case, figures):
        text += " If the model is unrolled over time, fewer ticks help as much."
    if phases.is_unknown(case) and not batch and case.cause in ("working_set", "oversized_request"):
        text += " If it failed as a model was loading, use a smaller model or a quantised one instead."
    if not case.trace.is_live or case.failure.libraries:
        return evolve(remedy, text=text)
    text += SEARCH_BY_HAND
    return evolve(remedy, text=text, code="batch_size = memkit.find_batch_size(run_one_step)")


def _check_device(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    if not signs.has_a_context(case, figures) or case.situation == "checkpoint":
        return remedy
    smaller = "model" if case.situation in ("weights", "optimizer_state") else "batch or model"
    return evolve(remedy, text=f"{remedy.text} If the job has it to itself, use a smaller {smaller}.")


def _spread_ranks(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    if figures.live_facts.beside_own_ranks:
        return evolve(remedy, text="Those are this job's own ranks. Give each its own card before it uses one.")
    if case.cause == "outside_allocator":
        return evolve(remedy, text="This rank failed on the first card. Give each rank its own before it uses one.")
    return remedy


def _less_host_data(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    if (figures.request or 0) > GIB:
        return remedy
    # The job may be only a little above what there is.
    return evolve(remedy, text=f"{remedy.text} If it needs all that it holds, give it more RAM or swap.")


def _smaller_model(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    if case.cause != "host_memory":
        return remedy
    return evolve(remedy, text="The weights pass through RAM: use a smaller model, or add RAM or swap for the load.")


def _checkpoint_on_host(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    if case.failure.phase != "save":
        return remedy
    return evolve(remedy, text="Move the model to the CPU before it is merged or saved, or do that in a new process.")


def _split_batch(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    if signs.may_be_training(case, figures):
        hint = "" if case.failure.phase else " For inference, use memkit.chunked."
        return evolve(remedy, text=remedy.text + hint)
    call = "model.generate" if case.failure.phase == "generate" else "model"
    return evolve(remedy, code=f"outputs = memkit.chunked({call})(batch)")


def _smaller_input(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    if not signs.one_row_is_too_much(case, figures):
        return evolve(remedy, text="Shorten the sequences, or lower the resolution.")
    if figures.request and figures.capacity and figures.request > figures.capacity:
        times = math.ceil(figures.request / figures.capacity)
        return evolve(remedy, text=f"{remedy.text} This one tensor must become at least {times} times smaller.")
    return remedy


def _check_shapes(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    shape = case.failure.tensor.shape if case.failure.tensor else None
    if case.situation != "pairwise":
        text = (
            "Check the shapes: a size like this often comes from an unintended broadcast, such as (N,) with (N, 1). If "
            "they are right, work in chunks, or on much smaller inputs: a lower resolution, or shorter sequences."
        )
        return evolve(remedy, text=text)
    if not (shape and figures.request and figures.capacity):
        return remedy
    row = figures.request // shape[0]
    rows = min(int(figures.capacity * _BLOCK_SHARE) // row, shape[0] // 2)
    return evolve(remedy, text=f"{remedy.text} {rows:,} rows take {size(rows * row)}.") if rows else remedy


def _mixed_precision(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    held = breakdown(case.holders)
    if held.get("activations", 0) <= sum(held.values()) * signs.WORTH_SAVING:
        return remedy
    saving = size(held["activations"] // 2)
    return evolve(remedy, text=f"Compute in 16 bits, which would save up to {saving} of activations.")


def _lighter_optimizer(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    footprint = case.workload.footprint
    state = footprint.optimizer_bytes if footprint else breakdown(case.holders).get("optimizer")
    return evolve(remedy, text=f"Use an optimizer with less state, to save up to {size(state)}.") if state else remedy


def _drop_holder(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    holder = signs.main_holder(case)
    return evolve(remedy, text=f"Keep less in {holder.label}, which holds {size(holder.bytes)}.") if holder else remedy


def _fix_leak(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    growth, holder = figures.live_facts.growth, signs.main_holder(case)
    if "leak" in (case.cause, *case.also) and growth and growth.holders:
        return evolve(remedy, text=remedy.text.replace("tensors:", f"tensors in {growth.holders[0].name}:"))
    if not holder or not signs.graphs_pile_up(case, figures):
        return remedy
    text = (
        f"The graph behind {holder.label} goes through the weights about {figures.live_facts.forward_passes:.0f} "
        "times. If those are finished steps, store plain numbers, or run them with gradients off."
    )
    return evolve(remedy, text=text)


def _release_memory(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    holder = next((holder for holder in case.holders if holder.left_by), None)
    if holder and holder.left_by == "error":
        text = (
            "An exception keeps every frame of its run alive. Keep str(error) instead, and start again outside the "
            "except block. Or call this before the next run."
        )
        return evolve(remedy, text=text)
    name = f" in {holder.label}" if holder else ""
    return evolve(remedy, text=f"If you are done with the earlier model{name}, delete it, and then call this.")


def _free_device(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    if not (best := signs.roomier_device(figures)):
        return remedy
    text = f"Use {best}, which has {size(best.free_bytes or 0)} free. Put this before the first use of the GPU."
    return evolve(remedy, text=text, code=f"memkit.limit(devices=[{best.index}])")


def _wait_for_room(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    needed = signs.needed_bytes(case, figures)
    if not needed or not figures.total:
        return remedy
    gibibytes = math.ceil(needed * _HEADROOM / GIB)
    if gibibytes * GIB > figures.total - context.LARGE:
        return remedy
    text = f"Let memkit wait until a card has room. The job needed {size(needed)} so far; ask for more if it grows."
    return evolve(remedy, text=text, code=f"memkit run --max-memory {gibibytes}GiB --devices auto --wait {ANY_JOB}")


def _share_process(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    """Name the frameworks, since they have just been seen to need the GPU."""
    seen = {case.failure.framework, *figures.live_facts.neighbours}
    shares = {plugin.name: 1 for plugin in capable(AppliesLimits.apply_share) if plugin.name in seen}
    if len(shares) < 2:
        return remedy
    text = "Give the frameworks one budget before either starts. The weights split it, and 0 keeps one off the GPU."
    return evolve(remedy, text=text, code=f"memkit.limit(fraction=0.9, shares={json.dumps(shares)})")


def _fraction_for(pools: float, total: int) -> float:
    """A fraction counts the CUDA context too."""
    return (pools + context.presumed()) / total


def _limit_code(fraction: float, figures: Figures) -> str:
    if figures.live_facts.launched:
        return f"memkit run --fraction {fraction:g} {ANY_JOB}"
    return f"memkit.limit(fraction={fraction:g})"


def _leave_room(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    """The cap must lie below the pool that failed, which a framework's own ceiling may already have kept small."""
    if not figures.total or not figures.held:
        return remedy
    fraction = math.floor(20 * (_fraction_for(figures.held, figures.total) - _LIBRARIES_SHARE)) / 20
    return evolve(remedy, code=_limit_code(fraction, figures)) if fraction > 0 else remedy


def _raise_limit(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    if signs.only_the_ceiling_stops_it(case, figures):
        return _raise_ceiling(remedy, case, figures)
    if figures.pool.limit_kind != "pool":
        below = f" below {size(figures.cap)}" if figures.cap else ""
        text = f"Shrink that one operation{below}: use a smaller batch or a lower resolution, or work in slices."
        return evolve(remedy, text=text)
    if not figures.total or not figures.cap:
        return remedy
    so_far = (figures.held or figures.cap) + (figures.request or figures.cap // 2)
    needed = max(so_far, signs.needed_bytes(case, figures) or 0, figures.cap) * _HEADROOM
    budget = figures.live_facts.budget_bytes
    if budget is None:
        return evolve(remedy, text=f"Raise the cap to {min(needed / figures.total, 1):.0%} of the device or more.")
    fraction = min(math.ceil(20 * _fraction_for(needed * budget / figures.cap, figures.total)) / 20, 1)
    split = ", or give this framework more of it with shares=" if budget > figures.cap * 1.01 else ""
    return evolve(remedy, text=f"Raise the budget where you set it{split}.", code=_limit_code(fraction, figures))


def _raise_ceiling(remedy: Remedy, case: Case, figures: Figures) -> Remedy:
    needed, room = signs.needed_bytes(case, figures) or 0, signs.room_beyond_the_ceiling(figures)
    fraction = min(math.floor(100 * _fraction_for(room, figures.total or room)) / 100, 0.99)
    text = (
        f"The framework stops at {size(figures.ceiling or 0)} by default, and the job needs at least {size(needed)}, "
        "which the device has. Allow it more, before the first use of the GPU."
    )
    return evolve(remedy, text=text, code=_limit_code(fraction, figures))


_WORDINGS: dict[str, Callable[[Remedy, Case, Figures], Remedy]] = {
    "smaller_batch": _smaller_batch,
    "check_device": _check_device,
    "spread_ranks": _spread_ranks,
    "less_host_data": _less_host_data,
    "smaller_model": _smaller_model,
    "checkpoint_on_host": _checkpoint_on_host,
    "split_batch": _split_batch,
    "smaller_input": _smaller_input,
    "check_shapes": _check_shapes,
    "mixed_precision": _mixed_precision,
    "lighter_optimizer": _lighter_optimizer,
    "drop_holder": _drop_holder,
    "fix_leak": _fix_leak,
    "release_memory": _release_memory,
    "free_device": _free_device,
    "wait_for_room": _wait_for_room,
    "share_process": _share_process,
    "leave_room": _leave_room,
    "raise_limit": _raise_limit,
}
