"""TFLite for microcontrollers, which works in one arena of a fixed size."""

from memkit.builtin._programs import Account, Program, was_read_by
from memkit.model import Allocator, Failure, Remedy, format_size
from memkit.plugins import Case, Format


class TfliteBackend(Program):
    name = "tflite"
    formats = (
        Format(
            name="tflite-arena",
            versions="TFLite Micro and LiteRT",
            sample="Failed to allocate tail memory. Requested: 2048, available 1024, missing: 1024",
            keywords=[". Requested:", "Arena size is too"],
            pattern=r"""
                Failed to (?:allocate (?:tail |temp )?memory|resize buffer|set head size)\. Requested: {requested}
                , available:? {free}
                |Arena size is too small for (?:all|activation) buffers\. Needed {requested}(?: but only {free})?
            """,
            facts=Failure(framework="tflite", allocator=Allocator(name="the tensor arena", limit_kind="pool")),
        ),
    )

    def account(self, case: Case) -> Account | None:
        if not was_read_by(case, "tflite-"):
            return None
        request, free = case.failure.requested_bytes, case.failure.device and case.failure.device.free_bytes
        at_least = f" by {format_size(request - free)} at least" if request and isinstance(free, int) else ""
        text = f"Raise kTensorArenaSize{at_least}. Once it runs, arena_used_bytes() tells what the model needs."
        smaller = Remedy("smaller_weights", "If the board has no more RAM, quantise to int8 or use a smaller input.")
        return Account([Remedy("larger_pool", text), smaller], "predict")


backend = TfliteBackend()
