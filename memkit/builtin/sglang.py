"""SGLang, whose --mem-fraction-static divides a card between weights and KV cache on one side and work on the other."""

from attrs import evolve

from memkit.builtin._programs import ON_A_GPU, Account, Program, stated, was_read_by
from memkit.model import Remedy
from memkit.plugins import Case, Format

_GPU = evolve(ON_A_GPU, framework="torch")
_USUAL_PREFILL = 4096

_LARGER_SHARE = Remedy(
    "larger_cache_share", "Raise the share of the device for weights and KV cache.", "--mem-fraction-static 0.92"
)
_SMALLER_SHARE = Remedy(
    "smaller_cache_share", "Shrink the KV cache, to leave more room for the work.", "--mem-fraction-static 0.7"
)
_MORE_CARDS = Remedy("more_devices", "Spread the weights over more cards, or load a quantised copy.", "--tp 2")
_FEWER_REQUESTS = Remedy("fewer_requests", "Run fewer requests at once.", "--max-running-requests 32")
_FEWER_GRAPHS = Remedy("no_cuda_graphs", "Capture CUDA graphs for small batches only.", "--cuda-graph-max-bs 8")


def _smaller_prefill(case: Case) -> Remedy:
    tokens = stated(case, r"chunked[_-]prefill[_-]size\W{}") or _USUAL_PREFILL
    return Remedy("smaller_prefill", "Read long prompts in smaller pieces.", f"--chunked-prefill-size {tokens // 2}")


class SglangBackend(Program):
    name = "sglang"
    formats = (
        Format(
            name="sglang-no-pool",
            versions="SGLang",
            sample="RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
            keywords="try to increase --mem",
            pattern=r"Not enough memory\. Please try to increase --mem-fraction-static",
            facts=_GPU,
        ),
        Format(
            name="sglang-full-pool",
            versions="SGLang",
            sample="RuntimeError: Prefill out of memory. Try to lower your batch size.",
            keywords="Try to lower your",
            pattern=r"(?:Prefill |Decode )?[Oo]ut of memory\. Try to lower your batch size",
            facts=_GPU,
        ),
        Format(
            name="sglang-retraction",
            role="warning",
            versions="SGLang",
            sample="Decode out of memory happened. #retracted_reqs: 1",
            keywords="memory happened",
            pattern=r"[Dd]ecode out of memory happened",
        ),
    )

    def account(self, case: Case) -> Account | None:
        if not (was_read_by(case, "sglang-") or case.trace.find(r"(?:^|/)sglang/")):
            return None
        if case.failure.memory != "device":
            return Account()
        if was_read_by(case, "sglang-no-pool"):
            explanation = "the weights fill SGLang's share of it, and leave nothing for the KV cache"
            return Account([_LARGER_SHARE, _MORE_CARDS], "load", "weights", explanation)
        if was_read_by(case, "sglang-full-pool"):
            remedies = [_FEWER_REQUESTS, _smaller_prefill(case), _LARGER_SHARE]
            return Account(remedies, "generate", "kv_cache", "the running requests have filled the KV cache")
        if case.trace.find(r":(?:load_model|create_weights|load_weights):"):
            return Account([_MORE_CARDS], "load", "weights", "the model's weights do not fit")
        if case.trace.find(r"graph_runner\.py:(?:capture|__init__)"):
            return Account([_SMALLER_SHARE, _FEWER_GRAPHS], "load")
        if case.trace.find(r":(?:init_memory_pool|_create_buffers):"):
            return Account([_SMALLER_SHARE], "load", "kv_cache")
        remedies = [_smaller_prefill(case), _SMALLER_SHARE, _FEWER_REQUESTS]
        if case.trace.find(r"logits_processor\.py"):
            explanation = "the logits take a number for every word of the vocabulary at every token that is scored"
            return Account(remedies, "generate", "logits", explanation)
        return Account(remedies, "generate")


backend = SglangBackend()
