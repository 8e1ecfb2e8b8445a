"""Hugging Face's Text Generation Inference, which tries its largest batch as it starts."""

from memkit.builtin._programs import ON_A_GPU, Account, Program, stated, was_read_by
from memkit.model import Remedy
from memkit.plugins import Case, Format

_USUAL_PREFILL = 4096
_SMALLER_WEIGHTS = (
    Remedy("more_devices", "Spread the weights over more cards.", "--num-shard 2"),
    Remedy("smaller_weights", "Keep the weights in 8 bits.", "--quantize eetq"),
)


class TgiBackend(Program):
    name = "tgi"
    formats = (
        Format(
            name="tgi-warm-up",
            versions="Text Generation Inference",
            sample="RuntimeError: Not enough memory to handle 4096 prefill tokens.",
            keywords="memory to handle",
            pattern=r"Not enough memory to handle \d{1,12} (?:prefill|total) tokens",
            facts=ON_A_GPU,
        ),
    )

    def account(self, case: Case) -> Account | None:
        if not (was_read_by(case, "tgi-") or case.trace.find("text_generation_server/")):
            return None
        if case.failure.memory != "device":
            return Account()
        if case.trace.find(r":get_model\w*:"):
            return Account(_SMALLER_WEIGHTS, "load", "weights", "the model's weights do not fit")
        tokens = max((stated(case, "{} prefill tokens") or _USUAL_PREFILL) // 2, 2)
        # The launcher refuses inputs that are longer than a prefill.
        flags = f"--max-batch-prefill-tokens {tokens} --max-input-tokens {tokens - 1}"
        remedies = [Remedy("smaller_prefill", "Let a batch hold fewer prompt tokens.", flags), *_SMALLER_WEIGHTS]
        if total := stated(case, "handle {} total tokens"):
            fewer = Remedy("fewer_requests", "Let a batch hold fewer tokens.", f"--max-batch-total-tokens {total // 2}")
            return Account([fewer, *remedies], "load")
        return Account(remedies, "load" if case.trace.mentions("(?i)warmup") else "generate")


backend = TgiBackend()
