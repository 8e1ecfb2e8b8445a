"""llama.cpp, and the ggml library beneath it, which allocates a few large buffers as a model loads."""

import re
from typing import Literal

from attrs import evolve

from memkit.builtin._programs import ON_A_GPU, Account, Program, stated, was_read_by
from memkit.model import Device, Failure, Remedy, format_size
from memkit.plugins import Case, Excerpt, Format, with_allocator

Buffer = Literal["weights", "kv_cache", "compute"]

_GGML = Failure(framework="ggml")
_GPU = evolve(ON_A_GPU, framework="ggml")
_HOST = evolve(_GGML, memory="host")
_SIGNS: dict[Buffer, str] = {
    "kv_cache": r"buffer\s?for\s?(?:kv|rs)\s?cache|kv_cache_init\(\)\s?failed",
    "compute": r"to\s?allocate\s?compute|gallocr_reserve|in\s?function\s?alloc",
    "weights": r"error\s?loading\s?model|unable\s?to\s?allocate\s?\w+\s?buffer",
}
# Long enough for most chats, and a small part of what recent models allow.
_MODEST_CONTEXT = 8192
# Below every default, for a log that does not state its context.
_SHORT_CONTEXT = 2048
_USUAL_MICRO_BATCH = 512

SMALLER_WEIGHTS = Remedy("smaller_weights", "Use a smaller quantisation, such as Q4_K_M, or a smaller model.")
_CACHE = Remedy(
    "quantise_cache",
    "Keep the KV cache in 8 bits. Its V half needs flash attention.",
    "--cache-type-k q8_0 --cache-type-v q8_0",
)


def _placed(failure: Failure, excerpt: Excerpt) -> Failure:
    """A buffer's name tells where it is: CPU, CUDA_Host, CUDA0, Vulkan1."""
    name = excerpt.fields.get("buffer", "")
    if name.endswith("_Host"):
        return evolve(failure, memory="pinned")
    if name.upper().startswith("CPU"):
        return evolve(failure, memory="host")
    if card := re.fullmatch(r"[A-Za-z]+(\d{1,3})", name):
        return evolve(failure, memory="device", device=Device(kind="gpu", index=int(card[1])))
    return failure


def _with_vulkans_limit(failure: Failure, excerpt: Excerpt) -> Failure:
    """A driver refuses a buffer above some size, often 4 GiB, however much is free."""
    is_too_large = excerpt.find_all("buffer size exceeds device (?:memory allocation|buffer size) limit")
    return with_allocator(failure, limit_kind="allocation") if is_too_large else failure


def is_ggmls(case: Case) -> bool:
    return case.failure.framework == "ggml" or case.trace.mentions(r"ggml[-_]cuda|llama_(?:model_load|context|new_)")


def is_ollamas(case: Case) -> bool:
    return case.trace.mentions(r"\b[Oo]llama\b|llama\s?runner\s?process|requires\s?more\s?system")


def failed_buffer(case: Case) -> Buffer | None:
    return next((buffer for buffer, sign in _SIGNS.items() if case.trace.mentions(sign)), None)


