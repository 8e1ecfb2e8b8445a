"""CuPy's memory pool."""

from memkit.model import Device, Failure, Remedy
from memkit.plugins import Advice, Case, Excerpt, Format, with_allocator

_GPU = Failure(framework="cupy", memory="device", device=Device(kind="gpu"))


def _capped(failure: Failure, excerpt: Excerpt) -> Failure:
    return with_allocator(failure, limit_kind="pool") if excerpt.size("limit") else failure


class CupyBackend:
    name = "cupy"
    module = "cupy"
    contract = 1
    formats = (
        Format(
            name="cupy-pool",
            versions="CuPy 7 and later",
            sample="Out of memory allocating 1,073,741,824 bytes (allocated so far: 3,758,096,384 bytes, limit set to: "
            "4,294,967,296 bytes).",
            keywords="of memory allocating",
            pattern=r"Out of memory allocating {requested} \(allocated so far:(?: {reserved})?",
            details=r"limit set to: {limit}",
            facts=_GPU,
            refine=_capped,
        ),
        Format(
            name="cupy-pool-old",
            versions="CuPy up to 6",
            sample="out of memory to allocate 1073741824 bytes (total 8589934592 bytes)",
            keywords="of memory to allocate",
            pattern=r"out of memory to allocate {requested} \(total",
            facts=_GPU,
        ),
        Format(
            name="cupy-signature",
            role="signature",
            sample="cupy_backends.cuda.api.runtime.CUDARuntimeError",
            keywords="cupy",
            pattern=r"cupy(?:_backends)?[./\\]cuda",
            facts=Failure(framework="cupy"),
        ),
    )

    def advise(self, case: Case) -> Advice:
        pool = "cupy.get_default_memory_pool()"
        return Advice((Remedy("raise_limit", "Lift the pool's limit.", f"{pool}.set_limit(size=0)"),))


backend = CupyBackend()
