"""The remedies in PyTorch's terms."""

import re
from collections.abc import Iterator
from typing import Any

from attrs import evolve

from memkit.model import Allocator, Remedy, format_size
from memkit.plugins import Advice, Case, imported
from memkit_torch import internals, layers
from memkit_torch.spill.prospects import would_work
from memkit_torch.usage import version

# It also overrides PYTORCH_ALLOC_CONF, which counts only from 2.10, although 2.9's message names it.
_READ_BY_EVERY_VERSION = "PYTORCH_CUDA_ALLOC_CONF"
# The decorators no_grad and inference_mode leave this frame.
_WITHOUT_GRADIENTS = r"torch/(?:utils/_contextlib|autograd/grad_mode)\.py:decorate_"

SPLIT = Remedy(
    "split_batch", "Or change no setting, and let memkit split the steps that do not fit.", "memkit.protect(trainer)"
)
SPILL = Remedy(
    "spill",
    "Or change no setting and keep the result: memkit moves tensors to RAM until they are needed, which costs time.",
    "memkit.protect()  # before training starts",
)
ONLY_FOR_A_MEAN = " That is the same step only if the loss is a mean over rows."


def advise(case: Case) -> Advice:
    remedies = (*_allocator(case), *_training(case), *_situations(case), *_host(case), SPILL)
    ruled_out = (*_futile_recoveries(case), *(["fix_leak"] if _is_one_pass(case) else []))
    return Advice(remedies, tuple(_about_the_hint(case)), ruled_out)


def _is_one_pass(case: Case) -> bool:
    """Whether the largest graph belongs to the running pass, as when a recurrent net uses its weights at each tick."""
    graph = next((holder for holder in case.holders if holder.category == "activations"), None)
    if graph is None or "leak" in (case.cause, *case.also):
        return False
    name, frames = re.split(r"[.\[]", graph.name)[0], case.trace.frames
    calls = [index for index, frame in enumerate(frames) if internals.is_module_call(frame.file, frame.function)]
    if calls and name != "self" and any(name in frame.variables for frame in frames[calls[0] :]):
        return not any(name in frame.variables for frame in frames[: calls[0]]) or _carries_a_state(case, name)
    return _carries_a_state(case, name)


def _carries_a_state(case: Case, name: str) -> bool:
    """A loop of the user's own, which feeds a cell its last result and has not yet finished a step."""
    has_stepped = any(holder.category in ("gradients", "optimizer") for holder in case.holders)
    return (
        not has_stepped
        and case.trace.find(rf"\b{re.escape(name)}\b[\w, ]*=[^=].*\(.*\b{re.escape(name)}\b") is not None
    )


def _futile_recoveries(case: Case) -> Iterator[str]:
    if not would_work(case):
        yield "spill"
        model = case.workload.model or _outermost_module(case)
        if model is not None and (layers.mixing_layer(model) or _is_sharded(model)):
            yield "split_batch"
    elif not case.trace.find(r"transformers/trainer\.py:"):  # a step of the user's own may be anything
        yield "split_batch"


def _is_sharded(model: Any) -> bool:
    """Ranks that split a step differently would hang. FSDP2 makes a subclass for each module that it shards."""
    return type(model).__name__.startswith("FSDP")


def _outermost_module(case: Case) -> Any:
    calls = (frame for frame in case.trace.frames if internals.is_module_call(frame.file, frame.function))
    return next((frame.variables.get("self") for frame in calls), None)


def _about_the_hint(case: Case) -> Iterator[str]:
    pool = case.failure.allocator
    if pool is None or not pool.hinted or pool.unused_bytes is None or "fragmentation" in (case.cause, *case.also):
        return
    cached, hint = f"({format_size(pool.unused_bytes)} is cached)", "the allocator setting in PyTorch's hint"
    if case.missing_bytes or case.fitting_batch is not None or case.situation not in (None, "activations"):
        yield f"Fragmentation is not the cause {cached}, so {hint} will not cure it."
    else:
        yield f"Fragmentation is slight {cached}, so {hint} will not help unless the whole step very nearly fits."


def _allocator(case: Case) -> Iterator[Remedy]:
    pool = case.failure.allocator or Allocator()
    yield from _against_fragments(case, pool)
    if case.failure.format == "torch-mps" and case.cause == "working_set":
        text = (
            "Lift PyTorch's ceiling, or use a smaller batch or resolution. Without the ceiling the Mac swaps, and may "
            "stop responding if the job needs far more than its RAM."
        )
        # Training that swaps is too slow to finish, so there a smaller step comes first.
        remedy = Remedy("lift_ceiling", text, "export PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0")
        yield evolve(remedy, id="larger_share") if case.failure.phase == "train" or case.situation else remedy
    if pool.limit_kind == "pool" and not pool.capped_by_memkit:
        text = "Raise the fraction given to set_per_process_memory_fraction or memkit.limit: the device has room."
        yield Remedy("raise_limit", text)


def _against_fragments(case: Case, pool: Allocator) -> Iterator[Remedy]:
    can_expand = "expandable_segments" in pool.supports and _has_virtual_memory(case, pool)
    variable = pool.variable or _READ_BY_EVERY_VERSION
    if variable == "PYTORCH_ALLOC_CONF" and case.trace.is_live and version() < (2, 10):
        variable = _READ_BY_EVERY_VERSION
    if "expandable_segments" in pool.settings and _has_virtual_memory(case, pool):
        return
    if can_expand:
        text = "Let the pool grow in place. Set this before Python starts, beside any options already in it."
        if variable != _READ_BY_EVERY_VERSION and not case.trace.is_live:
            text += f" On PyTorch 2.9, name it {_READ_BY_EVERY_VERSION}."
        yield Remedy("defragment", text, f"export {variable}=expandable_segments:True")
    elif pool.supports and not case.trace.number("max_split_size_mb"):
        text = "Stop the allocator from splitting large blocks. Set this before Python starts."
        yield Remedy("defragment", text, f"export {variable}=max_split_size_mb:128")