def shorter_context(case: Case) -> int:
    tokens = stated(case, r"n_ctx = {}")
    return min(tokens // 2, _MODEST_CONTEXT) if tokens else _SHORT_CONTEXT


def fewer_layers(case: Case, text: str, option: str) -> Remedy:
    """With a line to paste, if the log tells how many layers there were."""
    layers = stated(case, "offload(?:ed|ing) {}(?:/| repeating)") or stated(case, r"\bn_layer = {}")
    return Remedy("fewer_gpu_layers", text, f"{option} {layers * 2 // 3}" if layers else None)


def explained(case: Case, remedies: list[Remedy]) -> Account:
    """The account of the buffer that failed."""
    buffer, request = failed_buffer(case), case.failure.requested_bytes
    size = f" of {format_size(request)}" if request else ""
    if buffer == "weights":
        return Account(remedies, "load", "weights", f"there is no room for a buffer{size} for the model's weights")
    if buffer == "kv_cache":
        tokens = stated(case, r"n_ctx = {}")
        context = f", for a context of {tokens:,} tokens" if tokens else ""
        return Account(remedies, "load", "kv_cache", f"there is no room for a KV cache{size}{context}")
    return Account(remedies)


class LlamaCppBackend(Program):
    name = "llama.cpp"
    formats = (
        Format(
            name="ggml-device",
            versions="llama.cpp and Ollama, on CUDA and ROCm",
            sample="ggml_backend_cuda_buffer_type_alloc_buffer: allocating 4096.00 MiB on device 0: cudaMalloc failed: "
            "out of memory",
            keywords="Malloc failed",
            pattern=r"allocating {requested} on device {index}: (?:cuda|hip)Malloc failed: out of memory",
            facts=_GPU,
        ),
        Format(
            name="ggml-vulkan",
            versions="llama.cpp, on Vulkan",
            sample="ggml_vulkan: Device memory allocation of size 4294967296 failed.",
            keywords="allocation of size",
            pattern=r"Device memory allocation of size {requested} failed",
            facts=_GPU,
            refine=_with_vulkans_limit,
        ),
        Format(
            name="ggml-host",
            versions="llama.cpp and Ollama",
            sample="ggml_backend_cpu_buffer_type_alloc_buffer: failed to allocate buffer of size 4294967296",
            keywords=["cpu_buffer_type_alloc", "ggml_aligned_malloc"],
            pattern=r"""
                cpu_buffer_type_alloc_buffer: failed to allocate buffer of size {requested}
                |ggml_aligned_malloc: insufficient memory \(attempted to allocate {requested}
            """,
            facts=_HOST,
        ),
        Format(
            name="ggml-buffer",
            versions="llama.cpp and Ollama",
            sample="alloc_tensor_range: failed to allocate CUDA0 buffer of size 4294967296",
            keywords=["ailed to allocate", "unable to allocate"],
            pattern=r"""
                (?:failed|unable) to allocate (?P<buffer>(?:CPU|CUDA|ROCm|Vulkan|SYCL|Metal|MTL)\w{0,20}?|backend)
                \s?buffer(?: of size {requested})?
                |failed to allocate (?:buffer for (?:kv|rs) cache|compute (?:pp |tg )?buffers)
            """,
            facts=_GGML,
            refine=_placed,
        ),
        Format(
            name="ggml-cuda-call",
            versions="llama.cpp and Ollama, on CUDA and ROCm",
            sample="CUDA error: out of memory\ncurrent device: 0, in function alloc at ggml-cuda.cu:353",
            keywords="current device",
            pattern=r"(?:CUDA|ROCm) error: out of memory[\s\S]{0,100}?current device: {index}",
            facts=_GPU,
        ),
        Format(
            name="lm-studio-guardrail",
            versions="LM Studio, which refuses a model that it expects not to fit",
            sample="Model loading was stopped due to insufficient system resources. This model requires approximately "
            "22.00 GB of memory",
            keywords=["loading was stopped", "overload your system", "enough resources to"],
            pattern=r"""
                loading was stopped due to insufficient system resources
                |requires approximately {requested} of memory, and continuing to load it would likely overload
                |[Nn]ot enough resources to (?:load the|run) model with the current settings
            """,
            details=r"requires approximately {requested}",
            facts=Failure(memory="host", certain=False),  # its estimate is often too high
        ),
        Format(
            name="ggml-pinned",
            role="warning",
            versions="llama.cpp and Ollama, which go on with ordinary RAM",
            sample="ggml_cuda_host_malloc: failed to allocate 4096.00 MiB of pinned memory: out of memory",
            keywords="pinned memory",
            pattern=r"""
                failed to allocate {requested} of pinned memory: out of memory
                |ggml_vulkan: Failed to allocate pinned memory(?:[\s\S]{0,80}?ErrorOutOf\w{4,6}Memory)?
            """,
        ),
    )

    def account(self, case: Case) -> Account | None:
        if was_read_by(case, "lm-studio-"):
            context = Remedy("context_length", "Lower the context length in the model's settings.")
            return Account([SMALLER_WEIGHTS, context], "load", "weights", "LM Studio expects the model not to fit")
        if not is_ggmls(case) or is_ollamas(case):
            return None
        context = Remedy("context_length", "Allow a shorter context.", f"--ctx-size {shorter_context(case)}")
        rows = max((stated(case, "n_ubatch = {}") or _USUAL_MICRO_BATCH) // 4, 1)
        batch = Remedy("smaller_prefill", "Read prompts in smaller pieces.", f"--ubatch-size {rows}")
        text = "Put fewer layers on the GPU with -ngl, or spread them over more cards with --tensor-split."
        layers = fewer_layers(case, text, "--n-gpu-layers")
        plans = {
            "weights": [layers, SMALLER_WEIGHTS, context],
            "kv_cache": [context, _CACHE, layers],
            "compute": [batch, context, layers],
            None: [layers, context, SMALLER_WEIGHTS],
        }
        plan = plans[failed_buffer(case)]
        return explained(case, [one for one in plan if one is not layers or case.failure.memory in ("device", None)])


backend = LlamaCppBackend()
