"""Transformers' ``Trainer``: its ``training_step`` and ``prediction_step`` go through the guard."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from memkit.model import MemkitError
from memkit.plugins import Piece, StepGuard, equal_pieces, imported, replaced
from memkit_torch import internals
from memkit_torch.distributed import Replicas
from memkit_torch.trainers import probing
from memkit_torch.trainers.means import Means, weighted_mean
from memkit_torch.trainers.ranks import COMMUNICATES, Ranks

_COMPARES_ROWS = "its loss compares the rows of a batch with each other"
_GENERATES = "it generates and keeps samples inside a step"
_UNSAFE_SUBCLASSES = {
    "SentenceTransformerTrainer": _COMPARES_ROWS,
    "KTOTrainer": _COMPARES_ROWS,
    "GRPOTrainer": _GENERATES,
    "RLOOTrainer": _GENERATES,
    "OnlineDPOTrainer": _GENERATES,
}
_PADDING = -100  # as Trainer pads the outputs of batches of unequal length


class TransformersKind:
    module = "transformers.trainer"
    class_name = "Trainer"
    methods = ("train", "evaluation_loop")

    def check(self, trainer: Any, arguments: Sequence[Any]) -> None:
        if found := next(_unsafe_features(trainer), None):
            raise MemkitError(f"protect cannot split the steps of {found[0]}: {found[1]}.")
        Replicas.of(trainer.model, "protect")

    def protecting(self, trainer: Any, method: str, guard: StepGuard) -> AbstractContextManager[object]:
        if method == "train":
            return replaced(trainer, training_step=_Training(trainer, guard).step)
        return _Evaluation(trainer, guard).hooks()

    def settings(self, trainer: Any, phase: str, rows: int, fitting_rows: int) -> str:
        cards = max(trainer.args.n_gpu, 1)  # under DataParallel, a batch has the rows of all cards
        if phase != "train":
            return f"TrainingArguments(per_device_eval_batch_size={max(fitting_rows // cards, 1)})"
        size, pieces = equal_pieces(trainer.args.per_device_train_batch_size, max(fitting_rows // cards, 1))
        steps = pieces * trainer.args.gradient_accumulation_steps
        return f"TrainingArguments(per_device_train_batch_size={size}, gradient_accumulation_steps={steps})"

    @contextmanager
    def trials(self, trainer: Any, data: Sequence[Any]) -> Iterator[tuple[Callable[[int], object], int | None]]:
        if len(data) > 1:
            raise TypeError("With a Trainer, give find_batch_size one dataset, or none to use its train_dataset.")
        probing.refuse_ranks(trainer.args.world_size)
        with replaced(trainer, train_dataset=data[0] if data else trainer.train_dataset):
            loader = trainer.get_train_dataloader()
        cards = max(trainer.args.n_gpu, 1)
        with probing.undone(trainer.model, [trainer.optimizer, trainer.accelerator.scaler]):
            rows = probing.LongestRows(loader)
            yield lambda size: _train_briefly(trainer, rows.batch(size * cards)), rows.count


def _unsafe_features(trainer: Any) -> Iterator[tuple[str, str]]:
    optimizer = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    if trainer.is_deepspeed_enabled:
        yield "DeepSpeed", COMMUNICATES
    if trainer.is_fsdp_enabled:
        yield "FSDP", COMMUNICATES
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
        yield "tensor or context parallelism", COMMUNICATES
    if "lomo" in optimizer or "layerwise" in optimizer:
        yield f"the optimizer {optimizer}", "it updates the weights during the backward pass"
    if trainer.can_return_loss:
        yield type(trainer.model).__name__, _COMPARES_ROWS
    for kind in type(trainer).__mro__:
        if kind.__name__ in _UNSAFE_SUBCLASSES:
            yield kind.__name__, _UNSAFE_SUBCLASSES[kind.__name__]


def _share_of(items: Any, piece: Piece) -> Any:
    """A loss that divides by the items of the whole step then counts by its share of the rows, like any other."""
    return items if items is None or piece.share == 1 else items * piece.share


class _Training:
    def __init__(self, trainer: Any, guard: StepGuard) -> None:
        self._trainer, self._guard, self._plain_step = trainer, guard, trainer.training_step
        self._means, self._ranks = Means(), Ranks()
        self._accumulates = False

    def step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        accelerator = self._trainer.accelerator
        plain_backward = accelerator.backward

        def run_piece(piece: Piece, is_rehearsal: bool) -> Any:
            def backward(loss: Any, **options: Any) -> None:
                if not is_rehearsal:
                    plain_backward(loss if piece.share == 1 else loss * piece.share, **options)

            with replaced(accelerator, backward=backward):
                return self._plain_step(model, piece.cut(), _share_of(num_items_in_batch, piece))

        def attempt(pieces: Sequence[Piece]) -> Any:
            losses = self._means.run(pieces, run_piece)
            return losses and weighted_mean(losses, pieces)

        accumulates, self._accumulates = self._accumulates, not accelerator.sync_gradients
        with self._ranks.step(model, trains=True, syncs_buffers=not accumulates, reduces=accelerator.sync_gradients):
            return self._guard.run("train", inputs, attempt, model.zero_grad, accumulates=accumulates)


class _Evaluation:
    def __init__(self, trainer: Any, guard: StepGuard) -> None:
        self._trainer, self._guard, self._plain_step = trainer, guard, trainer.prediction_step
        self._preprocess = trainer.preprocess_logits_for_metrics
        self._means = Means()
        self._was_split = False

    @contextmanager
    def hooks(self) -> Iterator[None]:
        preprocess = self._preprocess and self._preprocess_once
        container_type = _host_container_type(imported("transformers.trainer_pt_utils").EvalLoopContainer)
        with (
            replaced(self._trainer, prediction_step=self._step, preprocess_logits_for_metrics=preprocess),
            replaced(imported("transformers.trainer"), EvalLoopContainer=container_type),
        ):
            yield

    def _preprocess_once(self, logits: Any, labels: Any) -> Any:
        """A split batch's logits have been through it piece by piece, since together they may not fit."""
        return logits if self._was_split else self._preprocess(logits, labels)

    def _step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        items = internals.count_items(trainer, inputs)  # once, since it gathers from all ranks

        def run_piece(piece: Piece, is_rehearsal: bool) -> Any:
            with internals.items_counted(trainer, _share_of(items, piece)):
                loss, logits, labels = self._plain_step(model, piece.cut(), *args, **kwargs)
            if piece.share == 1 or logits is None or is_rehearsal:
                return loss, logits, labels
            return loss, _on_host(self._preprocess(logits, labels) if self._preprocess else logits), labels

        def attempt(pieces: Sequence[Piece]) -> Any:
            self._was_split = len(pieces) > 1
            outputs = self._means.run(pieces, run_piece)
            return outputs and (self._joined(outputs, pieces) if self._was_split else outputs[0])

        return self._guard.run("evaluate", inputs, attempt, undo=lambda: None)

    def _joined(self, outputs: list[Any], pieces: Sequence[Piece]) -> Any:
        losses, logits, labels = (None if column[0] is None else list(column) for column in zip(*outputs, strict=True))
        outputs.clear()
        joined, args = logits and _joined_logits(logits, pieces), self._trainer.args
        if args.world_size > 1 or args.batch_eval_metrics:
            joined = internals.map_tensors(lambda tensor: tensor.to(args.device), joined)
        return losses and weighted_mean(losses, pieces), joined, _concatenated(labels)


