"""The checks that vLLM makes as it starts."""

from attrs import evolve

from memkit.model import Allocator, Device, Failure, Process, Remedy
from memkit.plugins import Advice, Case, Excerpt, Format, with_allocator

_GPU = Failure(framework="torch", memory="device", device=Device(kind="gpu"))
_SERVING = evolve(_GPU, allocator=Allocator(settings=("inference",)))
_CURES = {
    "vllm-start": "Lower vLLM's gpu_memory_utilization to the part of the device that is free.",
    "vllm-cache": "Raise vLLM's gpu_memory_utilization, or lower its max_model_len.",
    "vllm-warm-up": "Lower vLLM's max_num_seqs, or its gpu_memory_utilization.",
}


def _taken_at_start(failure: Failure, excerpt: Excerpt) -> Failure:
    free, total = (round(float(excerpt.fields[name]) * (1 << 30)) for name in ("left", "of"))
    device = evolve(failure.device or Device(), total_bytes=total, free_bytes=free)
    failure = evolve(failure, device=device, processes=(Process(bytes=max(total - free, 0), own=False),))
    return with_allocator(failure, allocated_bytes=0)


def _cache(failure: Failure, excerpt: Excerpt) -> Failure:
    needed = Excerpt(fields={}, before="", text=excerpt.before[-200:]).find_all(r"\({needed} KV cache is needed")
    failure = evolve(failure, requested_bytes=needed[-1].size("needed") if needed else None)
    return with_allocator(failure, limit_kind="allocation") if excerpt.size("limit") else failure


class VllmBackend:
    name = "vllm"
    module = "vllm"
    contract = 1
    formats = (
        Format(
            name="vllm-start",
            versions="vLLM 0.9 and later",
            sample="ValueError: Free memory on device cuda:0 (5.00/80.00 GiB) on startup is less than desired",
            keywords="on startup is",
            pattern=r"""
                Free memory on device (?:cuda:{index} )?\((?P<left>\d{1,4}\.?\d*)/(?P<of>\d{1,4}\.?\d*) GiB\)
                \s?on startup is less
            """,
            details=r"utilization \([\d.]{1,8}, {requested}\)",
            facts=_SERVING,
            refine=_taken_at_start,
        ),
        Format(
            name="vllm-cache",
            versions="vLLM",
            sample="ValueError: No available memory for the cache blocks.",
            keywords=["cache blocks", "KV cache"],
            pattern=r"""
                No available memory for the cache blocks|larger than the available KV cache memory(?: \({limit}\))?
                |larger than the maximum number of tokens that can be stored in KV cache
            """,
            facts=_SERVING,
            refine=_cache,
        ),
        Format(
            name="vllm-warm-up",
            versions="vLLM 0.8 and later",
            sample="RuntimeError: CUDA out of memory occurred when warming up sampler with 256 dummy requests.",
            keywords="of memory",
            pattern=r"CUDA out of memory occurred when warming up",
            facts=_SERVING,
        ),
    )

    def advise(self, case: Case) -> Advice:
        cure = _CURES.get(case.failure.format or "") or _CURES["vllm-warm-up"]
        return Advice((Remedy("vllm_options", cure),))


backend = VllmBackend()
