"""PaddlePaddle's allocator."""

from attrs import evolve

from memkit.builtin._programs import ON_A_GPU
from memkit.model import Failure
from memkit.plugins import Excerpt, Format


def _with_the_cards_size(failure: Failure, excerpt: Excerpt) -> Failure:
    """What Paddle calls allocated is all that is in use on the card, whoever holds it."""
    used, free = excerpt.size("used"), excerpt.size("free")
    if used is None or free is None or failure.device is None:
        return failure
    return evolve(failure, device=evolve(failure.device, total_bytes=used + free))


class PaddleBackend:
    name = "paddle"
    module = None
    contract = 1
    formats = (
        Format(
            name="paddle-gpu",
            versions="PaddlePaddle 1.6 and later",
            sample="Out of memory error on GPU 0. Cannot allocate 512.000244MB memory on GPU 0, 7.900000GB memory has "
            "been allocated and available memory is only 102.400000MB.",
            keywords="memory error on GPU",
            pattern=r"Out of memory error on GPU {index}\. Cannot allocate {requested}",
            details=[r"{used} memory has been allocated", r"available memory is (?:only )?{free}"],
            facts=evolve(ON_A_GPU, framework="paddle"),
            refine=_with_the_cards_size,
        ),
        Format(
            name="paddle-cpu",
            versions="PaddlePaddle 2.0 and later",
            sample="ResourceExhaustedError: Fail to alloc memory of 4294967296 size, error code is 12.",
            keywords="to alloc memory of",
            pattern=r"Fail to alloc memory of {requested} size",
            facts=Failure(framework="paddle", memory="host"),
        ),
    )


backend = PaddleBackend()
