"""ONNX Runtime's arena, whose messages do not say whether it is on the host or on a device."""

import re

from attrs import evolve

from memkit.model import Failure, Remedy, format_size
from memkit.plugins import Advice, Case, Excerpt, Format, with_allocator


def _refine(failure: Failure, excerpt: Excerpt) -> Failure:
    if node := re.search(r"running (\w{1,60}) node", excerpt.before[-1000:]):
        failure = evolve(failure, operation=node[1])
    if (left := excerpt.size("left")) is not None:
        failure = evolve(
            with_allocator(failure, limit_kind="pool"), notes=(f"{format_size(left)} was left under the cap.",)
        )
    return failure


class OnnxRuntimeBackend:
    name = "onnxruntime"
    module = "onnxruntime"
    contract = 1
    formats = (
        Format(
            name="onnxruntime-arena",
            versions="ONNX Runtime 1",
            sample="BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 1073741824",
            keywords=["to allocate memory", "requested bytes"],
            pattern=r"""
                Failed to allocate memory for requested buffer of size(?: {requested})?
                |Available memory of {left} is smaller than requested bytes of {requested}
            """,
            facts=Failure(framework="onnxruntime", phase="predict"),
            refine=_refine,
        ),
        Format(
            name="onnxruntime-signature",
            role="signature",
            sample="[ONNXRuntimeError] : 1 : FAIL",
            keywords=["ONNXRuntime", "onnxruntime"],
            pattern=r"ONNXRuntimeError|onnxruntime[:./\\]",
            facts=Failure(framework="onnxruntime"),
        ),
    )

    def advise(self, case: Case) -> Advice:
        return Advice((Remedy("raise_limit", "Raise or remove gpu_mem_limit in the provider's options."),))


backend = OnnxRuntimeBackend()
