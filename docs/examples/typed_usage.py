"""Uses the API under strict mypy. It needs no framework."""

from pathlib import Path

import memkit
from memkit.model import Diagnosis, Limits

limits: Limits = memkit.limit(max_memory={0: "6GiB"}, shares={"tensorflow": 0})
print(limits, memkit.usage(), sep="\n")


def requested_bytes(log: Path) -> list[int | None]:
    return [diagnosis.failure.requested_bytes for diagnosis in memkit.scan(log)]


@memkit.chunked
def lengths(sentences: list[str]) -> list[int]:
    return [len(sentence) for sentence in sentences]


with memkit.watch() as watch:
    total: int = sum(lengths(["one", "three"]))
    watch.step()
print(watch.report().peak_bytes)

try:
    bytearray(1 << 60)
except MemoryError as error:
    diagnosis: Diagnosis | None = memkit.diagnose(error)
    print(diagnosis)
