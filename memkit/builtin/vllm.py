"""vLLM: the checks that it makes as it starts, and its options for each point at which memory runs out."""

from attrs import evolve

from memkit.builtin._programs import ON_A_GPU, Account, Program, stated, stated_share, was_read_by
from memkit.model import Device, Failure, Process, Remedy
from memkit.plugins import Case, Excerpt, Format, keyword_remedy, with_allocator

_GPU = evolve(ON_A_GPU, framework="torch")
_USUAL_SEQUENCES = 256
_USUAL_SHARE = 0.9
# Above this, the context and CUDA graphs seldom fit beside it.
_LARGEST_SHARE = 0.95


def _taken_at_start(failure: Failure, excerpt: Excerpt) -> Failure:
    free, total = (round(float(excerpt.fields[name]) * (1 << 30)) for name in ("left", "of"))
    device = evolve(failure.device or Device(), total_bytes=total, free_bytes=free)
    failure = evolve(failure, device=device, processes=(Process(bytes=max(total - free, 0), own=False),))
    return with_allocator(failure, allocated_bytes=0)


def _cache(failure: Failure, excerpt: Excerpt) -> Failure:
    needed = Excerpt(fields={}, before="", text=excerpt.before[-200:]).find_all(r"\({needed} KV cache is needed")
    failure = evolve(failure, requested_bytes=needed[-1].size("needed") if needed else None)
    return with_allocator(failure, limit_kind="pool") if excerpt.size("limit") else failure


def _option(case: Case, remedy: Remedy, **options: object) -> Remedy:
    """The remedy with keywords for a program that made an ``LLM``, and with flags for anyone else."""
    in_python = keyword_remedy(remedy.id, remedy.text, LLM={name: repr(value) for name, value in options.items()})
    if case.trace.find(r"vllm/entrypoints/llm\.py|\bLLM\("):
        return in_python
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}") for name, value in options.items()]
    return evolve(in_python, code=" ".join(["vllm serve ...", *flags]))


def _more_cards(case: Case, id_: str = "more_devices") -> Remedy:
    cards = stated(case, r"tensor[_-]parallel[_-]size\W{1,3}{}") or 1
    text = "Spread the weights over more cards, or load a quantised copy of the model."
    return _option(case, Remedy(id_, text), tensor_parallel_size=2 * cards)


def _smaller_share(case: Case, reason: str) -> Remedy:
    share = stated_share(case, "gpu_memory_utilization") or _USUAL_SHARE
    remedy = Remedy("vllm_options", f"Lower vLLM's gpu_memory_utilization, {reason}.")
    return _option(case, remedy, gpu_memory_utilization=round(share * 0.85, 2))


def _at_start(case: Case) -> Account:
    device = case.failure.device or Device()
    percent = 100 * (device.free_bytes or 0) // (device.total_bytes or 1)
    remedy = Remedy("vllm_options", "Lower vLLM's gpu_memory_utilization to the part of the device that is free.")
    remedies = [_option(case, remedy, gpu_memory_utilization=percent / 100)] if percent else []
    return Account([*remedies, Remedy("make_room", "Or stop whatever else is using the device.")], "load")


def _larger_share(case: Case, remedy: Remedy) -> list[Remedy]:
    if (stated_share(case, "gpu_memory_utilization") or _USUAL_SHARE) >= _LARGEST_SHARE:
        return []
    return [_option(case, remedy, gpu_memory_utilization=_LARGEST_SHARE)]


def _without_a_cache(case: Case) -> Account:
    more = Remedy("vllm_options", "Raise vLLM's gpu_memory_utilization, or lower its max_model_len.")
    explanation = "the weights and a trial batch fill vLLM's share of it, and leave nothing for the KV cache"
    return Account([*_larger_share(case, more), _more_cards(case)], "load", "weights", explanation)


def _with_a_short_cache(case: Case) -> Account:
    fits = stated(case, r"(?:stored in KV cache \(|maximum model length is ){}")
    wanted = stated(case, r"max seq len \({}")
    shorter = Remedy("vllm_options", "Lower vLLM's max_model_len to what the KV cache can hold.")
    more = Remedy("larger_cache_share", "Raise gpu_memory_utilization, if nothing else needs the device.")
    remedies = [_option(case, shorter, max_model_len=fits) if fits else shorter, *_larger_share(case, more)]
    if not case.trace.mentions(r"kv[_-]cache[_-]dtype\W{1,3}fp8"):
        remedies.append(_option(case, Remedy("quantise_cache", "Keep the KV cache in 8 bits."), kv_cache_dtype="fp8"))
    explanation = "the KV cache has no room for one request of full length"
    if fits and wanted:
        explanation = f"one request may have {wanted:,} tokens, and the KV cache has room for {fits:,}"
    return Account(remedies, "load", "kv_cache", explanation)


