"""NVIDIA's Triton Inference Server: its own pools, beside those of the frameworks that it hosts."""

from attrs import evolve

from memkit.builtin._programs import ON_A_GPU, Account, Program, was_read_by
from memkit.model import Allocator, Failure, Remedy
from memkit.plugins import Case, Format

_FOR_A_SHORT_CACHE = (
    Remedy(
        "larger_cache_share", "Raise kv_cache_free_gpu_mem_fraction, and max_tokens_in_paged_kv_cache if it is set."
    ),
    Remedy("context_length", "Build the engine for shorter sequences."),
)


class TritonServerBackend(Program):
    name = "triton-server"
    formats = (
        Format(
            name="triton-shared-memory",
            versions="Triton Inference Server's Python backend",
            sample="Failed to increase the shared memory pool size for key 'region_2' to 67108864 bytes.",
            keywords=["shared memory pool size", "initialize shared memory"],
            pattern=r"""
                (?:Failed to increase the shared memory pool size for|Unable to initialize shared memory) key
                \s?'[^']{1,200}' to (?:requested size \()?{requested}
            """,
            facts=Failure(memory="shared"),
        ),
        Format(
            name="triton-cuda-pool",
            versions="Triton Inference Server",
            sample="Failed to allocate CUDA memory with byte size 78643200 on GPU 0: CNMEM_STATUS_OUT_OF_MEMORY",
            keywords="CNMEM_STATUS",
            pattern=r"allocate CUDA memory with byte size {requested} on GPU {index}: CNMEM_STATUS_OUT_OF_MEMORY",
            facts=evolve(ON_A_GPU, allocator=Allocator(limit_kind="pool")),
        ),
        Format(
            name="tensorrt-llm-cache",
            versions="TensorRT-LLM, under Triton or by itself",
            sample="maxTokensInPagedKvCache (128) must be large enough to process at least 1 sequence",
            keywords="maxTokensInPagedKvCache",
            pattern=r"maxTokensInPagedKvCache(?: \(\d{1,12}\))? must be large enough",
            facts=ON_A_GPU,
        ),
    )

    def account(self, case: Case) -> Account | None:
        if was_read_by(case, "tensorrt-llm-"):
            return Account(_FOR_A_SHORT_CACHE, "load", "kv_cache", "the KV cache has no room for one whole sequence")
        if not was_read_by(case, "triton-"):
            return None
        if not (device := case.failure.device):
            return Account(phase="predict")
        # Several requests are in the pool at once.
        flag = f"--cuda-memory-pool-byte-size {device.index or 0}:{4 * (case.failure.requested_bytes or 1 << 28)}"
        return Account([Remedy("larger_pool", "Enlarge the server's pool for inputs and outputs.", flag)], "predict")


backend = TritonServerBackend()
