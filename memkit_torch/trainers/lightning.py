"""Lightning's ``Trainer``: its strategy's steps go through the guard.

Lightning calls ``training_step``, clears the gradients, and only then runs the backward pass. A step that may be redone
needs both passes together. So both run at the first call, and the gradients wait aside until Lightning asks for the
backward pass. Every hook thus runs once, and in its usual order.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from memkit.model import MemkitError
from memkit.plugins import Piece, StepGuard, equal_pieces, imported, replaced
from memkit_torch import internals
from memkit_torch.distributed import Replicas
from memkit_torch.trainers import probing
from memkit_torch.trainers.effects import Effects, metrics_of
from memkit_torch.trainers.means import Means, weighted_mean
from memkit_torch.trainers.ranks import COMMUNICATES, Ranks

_INFERENCE_STEPS = {"validation_step": "evaluate", "test_step": "evaluate", "predict_step": "predict"}


class LightningKind:
    class_name = "Trainer"
    methods = ("fit", "validate", "test", "predict")

    def __init__(self, package: str) -> None:
        self.module = package

    def check(self, trainer: Any, arguments: Sequence[Any]) -> None:
        modules = map(internals.uncompiled, arguments)
        module = next((one for one in modules if isinstance(one, imported(self.module).LightningModule)), None)
        if found := next(self._unsafe_features(trainer, module), None):
            raise MemkitError(f"protect cannot split the steps of {found[0]}: {found[1]}.")
        if module is not None:
            Replicas.of(module, "protect")

    def _unsafe_features(self, trainer: Any, module: Any) -> Iterator[tuple[str, str]]:
        strategy, strategies = trainer.strategy, imported(self.module).strategies
        is_ddp = isinstance(strategy, strategies.DDPStrategy) and not isinstance(strategy, strategies.DeepSpeedStrategy)
        if not is_ddp and not isinstance(strategy, strategies.SingleDeviceStrategy):
            yield type(strategy).__name__, COMMUNICATES
        options = internals.ddp_options(strategy) if is_ddp else {}
        if options.get("sync_batchnorm"):
            yield "sync_batchnorm", COMMUNICATES
        if options.get("ddp_comm_hook"):
            yield "a model with a ddp_comm_hook", "memkit reduces the gradients itself, and would skip it"
        if options.get("start_method") == "spawn":
            yield "ddp_spawn", "its processes start afresh, without the protection. Use ddp"
        if module is None:
            return
        if not module.automatic_optimization:
            yield "manual optimization", "the weights change inside the step, so it cannot be redone"
        for name in ("training_step", *_INFERENCE_STEPS):
            if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
                yield f"{name}(dataloader_iter)", "it fetches its own batches"

    @contextmanager
    def protecting(self, trainer: Any, method: str, guard: StepGuard) -> Iterator[None]:
        steps, strategy = _Steps(trainer, guard), trainer.strategy
        hooks = {name: functools.partial(steps.infer, name, getattr(strategy, name)) for name in _INFERENCE_STEPS}
        with (
            replaced(strategy, training_step=steps.train, **hooks),
            replaced(trainer.precision_plugin, backward=steps.hand_over_gradients),
        ):
            yield

    def settings(self, trainer: Any, phase: str, rows: int, fitting_rows: int) -> str:
        if phase != "train":
            return f"DataLoader(batch_size={fitting_rows})"
        size, pieces = equal_pieces(rows, fitting_rows)
        steps = pieces * trainer.accumulate_grad_batches
        return f"DataLoader(batch_size={size}) and Trainer(accumulate_grad_batches={steps})"

    @contextmanager
    def trials(self, trainer: Any, data: Sequence[Any]) -> Iterator[tuple[Callable[[int], object], int | None]]:
        import logging  # every diagnosis loads this file

        lightning = imported(self.module)
        if len(data) not in (1, 2) or not isinstance(data[0], lightning.LightningModule):
            raise TypeError("With Lightning, call find_batch_size(trainer, module, dataloader_or_datamodule).")
        probing.refuse_ranks(trainer.world_size)
        module, source = data[0], data[-1]
        if hasattr(source, "train_dataloader"):
            source.prepare_data()
            source.setup("fit")
            source = source.train_dataloader()
        rows, device = probing.LongestRows(source), module.device
        log = logging.getLogger(self.module)
        level = log.level
        log.setLevel(logging.WARNING)  # each trial would introduce the hardware again
        effects = Effects(module, metrics_of(module))
        with probing.undone(module), internals.trainer_kept(module):
            try:
                yield lambda size: _fit_briefly(lightning, trainer, module, rows.batch(size)), rows.count
            finally:
                log.setLevel(level)
                module.to(device)
                effects.restore()


class _Steps:
    def __init__(self, trainer: Any, guard: StepGuard) -> None:
        self._trainer, self._guard = trainer, guard
        self._plain_step, self._plain_backward = trainer.strategy.training_step, trainer.precision_plugin.backward
        self._means: dict[str, Means] = {name: Means() for name in ("training_step", *_INFERENCE_STEPS)}
        self._ranks = Ranks()
        self._waiting: list[tuple[Any, Any]] = []

    @functools.cached_property
    def _metrics(self) -> list[Any]:
        return metrics_of(self._trainer.lightning_module)

    def train(self, batch: Any, *args: Any) -> Any:
        trainer = self._trainer
        if internals.skips_backward(trainer):
            return self._plain_step(batch, *args)
        optimizer, model = trainer.optimizers[0], trainer.strategy.model
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        accumulates = trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches != 0

        def clear_gradients() -> None:
            for parameter in parameters:
                parameter.grad = None

        def run_piece(piece: Piece, is_rehearsal: bool) -> Any:
            output = self._plain_step(piece.cut(), *_marked(args, piece))
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if not is_rehearsal and isinstance(loss, imported("torch").Tensor):  # Lightning complains of anything else
                self._backward(loss * (piece.share / trainer.accumulate_grad_batches), optimizer)
            return internals.map_tensors(lambda tensor: tensor.detach(), output)

        if not accumulates:
            clear_gradients()
        reduces = getattr(model, "require_backward_grad_sync", True)
        with self._ranks.step(model, trains=True, syncs_buffers=not accumulates, reduces=reduces):
            output = self._run("training_step", "train", batch, run_piece, clear_gradients, accumulates)
        if not accumulates and output is not None:
            self._waiting = [(parameter, parameter.grad) for parameter in parameters]
            clear_gradients()
        return output

    def _backward(self, loss: Any, optimizer: Any) -> None:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        self._plain_backward(scaler.scale(loss) if scaler else loss, self._trainer.lightning_module, optimizer)

    def hand_over_gradients(self, *args: Any, **kwargs: Any) -> None:
        for parameter, gradient in self._waiting:
            parameter.grad = gradient
        self._waiting = []

    def infer(self, name: str, plain_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        phase = _INFERENCE_STEPS[name]

        def run_piece(piece: Piece, is_rehearsal: bool) -> Any:
            output = plain_step(piece.cut(), *_marked(args, piece))
            if phase == "predict" and piece.share < 1:
                return internals.map_tensors(lambda tensor: tensor.cpu(), output)
            return output

        with self._ranks.step(self._trainer.strategy.model, trains=False, syncs_buffers=True, reduces=False):
            return self._run(name, phase, batch, run_piece)

    def _run(
        self,
        name: str,
        phase: str,
        batch: Any,
        run_piece: Callable[[Piece, bool], Any],
        undo: Callable[[], None] = lambda: None,
        accumulates: bool = False,
    ) -> Any:
        effects = Effects(self._trainer.lightning_module, self._metrics)

        def run_recorded(piece: Piece, is_rehearsal: bool) -> Any:
            with effects.recording(piece):
                return run_piece(piece, is_rehearsal)

        def attempt(pieces: Sequence[Piece]) -> tuple[list[Any], Sequence[Piece]] | None:
            effects.undo()
            outputs = self._means[name].run(pieces, run_recorded, effects.undo)
            return (outputs, pieces) if outputs else None

        def undo_all() -> None:
            effects.undo()
            undo()

        outputs, pieces = self._guard.run(phase, batch, attempt, undo_all, accumulates=accumulates)
        effects.commit()
        return self._guard.join(outputs, pieces, functools.partial(_reduced, pieces))


class _Index(int):
    """The index of a batch or a loader, which is no count when a step returns it."""


def _marked(indexes: Sequence[Any], piece: Piece) -> list[Any]:
    return [_Index(one) if piece.share < 1 and type(one) is int else one for one in indexes]


def _reduced(pieces: Sequence[Piece], numbers: Sequence[Any]) -> Any:
    """A whole number is taken for a count, such as of right answers, and any other for a mean."""
    first = numbers[0]
    if isinstance(first, _Index):
        return int(first)
    is_count = isinstance(first, int) or "int" in str(getattr(first, "dtype", ""))
    return sum(numbers) if is_count else weighted_mean(numbers, pieces)


def _fit_briefly(lightning: Any, trainer: Any, module: Any, batch: Any) -> None:
    """Fit with a trainer of the same device and precision, but with no callbacks, logger or checkpoints."""
    accumulation = min(trainer.accumulate_grad_batches, probing.ACCUMULATED_STEPS)
    device = trainer.strategy.root_device
    twin = lightning.Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        plugins=[copy.deepcopy(trainer.precision_plugin)],
        max_steps=probing.STEPS,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=trainer.gradient_clip_val,
        gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        benchmark=imported("torch").backends.cudnn.benchmark,
    )
    # An epoch that never ends, since a scheduler may then ask for a validation metric.
    batches = (copy.copy(batch) for _ in range((probing.STEPS + 1) * accumulation))
    try:
        twin.fit(module, batches)
    finally:
        module.zero_grad()
