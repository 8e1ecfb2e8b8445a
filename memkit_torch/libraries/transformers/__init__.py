"""Transformers: Trainer, ``generate`` and loading, with Accelerate and PEFT beneath them."""

from attrs import evolve

from memkit.model import Device, Failure
from memkit.plugins import Advice, Case, Format, Workload
from memkit_torch.libraries.transformers import generation, loading, models, trainer

_FAILURE = Failure(framework="torch", memory="device", device=Device(kind="gpu"))
_NO_ROOM = "device_map found room for no part of the model, on a card or in RAM."
_PARTS = (loading, generation, trainer)


class TransformersBackend:
    name = "transformers"
    module = "transformers"
    contract = 1
    formats = (
        Format(
            name=loading.DOES_NOT_FIT,
            versions="Transformers 4.21 and later, with bitsandbytes",
            sample="ValueError: Some modules are dispatched on the CPU or the disk. Make sure you have enough GPU RAM",
            keywords="are dispatched on",
            pattern=r"Some modules are dispatched on the CPU or the disk",
            facts=evolve(_FAILURE, stage="weights"),
        ),
        Format(
            name=loading.FITS_NOWHERE,
            versions="Accelerate, when device_map finds room on no card and not in RAM",
            sample="ValueError: You are trying to offload the whole model to the disk.",
            keywords="the whole model to",
            pattern=r"You are trying to offload the whole model to the disk",
            facts=Failure(framework="torch", memory="host", stage="weights", notes=(_NO_ROOM,)),
        ),
        Format(
            name=trainer.NO_BATCH_FITS,
            versions="Accelerate 0.8 and later",
            sample="RuntimeError: No executable batch size found, reached zero.",
            keywords="executable batch",
            pattern=r"No executable batch size found, reached zero",
            facts=_FAILURE,
        ),
    )

    def recognise(self, case: Case) -> Workload | None:
        if case.failure.framework not in ("torch", "os", None) or case.workload.is_application:
            return None
        for part in _PARTS:
            if part.is_running(case):
                workload: Workload = part.recognise(case)
                return workload
        return models.recognise(case) if case.trace.find(r"transformers/(?:models|loss)/") else None

    def advise(self, case: Case) -> Advice:
        part = next((part for part in _PARTS if part.is_running(case)), None)
        own = part.advise(case) if part else Advice()
        shared = models.advise(case)
        return Advice((*own.remedies, *shared.remedies), own.evidence, (*own.ruled_out, *shared.ruled_out))


backend = TransformersBackend()
