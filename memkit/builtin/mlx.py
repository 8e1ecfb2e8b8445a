"""Apple's MLX, on the memory that a Mac's processor and GPU share."""

from attrs import evolve

from memkit.builtin._programs import Account, Program, was_read_by
from memkit.model import Allocator, Device, Failure, Remedy
from memkit.plugins import Case, Format

_METAL = Failure(framework="mlx", memory="device", device=Device(kind="mps"))
_FOR_A_PROMPT = (
    Remedy("smaller_prefill", "Read the prompt in smaller pieces.", "prefill_step_size=512"),
    Remedy("context_length", "Use a shorter prompt or context, or a smaller image."),
    Remedy("smaller_weights", "Use a smaller quantisation of the model, or a smaller model."),
)


class MlxBackend(Program):
    name = "mlx"
    formats = (
        Format(
            name="mlx-buffer",
            versions="MLX",
            sample="RuntimeError: [metal::malloc] Attempting to allocate 42949672960 bytes which is greater than the "
            "maximum allowed buffer size of 17179869184 bytes.",
            keywords="allowed buffer size",
            pattern=r"Attempting to allocate {requested} which is greater than the maximum allowed buffer size",
            details=r"buffer size of {limit}",
            facts=evolve(_METAL, allocator=Allocator(limit_kind="allocation")),
        ),
        Format(
            name="mlx-allocation",
            versions="MLX",
            sample="RuntimeError: [malloc_or_wait] Unable to allocate 4294967296 bytes.",
            keywords="] Unable to allocate",
            pattern=r"\[(?:metal::)?malloc(?:_or_wait)?\] Unable to allocate {requested}",
            facts=_METAL,
        ),
    )

    def account(self, case: Case) -> Account | None:
        if not (was_read_by(case, "mlx-") or case.trace.mentions(r"\[METAL\]")):
            return None
        if case.trace.find(r"generat|prompt|prefill"):
            return Account(_FOR_A_PROMPT, "generate")
        return Account([Remedy("smaller_arrays", "Use a smaller batch or a shorter input.")])


backend = MlxBackend()