def _has_virtual_memory(case: Case, pool: Allocator) -> bool:
    """Expandable segments do nothing on Windows, or on ROCm before 7. A message does not tell ROCm's version."""
    if case.trace.system == "windows":
        return False
    if case.trace.is_live and (rocm := imported("torch").version.hip):
        return int(rocm.partition(".")[0]) >= 7
    return not (case.failure.message or "").startswith("HIP")


def _training(case: Case) -> Iterator[Remedy]:
    pool = case.failure.allocator or Allocator()
    # torch.autocast came with 1.10, the first version whose message has a hint.
    if pool.name or pool.supports:
        yield _mixed_precision(case)
    if "expandable_segments" in pool.supports:
        text = "Recompute activations in the backward pass: in your forward, call each large block like this."
        yield Remedy("checkpointing", text, "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)")
    yield Remedy("lighter_optimizer", "", "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)")
    yield Remedy("stream_data", "", "loader = torch.utils.data.DataLoader(dataset, batch_size=256)")
    yield Remedy("fix_leak", "", "losses.append(loss.item())")
    yield Remedy("spread_ranks", "", 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))')


def _situations(case: Case) -> Iterator[Remedy]:
    yield Remedy("no_gradients", "", "with torch.no_grad(): outputs = model(batch)")
    if not case.trace.find(_WITHOUT_GRADIENTS):
        text = (
            "Turn gradients off, if nothing is trained here. If they are off already, use a smaller batch, a lower "
            "resolution or shorter sequences."
        )
        yield Remedy("check_gradients", text, "with torch.no_grad(): outputs = model(batch)")
    yield Remedy("fused_attention", *_fused_attention(case))
    if case.situation == "pairwise":
        text = (
            "Compute the distances with torch.cdist for a block of rows at a time, and keep only what you need of each."
        )
        code = "nearest = torch.cat([torch.cdist(rows, y).argmin(1) for rows in x.split(1024)])"
        yield Remedy("check_shapes", text, code)
    if case.failure.phase == "load":
        text = "torch.load puts all of a checkpoint on the GPU if it was saved or is mapped there. Load onto the CPU."
        yield Remedy("checkpoint_on_host", text, 'checkpoint = torch.load(path, map_location="cpu")')


def _fused_attention(case: Case) -> tuple[str, str | None]:
    if case.trace.mentions("scaled_dot_product_attention"):
        text = (
            "scaled_dot_product_attention fell back on the full score matrix. Its fused kernels need a type that the "
            "card supports (float16 before Ampere, not bfloat16) and four-dimensional inputs. Or lower the resolution."
        )
        return text, None
    return "", "outputs = torch.nn.functional.scaled_dot_product_attention(query, key, value)"


def _mixed_precision(case: Case) -> Remedy:
    device = case.failure.device
    kind = device.kind if device and device.kind and device.kind != "gpu" else "cuda"
    if case.failure.phase not in ("train", None):
        return Remedy("mixed_precision", "", f'with torch.autocast("{kind}"): outputs = model(batch)')
    if has_bfloat16(case) is False:
        code = (
            'scaler = torch.amp.GradScaler("cuda")  # once, before the loop\n'
            'with torch.autocast("cuda", torch.float16): loss = loss_function(batch)\n'
            "scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()"
        )
        return Remedy("mixed_precision", "", code)
    # bfloat16 has float32's range, so its gradients need no loss scaling.
    return Remedy("mixed_precision", "", f'with torch.autocast("{kind}", torch.bfloat16): loss = loss_function(batch)')


def has_bfloat16(case: Case) -> bool | None:
    """Whether the card computes in bfloat16 itself, as NVIDIA's do from Ampere on. ``None``: it cannot be asked."""
    cuda = imported("torch").cuda if case.trace.is_live else None
    if cuda is None or not cuda.is_initialized():
        return None
    return bool(cuda.get_device_capability(case.failure.device.index if case.failure.device else None)[0] >= 8)


def _host(case: Case) -> Iterator[Remedy]:
    loader = "loader = torch.utils.data.DataLoader(dataset, {})"
    yield Remedy("less_pinned", "Stop pinning batches, or prefetch fewer.", loader.format("pin_memory=False"))
    if case.failure.format == "torch-windows-mapping":
        text = "Enlarge the Windows paging file, or lower num_workers: each DataLoader worker loads PyTorch again."
        yield Remedy("paging_file", text)
    if case.failure.format == "torch-mapping-limit":
        text = (
            "Each tensor from a DataLoader worker is a mapping, and Linux allows about 65,000. Keep a .clone() of "
            "what you store, use num_workers=0, or raise the limit."
        )
        yield Remedy("more_mappings", text, "sudo sysctl vm.max_map_count=1048576")
    if case.failure.format == "torch-worker-killed":
        text = "Use fewer DataLoader workers: each grows its own copy of the data set's Python objects."
        yield Remedy("fewer_loader_workers", text, loader.format("num_workers=0"))
        yield Remedy("fewer_workers", "Run fewer ranks on each machine.")
    else:
        yield Remedy("fewer_workers", "", loader.format("num_workers=0"))


def in_pieces(batch: int, rows: int, pieces: int) -> str:
    text = f"Run the batch of {batch} as {pieces} pieces of {rows}, which fit."
    return text if rows * pieces == batch else f"{text} That makes it {rows * pieces}."
