"""SGLang, whose --mem-fraction-static divides a card between weights and KV cache on one side and work on the other."""

from attrs import evolve

from memkit.builtin._programs import ON_A_GPU, Account, Program, stated, stated_share, was_read_by
from memkit.model import Remedy
from memkit.plugins import Case, Format

_GPU = evolve(ON_A_GPU, framework="torch")
_USUAL_PREFILL = 4096
_USUAL_REQUESTS = 64
# SGLang chooses its share from the card's size, and comes out near this.
_USUAL_SHARE = 0.85
_LARGEST_SHARE = 0.92

_FEWER_GRAPHS = Remedy(
    "no_cuda_graphs",
    "Capture CUDA graphs for small batches only. Recent versions call this --cuda-graph-max-bs-decode.",
    "--cuda-graph-max-bs 8",
)


def _share(case: Case) -> float:
    return stated_share(case, "mem_fraction_static") or _USUAL_SHARE


def _larger_share(case: Case) -> list[Remedy]:
    text = "Raise the share of the device for weights and KV cache."
    if least := stated_share(case, r"mem_fraction_static\sabove"):
        share = round(max(least + 0.02, _LARGEST_SHARE), 2)
        return [Remedy("larger_cache_share", text, f"--mem-fraction-static {share}")] if share < 1 else []
    if _share(case) >= _LARGEST_SHARE:
        return []
    return [Remedy("larger_cache_share", text, f"--mem-fraction-static {_LARGEST_SHARE}")]


def _smaller_share(case: Case) -> Remedy:
    text = "Shrink the KV cache, to leave more room for the work."
    return Remedy("smaller_cache_share", text, f"--mem-fraction-static {_share(case) * 0.85:.2f}")


def _more_cards(case: Case) -> Remedy:
    cards = stated(case, r"\btp(?:[_-]size)?[=\s]{}") or 1
    text = "Spread the weights over more cards, or load a quantised copy."
    return Remedy("more_devices", text, f"--tp-size {2 * cards}")


def _fewer_requests(case: Case) -> Remedy:
    requests = stated(case, "running-req: {}") or stated(case, r"max[_-]running[_-]requests\W{}") or _USUAL_REQUESTS
    return Remedy("fewer_requests", "Run fewer requests at once.", f"--max-running-requests {max(requests // 2, 1)}")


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
            keywords=["try to increase --mem", "weights leave no"],
            pattern=r"""
                Not enough memory\. Please try to increase --mem-fraction-static|weights leave no GPU memory for the KV
            """,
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
            name="sglang-request-slots",
            versions="SGLang",
            sample="RuntimeError: alloc_req_slots runs out of memory. Please set a smaller number",
            keywords="slots runs out",
            pattern=r"alloc_req_slots runs out of memory",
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
            return Account([*_larger_share(case), _more_cards(case)], "load", "weights", explanation)
        if was_read_by(case, "sglang-full-pool"):
            remedies = [_fewer_requests(case), _smaller_prefill(case), *_larger_share(case)]
            return Account(remedies, "generate", "kv_cache", "the running requests have filled the KV cache")
        if was_read_by(case, "sglang-request-slots"):
            return Account([_fewer_requests(case)], "generate")
        if case.trace.find(r":(?:load_model|create_weights|load_weights):"):
            return Account([_more_cards(case)], "load", "weights", "the model's weights do not fit")
        if case.trace.find(r"graph_runner\.py:(?:capture|__init__)"):
            return Account([_smaller_share(case), _FEWER_GRAPHS], "load")
        if case.trace.find(r":(?:init_memory_pool|_create_buffers):"):
            return Account([_smaller_share(case)], "load", "kv_cache")
        remedies = [_smaller_prefill(case), _smaller_share(case), _fewer_requests(case)]
        if case.trace.find(r"logits_processor\.py"):
            explanation = "the logits take a number for every word of the vocabulary at every token that is scored"
            return Account(remedies, "generate", "logits", explanation)
        return Account(remedies, "generate")


backend = SglangBackend()
