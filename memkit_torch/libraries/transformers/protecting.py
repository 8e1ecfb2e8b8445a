"""Transformers' ``Trainer``: its ``training_step`` and ``prediction_step`` go through the guard."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from memkit._shipped import Piece, Redoable, StepGuard, replaced
from memkit.plugins import equal_pieces, imported
from memkit_torch import internals
from memkit_torch.distributed import Ranks
from memkit_torch.gradients import gradients_off
from memkit_torch.libraries import probing
from memkit_torch.libraries.transformers import splittable

_PADDING = -100  # as Trainer pads the outputs of batches of unequal length, and marks the labels to leave out


class TransformersKind:
    module = "transformers.trainer"
    class_name = "Trainer"
    methods = ("train", "evaluation_loop")

    def check(self, trainer: Any) -> None:
        """What cannot be split can still spill."""

    @contextmanager
    def protecting(self, trainer: Any, method: str, guard: StepGuard) -> Iterator[None]:
        trains = method == "train"
        with ExitStack() as stack:
            if not trains:
                container_type = _host_container_type(imported("transformers.trainer_pt_utils").EvalLoopContainer)
                stack.enter_context(replaced(imported("transformers.trainer"), EvalLoopContainer=container_type))
            if danger := splittable.danger(trainer):
                stack.enter_context(guard.unsplit(danger, may_insist=False))
            elif guard.exact and (obstacle := splittable.obstacle(trainer, trains=trains)):
                stack.enter_context(guard.unsplit(obstacle, may_insist=True))
            else:
                stack.enter_context((_Training if trains else _Evaluation)(trainer, guard).hooks())
            yield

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


def _share_of(items: Any, share: float) -> Any:
    """A loss that divides by the items of the whole step is then a mean over its own, like any other."""
    return items if items is None or share in (0, 1) else items * share


def _weighings(trainer: Any, inputs: Any) -> list[Callable[[Any], float] | None]:
    if not isinstance(inputs, Mapping) or not isinstance(inputs.get("labels"), imported("torch").Tensor):
        return [None]

    def count(skipped: int, rows: Any) -> float:
        labels = rows["labels"]
        return float(((labels[:, skipped:] if labels.ndim > 1 else labels) != _PADDING).sum())

    # A language model predicts no label for its first token.
    shifts = (1, 0) if internals.shifts_labels(trainer) else (0, 1)
    return [*(functools.partial(count, skipped) for skipped in shifts), None]


def _traits(purpose: str, inputs: Any) -> set[object]:
    """The fields, and those in which some rows leave out more than others. Only then does a wrong weighing show."""
    torch = imported("torch")
    found: set[object] = {(purpose, *inputs)}
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.ndim and not value.is_floating_point():
            rows = value.reshape(len(value), -1)
            marks = {"ignored": rows < 0, "first ignored": rows[:, :1] < 0, "zero": rows == 0, "void": rows == 255}
            found |= {(name, mark) for mark, mask in marks.items() if len(mask.sum(1).unique()) > 1}
    return found


def _redoable(trainer: Any, inputs: Any, purpose: str, **parts: Any) -> Redoable:
    state = functools.partial(_buffers, trainer.model)
    return Redoable(
        weighings=_weighings(trainer, inputs), traits=functools.partial(_traits, purpose), state=state, **parts
    )


def _buffers(model: Any) -> list[Any]:
    """Those that are saved with the model. The others are caches, such as of rotary angles."""
    saved = model.state_dict()
    return [buffer for name, buffer in model.named_buffers() if name in saved]


def _mean(values: Sequence[Any], pieces: Sequence[Piece]) -> Any:
    return sum(value * piece.share for value, piece in zip(values, pieces, strict=True) if piece.share)


class _Training:
    def __init__(self, trainer: Any, guard: StepGuard) -> None:
        self._trainer, self._guard, self._plain_step = trainer, guard, trainer.training_step
        self._ranks = Ranks()
        self._accumulates = False

    def hooks(self) -> AbstractContextManager[None]:
        return replaced(self._trainer, training_step=self._step)

    def _step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        accelerator = self._trainer.accelerator
        plain_backward = accelerator.backward

        def run(rows: Any, items: Any, factor: float) -> Any:
            def backward(loss: Any, **options: Any) -> None:
                if factor:
                    plain_backward(loss * factor, **options)

            with (
                replaced(accelerator, backward=backward),
                imported("torch").enable_grad() if factor else gradients_off(),
            ):
                return self._plain_step(model, rows, items)

        def attempt(pieces: Sequence[Piece]) -> Any:
            if len(pieces) == 1:
                return self._plain_step(model, pieces[0].cut(), num_items_in_batch)
            counted = [piece for piece in pieces if piece.share]
            losses = [run(piece.cut(), _share_of(num_items_in_batch, piece.share), piece.share) for piece in counted]
            return _mean(losses, counted)

        def measure(rows: Any, weight: float, with_gradients: bool) -> tuple[Any, list[Any]]:
            model.zero_grad()
            loss = run(rows, None if num_items_in_batch is None else weight, float(with_gradients))
            return loss, [parameter.grad for parameter in model.parameters()]

        accumulates, self._accumulates = self._accumulates, not accelerator.sync_gradients
        parts = {"attempt": attempt, "undo": model.zero_grad, "loss": measure}
        step = _redoable(self._trainer, inputs, "gradients", trains=True, accumulates=accumulates, **parts)
        with self._ranks.step(model, syncs_buffers=not accumulates, reduces=accelerator.sync_gradients):
            return self._guard.run("train", inputs, step)


class _Evaluation:
    def __init__(self, trainer: Any, guard: StepGuard) -> None:
        self._trainer, self._guard, self._plain_step = trainer, guard, trainer.prediction_step
        self._preprocess = trainer.preprocess_logits_for_metrics
        self._was_split = False

    def hooks(self) -> AbstractContextManager[None]:
        preprocess = self._preprocess and self._preprocess_once
        return replaced(self._trainer, prediction_step=self._step, preprocess_logits_for_metrics=preprocess)

    def _preprocess_once(self, logits: Any, labels: Any) -> Any:
        """A split batch's logits have been through it piece by piece, since together they may not fit."""
        return logits if self._was_split else self._preprocess(logits, labels)

    def _step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        items = internals.count_items(trainer, inputs)  # once, since it gathers from all ranks

        def run_whole(rows: Any, items: Any) -> Any:
            with internals.items_counted(trainer, items):
                return self._plain_step(model, rows, *args, **kwargs)

        def run(rows: Any, items: Any) -> Any:
            loss, logits, labels = run_whole(rows, items)
            if logits is not None and self._preprocess:
                logits = self._preprocess(logits, labels)
            return loss, _on_host(logits), labels

        def attempt(pieces: Sequence[Piece]) -> Any:
            self._was_split = len(pieces) > 1
            if not self._was_split:
                return run_whole(pieces[0].cut(), items)
            return self._joined([run(piece.cut(), _share_of(items, piece.share)) for piece in pieces], pieces)

        def measure(rows: Any, weight: float, with_gradients: bool) -> tuple[Any, list[Any]]:
            loss = run_whole(rows, None if items is None else weight)[0]
            return imported("torch").zeros(()) if loss is None else loss, []

        parts = {"attempt": attempt, "loss": measure, "outputs": lambda rows: run(rows, items)[1]}
        purpose = repr((args, kwargs))  # such as the loss alone, or the logits too
        return self._guard.run("evaluate", inputs, _redoable(trainer, inputs, purpose, **parts))

    def _joined(self, outputs: list[Any], pieces: Sequence[Piece]) -> Any:
        losses, logits, labels = (None if column[0] is None else list(column) for column in zip(*outputs, strict=True))
        outputs.clear()
        args = self._trainer.args
        generates = getattr(args, "predict_with_generate", False)  # its rows are padded with a token of its own
        joined = logits and (self._guard.join if generates else _joined_logits)(logits, pieces)
        if args.world_size > 1 or args.batch_eval_metrics:
            joined = internals.map_tensors(lambda tensor: tensor.to(args.device), joined)
        return losses and _mean(losses, pieces), joined, _concatenated(labels)


def _joined_logits(logits: list[Any], pieces: Sequence[Piece]) -> Any:
    """Beside its logits a model may return a single number for the batch, such as a router's loss."""
    if type(logits[0]) is tuple:
        columns = [list(column) for column in zip(*logits, strict=True)]
        logits.clear()
        return tuple(_joined_logits(column, pieces) for column in columns)
    return _mean(logits, pieces) if getattr(logits[0], "ndim", None) == 0 else _concatenated(logits)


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
