"""FAISS on a GPU, which holds an index and a block of scratch memory."""

from attrs import evolve

from memkit.builtin._programs import ON_A_GPU, Account, Program, was_read_by
from memkit.model import Remedy
from memkit.plugins import Case, Format

_SMALLER_INDEX = Remedy(
    "smaller_index",
    "Make the index smaller: keep its vectors in 16 bits, use a compressed one such as IVFPQ, or shard it over cards.",
    "options = faiss.GpuClonerOptions(); options.useFloat16 = True",
)
_LESS_SCRATCH = Remedy(
    "smaller_scratch",
    "Make one StandardGpuResources and reuse it, since each reserves scratch memory of its own, and let it take less.",
    "resources.setTempMemory(256 << 20)",
)
_FEWER_VECTORS = Remedy("smaller_arrays", "Add and search fewer vectors at a time, and empty other frameworks' caches.")


class FaissBackend(Program):
    name = "faiss"
    formats = (
        Format(
            name="faiss-gpu",
            versions="FAISS",
            sample="StandardGpuResources: alloc fail type FlatData dev 0 space Device stream 0x55d0 size 4294967296 "
            "bytes (cudaMalloc error out of memory [2])",
            keywords=["alloc fail type", "ailed to cudaMalloc"],
            pattern=r"""
                (?:alloc fail type \w{1,40}? dev {index} space \w{1,20}? stream \w{1,20}? size {requested}
                |[Ff]ailed to cudaMalloc {requested}(?: on device {index})?)
                (?: \((?:cudaMalloc error|error 2) out of memory|(?<=bytes)(?! (?:on device|\()))
            """,
            facts=evolve(ON_A_GPU, framework="faiss"),
        ),
    )

    def account(self, case: Case) -> Account | None:
        if not was_read_by(case, "faiss-"):
            return None
        if case.trace.mentions("TemporaryMemoryOverflow"):
            return Account([_FEWER_VECTORS, _LESS_SCRATCH, _SMALLER_INDEX])
        if case.trace.mentions("TemporaryMemoryBuffer|StackDeviceMemory"):
            return Account([_LESS_SCRATCH, _FEWER_VECTORS, _SMALLER_INDEX])
        return Account([_SMALLER_INDEX, _LESS_SCRATCH, _FEWER_VECTORS])


backend = FaissBackend()
