"""Lightning's ``Trainer``."""

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve

from memkit.model import Phase, Remedy
from memkit.model import format_size as size
from memkit.plugins import Advice, Case, Workload, equal_pieces, keyword_remedy
from memkit_torch import layers
from memkit_torch.batches import tensors_in
from memkit_torch.remedies import ONLY_FOR_A_MEAN, SPILL, SPLIT, has_bfloat16, in_pieces
from memkit_torch.sizing.optimizers import with_adafactor

_LIGHTNING = r"(?:lightning/pytorch|pytorch_lightning)/"
_PHASES: dict[str, Phase] = {
    r"save_checkpoint": "save",
    r"load_from_checkpoint|_restore_modules_and_callbacks|restore_training_state|model_to_device": "load",
    r"predict_step|_predict_impl": "predict",
    r"validation_step|test_step|_evaluation_step|_validate_impl|_test_impl": "evaluate",
    r"training_step|optimizer_step|_fit_impl|fit": "train",
}


def _variable(case: Case, name: str, function: str = r"\w+") -> Any:
    frames = (frame for frame in reversed(case.trace.frames) if frame.matches(rf"{_LIGHTNING}.*\.py:{function}:"))
    return next((frame.variables[name] for frame in frames if name in frame.variables), None)


def _trainer(case: Case) -> Any:
    return _variable(case, "trainer", "_call_and_handle_interrupt")


class LightningBackend:
    name = "lightning"
    module = "lightning"
    contract = 1

    def recognise(self, case: Case) -> Workload | None:
        if not case.trace.find(_LIGHTNING):
            return None
        phase = next(
            (phase for name, phase in _PHASES.items() if case.trace.find(rf"{_LIGHTNING}.*:(?:{name}):")), None
        )
        trainer = _trainer(case)
        if trainer is None or trainer.lightning_module is None:
            return Workload(phase=phase)
        batch = next((tensor for tensor in tensors_in(_variable(case, "batch")) if tensor.ndim), None)
        return evolve(
            _gathered(case, trainer) or _step(case, phase),
            phase=phase,
            batch_size=None if batch is None else len(batch),
            mixed_precision="16" in str(trainer.precision),
            model=trainer.lightning_module,
            optimizer=trainer.optimizers[0] if len(trainer.optimizers) == 1 else None,
        )

    def advise(self, case: Case) -> Advice:
        trainer = _trainer(case)
        remedies = (_smaller_batch(case, trainer), SPLIT, evolve(SPILL, code=SPLIT.code), *_switches(case))
        return Advice(remedies, ruled_out=tuple(_ruled_out(case)))


def _ruled_out(case: Case) -> Iterator[str]:
    if case.failure.phase != "predict":
        yield "split_batch"
    footprint, capacity = case.workload.footprint, case.capacity_bytes
    if footprint and capacity and not with_adafactor(footprint, case.workload.model, in_place=True).fits(capacity):
        yield "lighter_optimizer"


def _step(case: Case, phase: Phase | None) -> Workload:
    """The call of the module's step, which includes the loss. Training has its arguments until the update is over."""
    if phase == "train" and (arguments := _variable(case, "kwargs", "run")):
        return Workload(method="training_step", inputs=tuple(arguments.values()))
    method = _variable(case, "hook_name", "_call_strategy_hook")
    if phase == "train" or method not in ("validation_step", "test_step", "predict_step"):
        return Workload()
    return Workload(method=method, inputs=_variable(case, "args", "_call_strategy_hook"))


def _gathered(case: Case, trainer: Any) -> Workload | None:
    """What the module has appended to its own lists, as the hooks for the end of an epoch invite it to."""
    for name, value in vars(trainer.lightning_module).items():
        tensors = tensors_in(value) if type(value) is list else []
        held = sum(tensor.nbytes for tensor in tensors if tensor.device.type != "cpu")
        if case.capacity_bytes and held > case.capacity_bytes / 4:
            explanation = f"self.{name} has gathered {size(held)} from {len(value):,} steps"
            return Workload(situation="gathered_outputs", explanation=explanation)
    return None


def _smaller_batch(case: Case, trainer: Any) -> Remedy:
    batch, fitting, is_training = case.workload.batch_size, case.fitting_batch, case.failure.phase == "train"
    if not batch or not fitting:
        keeping = ", and raise the Trainer's accumulate_grad_batches by the same factor" if is_training else ""
        return Remedy("smaller_batch", f"Lower the DataLoader's batch_size{keeping}.")
    if not is_training:
        text = "Give the loader of this phase batches that fit."
        return keyword_remedy("smaller_batch", text, DataLoader={"batch_size": fitting})
    model = trainer.lightning_module
    if not model.automatic_optimization:
        text = "Use a batch that fits. With manual optimization, Lightning does not accumulate gradients for you."
        return keyword_remedy("smaller_batch", text, DataLoader={"batch_size": fitting})
    effective = batch * trainer.accumulate_grad_batches
    rows, pieces = equal_pieces(effective, fitting)
    text = in_pieces(effective, rows, pieces) + ONLY_FOR_A_MEAN
    if layers.mixing_layer(model, in_any_mode=True):
        text += f" BatchNorm will then see {rows} rows at a time."
    calls: dict[str, Mapping[str, object]] = {
        "DataLoader": {"batch_size": rows},
        "Trainer": {"accumulate_grad_batches": pieces},
    }
    return keyword_remedy("smaller_batch", text, **calls)


def _switches(case: Case) -> Iterator[Remedy]:
    # Lightning scales the loss itself under "16-mixed".
    precision = '"bf16-mixed"' if has_bfloat16(case) else '"16-mixed"'
    yield keyword_remedy("mixed_precision", "", Trainer={"precision": precision})
    text = "Return an optimizer with almost no state from configure_optimizers."
    yield Remedy("lighter_optimizer", text, "return torch.optim.Adafactor(self.parameters())")
    if case.situation == "optimizer_state":
        text = "Keep the optimizer's state in RAM, with the deepspeed package, which then needs its own optimizer."
        remedy = keyword_remedy("offload", text, Trainer={"strategy": '"deepspeed_stage_2_offload"'})
        optimizer = "return deepspeed.ops.adam.DeepSpeedCPUAdam(self.parameters(), lr=lr)  # in configure_optimizers"
        yield evolve(remedy, code=f"{remedy.code}\n{optimizer}")
    yield Remedy("reduce_outputs", "", "outputs.append(output.detach().cpu())")


backend = LightningBackend()