def _joined_logits(logits: list[Any], pieces: Sequence[Piece]) -> Any:
    """Beside its logits a model may return a single number for the batch, such as a router's loss."""
    if type(logits[0]) is tuple:
        columns = [list(column) for column in zip(*logits, strict=True)]
        logits.clear()
        return tuple(_joined_logits(column, pieces) for column in columns)
    return weighted_mean(logits, pieces) if getattr(logits[0], "ndim", None) == 0 else _concatenated(logits)


def _on_host(value: Any) -> Any:
    return internals.map_tensors(lambda tensor: tensor.cpu(), value)


@functools.cache
def _host_container_type(container_type: Any) -> Any:
    """Trainer's own way to the host, ``eval_accumulation_steps``, copies all earlier outputs again at every step."""

    class HostContainer(container_type):  # type: ignore[misc]
        def __init__(self, do_nested_concat: bool = True, padding_index: int = _PADDING) -> None:
            super().__init__(False, padding_index)
            self._joins = do_nested_concat

        def add(self, tensors: Any) -> None:
            super().add(_on_host(tensors))

        def get_arrays(self) -> Any:
            return _concatenated(super().get_arrays()) if self._joins else super().get_arrays()

    return HostContainer


def _concatenated(batches: list[Any] | None) -> Any:
    """Join neighbours until one is left. It is done in place, so that the parts are freed as it goes."""
    concatenate = imported("transformers.trainer_pt_utils").nested_concat
    while batches and len(batches) > 1:
        for index in range(len(batches) // 2):
            batches[index : index + 2] = [concatenate(*batches[index : index + 2], padding_index=_PADDING)]
    return batches[0] if batches else None


def _train_briefly(trainer: Any, batch: Any) -> None:
    """Run a twin of the trainer with no callbacks, which therefore neither logs nor saves nor evaluates."""
    twin = copy.copy(trainer)
    twin.args, twin.control, twin.callback_handler = map(copy.copy, (twin.args, twin.control, twin.callback_handler))
    twin.callback_handler.callbacks = []
    twin.model_init = twin.lr_scheduler = None
    accumulation = min(twin.args.gradient_accumulation_steps, probing.ACCUMULATED_STEPS)
    vars(twin.args).update(max_steps=probing.STEPS, gradient_accumulation_steps=accumulation)
    vars(twin.args).update(auto_find_batch_size=False, eval_on_start=False, push_to_hub=False)
    twin.get_train_dataloader = lambda: [batch] * (probing.STEPS * accumulation)
    try:
        twin.train()
    finally:
        trainer.model.zero_grad()
