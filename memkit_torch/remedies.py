"""The remedies in PyTorch's terms."""

from collections.abc import Iterator

from memkit.model import Remedy, format_size
from memkit.plugins import Advice, Case


def advise(case: Case) -> Advice:
    return Advice((*_allocator(case), *_training(case), *_host(case)), tuple(_about_the_hint(case)))


def _about_the_hint(case: Case) -> Iterator[str]:
    pool = case.failure.allocator
    if "hint" not in case.settings or "fragmentation" in (case.cause, *case.also):
        return
    if pool is None or pool.unused_bytes is None:
        return
    cached, hint = f"({format_size(pool.unused_bytes)} is cached)", "the allocator setting in PyTorch's hint"
    if case.missing_bytes:
        yield f"Fragmentation is not the cause {cached}, so {hint} will not cure it."
    else:
        yield f"Fragmentation is slight {cached}, so {hint} will not help unless the whole step very nearly fits."


def _allocator(case: Case) -> Iterator[Remedy]:
    settings = case.settings
    variable = next((name for name in settings if name.startswith("PYTORCH_")), "PYTORCH_CUDA_ALLOC_CONF")
    if "expandable_segments" in settings:
        pass
    elif "has_expandable_segments" in settings:
        text = "Let the pool grow in place. Set this before Python starts, beside any options already in it."
        yield Remedy("defragment", text, f"export {variable}=expandable_segments:True")
    elif "has_max_split_size" in settings:
        text = "Stop the allocator from splitting large blocks. Set this before Python starts."
        yield Remedy("defragment", text, f"export {variable}=max_split_size_mb:128")
    pool = case.failure.allocator
    if pool and pool.limit_kind == "pool" and "memkit" not in settings:
        text = "Raise the fraction given to set_per_process_memory_fraction or memkit.limit: the device has room."
        yield Remedy("raise_limit", text)


def _training(case: Case) -> Iterator[Remedy]:
    pool, device = case.failure.allocator, case.failure.device
    kind = device.kind if device and device.kind and device.kind != "gpu" else "cuda"
    # torch.autocast came with 1.10, the first version whose message has a hint.
    is_recent = pool is not None and (pool.name is not None or any(name.startswith("has_") for name in case.settings))
    if is_recent:
        yield Remedy("mixed_precision", "", f'with torch.autocast("{kind}"): loss = loss_function(batch)')
        code = "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)"
        yield Remedy("checkpointing", "", code if "has_expandable_segments" in case.settings else None)
    yield Remedy("lighter_optimizer", "", "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)")
    yield Remedy("stream_data", "", "loader = torch.utils.data.DataLoader(dataset, batch_size=256)")
    yield Remedy("fix_leak", "", "losses.append(loss.item())")
    yield Remedy("spread_ranks", "", 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))')


def _host(case: Case) -> Iterator[Remedy]:
    loader = "loader = torch.utils.data.DataLoader(dataset, {})"
    yield Remedy("less_pinned", "Stop pinning batches, or prefetch fewer.", loader.format("pin_memory=False"))
    if case.failure.format == "torch-windows-mapping":
        yield Remedy("paging_file", "Enlarge the Windows paging file, or use fewer DataLoader workers.")
    if case.failure.format == "torch-worker-killed":
        text = "Use fewer DataLoader workers: each grows its own copy of the data set's Python objects."
        yield Remedy("fewer_loader_workers", text, loader.format("num_workers=0"))
        yield Remedy("fewer_workers", "Run fewer ranks on each machine.")
    else:
        yield Remedy("fewer_workers", "", loader.format("num_workers=0"))