def _while_running(case: Case) -> Account:
    sequences = stated(case, "with {} dummy requests") or stated(case, r"max[_-]num[_-]seqs\W{1,3}{}")
    fewer = Remedy("fewer_requests", "Lower vLLM's max_num_seqs: each sequence in a batch has its own logits.")
    fewer = _option(case, fewer, max_num_seqs=max((sequences or _USUAL_SEQUENCES) // 2, 1))
    share = _smaller_share(case, "so that the KV cache leaves more room for the work beside it")
    if was_read_by(case, "vllm-warm-up"):
        return Account([evolve(fewer, id="vllm_options"), evolve(share, id="smaller_cache_share")], "load")
    prefill = Remedy("smaller_prefill", "Read long prompts in smaller pieces.")
    return Account([share, _option(case, prefill, max_num_batched_tokens=2048), fewer], "generate")


class VllmBackend(Program):
    name = "vllm"
    module = "vllm"
    formats = (
        Format(
            name="vllm-start",
            versions="vLLM 0.9 and later",
            sample="ValueError: Free memory on device cuda:0 (5.00/80.00 GiB) on startup is less than desired GPU "
            "memory utilization (0.9, 72.00 GiB).",
            keywords="on startup is",
            pattern=r"""
                Free memory on device (?:cuda:{index} )?\((?P<left>\d{1,4}\.?\d*)/(?P<of>\d{1,4}\.?\d*) GiB\)
                \s?on startup is less
            """,
            details=r"utilization \([\d.]{1,8}, {requested}\)",
            facts=_GPU,
            refine=_taken_at_start,
        ),
        Format(
            name="vllm-cache",
            versions="vLLM",
            sample="ValueError: No available memory for the cache blocks.",
            keywords=["for the cache blocks", "than the available KV", "stored in KV"],
            pattern=r"""
                No available memory for the cache blocks|larger than the available KV cache memory(?: \({limit}\))?
                |larger than the maximum number of tokens that can be stored in KV cache
            """,
            facts=_GPU,
            refine=_cache,
        ),
        Format(
            name="vllm-warm-up",
            versions="vLLM 0.8 and later",
            sample="RuntimeError: CUDA out of memory occurred when warming up sampler with 256 dummy requests.",
            keywords="when warming",
            pattern=r"CUDA out of memory occurred when warming up",
            facts=_GPU,
        ),
    )

    def account(self, case: Case) -> Account | None:
        if not (was_read_by(case, "vllm-") or case.trace.find(r"(?:^|/)vllm/")):
            return None
        if case.failure.memory != "device":
            return Account()
        if was_read_by(case, "vllm-start"):
            return _at_start(case)
        if was_read_by(case, "vllm-cache"):
            has_none = "blocks" in (case.failure.message or "")
            return _without_a_cache(case) if has_none else _with_a_short_cache(case)
        if case.trace.find(r":wake_up:"):
            return Account([_smaller_share(case, "since it wakes up on a device that the trainer still uses")])
        if case.trace.find(r":(?:load_model|create_weights|load_weights):"):
            offload = _option(case, Remedy("offload_weights", "Keep some weights in RAM: slower."), cpu_offload_gb=8)
            explanation = "the model's weights do not fit"
            return Account([_more_cards(case, "vllm_options"), offload], "load", "weights", explanation)
        if case.trace.find(r":_?(?:allocate_kv_cache|initialize_kv_cache|init_cache_engine)"):
            share = _smaller_share(case, "since the KV cache was planned for more room than there is")
            return Account([share], "load", "kv_cache")
        if case.trace.find(r":capture_model:"):
            eager = _option(case, Remedy("no_cuda_graphs", "Or do without CUDA graphs: slower."), enforce_eager=True)
            return Account([_smaller_share(case, "since CUDA graphs need room beside its share"), eager], "load")
        return _while_running(case)


backend = VllmBackend()
