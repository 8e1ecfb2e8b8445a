"""``Trainer``: what it was doing, and its own arguments for each remedy."""

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve

from memkit.model import Phase, Remedy
from memkit.model import format_size as size
from memkit.plugins import Advice, Case, Footprint, Workload, equal_pieces, keyword_remedy
from memkit_torch.batches import tensors_in
from memkit_torch.libraries.transformers import models, splittable
from memkit_torch.libraries.transformers.loading import sixteen_bits
from memkit_torch.remedies import ONLY_FOR_A_MEAN, SPILL, SPLIT, has_bfloat16, in_pieces
from memkit_torch.sizing.optimizers import with_adafactor
from memkit_torch.spill import prospects

NO_BATCH_FITS = "accelerate-no-batch"
_TRAINER = r"transformers/trainer(?:_seq2seq|_pt_utils)?\.py:"
_CONTRASTIVE = r"(?i)sentence_transformers/.*/\w*(?:negatives|gist|batch_?(?:all|hard|semi)|cosent|angle)\w*\.py:"
_GATHERING = r"trainer_pt_utils\.py:(?:nested_concat|\w+_pad_and_concatenate)"
_PHASES: dict[str, Phase] = {
    r"_save\w*|save_model": "save",
    r"_load_\w+": "load",
    r"predict": "predict",
    r"evaluat\w+|prediction_step|nested_concat|\w+_pad_and_concatenate": "evaluate",
    r"train|training_step|compute_loss|_inner_training_loop|_run_epoch": "train",
}
# A batch with this many times the usual tokens is an outlier, not the top of the usual range.
_LONG_BATCH = 2
# Trainer counts six operations for each token and weight.
_OPERATIONS = 6


def is_running(case: Case) -> bool:
    return case.failure.format == NO_BATCH_FITS or bool(case.trace.find(_TRAINER))


def _variable(case: Case, name: str, function: str = r"\w+") -> Any:
    """From the innermost of the trainer's frames that has it."""
    frames = [frame for frame in case.trace.frames if frame.matches(rf"transformers/trainer\.py:{function}:")]
    return next((frame.variables[name] for frame in reversed(frames) if name in frame.variables), None)


def recognise(case: Case) -> Workload:
    phase = next((phase for name, phase in _PHASES.items() if case.trace.find(f"{_TRAINER}(?:{name}):")), None)
    if case.failure.format == NO_BATCH_FITS:
        return Workload(phase="train", batch_size=1)
    if phase in ("save", "load"):
        explanation = f"Trainer is {'saving' if phase == 'save' else 'restoring'} a checkpoint"
        return Workload(phase=phase, situation="checkpoint", explanation=explanation)
    trainer, inputs = _variable(case, "self"), _variable(case, "inputs")
    if trainer is None or not isinstance(inputs, Mapping):
        return _by_the_log(case, evolve(_gathered(case) or models.logits(case, None, {}), phase=phase))
    args, first = trainer.args, next((tensor for tensor in tensors_in(inputs) if tensor.ndim), None)
    situation = _long_batch(trainer, inputs) if phase == "train" else _gathered(case)
    workload = evolve(
        situation or models.logits(case, trainer.model, inputs),
        phase=phase,
        batch_size=None if first is None else len(first) // max(args.n_gpu, 1),
        mixed_precision=bool(args.bf16 or args.fp16),
        checkpointing=bool(getattr(args, models.checkpointing_name(case)) or models.is_checkpointing(trainer.model)),
        model=trainer.model,
        optimizer=trainer.optimizer,
    )
    # A subclass with a loss of its own may call the model in any way, so then the frames must show how.
    is_stock = type(trainer).compute_loss.__module__.startswith("transformers.")
    return evolve(workload, inputs=dict(inputs)) if is_stock and args.n_gpu <= 1 else workload


def _by_the_log(case: Case, workload: Workload) -> Workload:
    """With the arguments that the log prints."""
    trace, kind = case.trace, "train" if workload.phase == "train" else "eval"
    batch = trace.number(f"per_device_{kind}_batch_size")
    if workload.phase == "train":
        batch = batch or trace.number("[Bb]atch size per device")
    return evolve(
        workload,
        batch_size=int(batch) if batch else None,
        mixed_precision=trace.is_on("bf16") or trace.is_on("fp16") or None,
        checkpointing=trace.is_on("(?:gradient|activation)_checkpointing") or None,
    )


def _long_batch(trainer: Any, inputs: Mapping[str, Any]) -> Workload | None:
    """The count of operations tells how large the batches that passed were, without a look at the data."""
    model, state, args = trainer.model, trainer.state, trainer.args
    ids = inputs.get(getattr(model, "main_input_name", "input_ids"))
    if ids is None or ids.ndim != 2 or not state.global_step or not hasattr(model, "num_parameters"):
        return None
    operations = state.total_flos / args.world_size + trainer.current_flos
    tokens = operations / (_OPERATIONS * model.num_parameters(exclude_embeddings=True))
    usual = round(tokens / (state.global_step * args.gradient_accumulation_steps * len(ids)))
    if not usual or ids.shape[1] < _LONG_BATCH * usual:
        return None
    explanation = (
        f"the batch at step {state.global_step + 1:,} is padded to {ids.shape[1]:,} tokens, and those that passed "
        f"averaged {usual:,}"
    )
    return Workload(situation="long_batch", explanation=explanation)


def _outputs(case: Case) -> Any:
    """What evaluation has gathered so far, or else the batch's own output."""
    container = _variable(case, "all_preds", "evaluation_loop")
    gathered = getattr(container, "tensors", None)
    return _variable(case, "logits", "evaluation_loop") if gathered is None else gathered


def _gathered(case: Case) -> Workload | None:
    outputs = tensors_in(_outputs(case))
    held, rows = sum(tensor.nbytes for tensor in outputs), _variable(case, "observed_num_examples")
    # Joining two tensors needs room for both and for the result.
    if not case.trace.find(_GATHERING) and not (held and held > (case.capacity_bytes or 0) / 4):
        return None
    explanation = "Trainer keeps every batch's logits until the evaluation ends"
    if outputs and rows:
        explanation += f", and the first {len(outputs[0]):,} rows take {size(held)} ({' × '.join(_axes(outputs[0]))})"
    return Workload(situation="gathered_outputs", explanation=explanation)


def _axes(tensor: Any) -> list[str]:
    return [*(f"{length:,}" for length in tensor.shape), f"{tensor.element_size()} bytes"]


def advise(case: Case) -> Advice:
    args = getattr(_variable(case, "self"), "args", None)
    remedies = [*_for_outputs(case), *_for_the_batch(case, args), *_for_the_optimizer(case, args), *_switches(case)]
    ruled_out = ["fused_loss"] if getattr(args, "use_liger_kernel", False) else []
    optimizer = str(getattr(args, "optim", None) or case.trace.setting("optim"))
    if "adafactor" in optimizer.lower() or all(one.id != "lighter_optimizer" for one in remedies):
        ruled_out.append("lighter_optimizer")
    if case.failure.format == NO_BATCH_FITS:
        text = "No batch fits, so shrink what is left: the optimizer's state, the activations, or the sequences."
        settings = {"optim": '"adafactor"', models.checkpointing_name(case): True}
        remedies.append(keyword_remedy("shrink_the_rest", text + models.renamed(case), TrainingArguments=settings))
        ruled_out += ["checkpointing", "check_device"]
    if _is_splittable(case):
        ruled_out.append("spill")  # protect does that too, where it must
    else:
        ruled_out.append("split_batch")
        if not prospects.has_room_for_one_operation(case, _logit_bytes(case)):
            ruled_out.append("spill")
    return Advice(tuple(remedies), ruled_out=tuple(ruled_out))


def _is_splittable(case: Case) -> bool:
    trainer, inputs = _variable(case, "self"), _variable(case, "inputs")
    if trainer is None:
        return not case.trace.find(r"/trl/|/sentence_transformers/")
    rows = {len(tensor) for tensor in tensors_in(inputs) if tensor.ndim}
    trains = case.failure.phase == "train"
    return len(rows) <= 1 and not splittable.danger(trainer) and not splittable.obstacle(trainer, trains=trains)


def _logit_bytes(case: Case) -> int:
    """Where the model's own loss is reached, it holds them in 32 bits."""
    labels = (case.workload.inputs or {}).get("labels")
    words = getattr(models.text_config(case.workload.model), "vocab_size", None) or 0
    return int(4 * words * labels.numel()) if labels is not None and getattr(labels, "ndim", 0) == 2 else 0


def _for_outputs(case: Case) -> Iterator[Remedy]:
    if case.situation != "gathered_outputs":
        return
    outputs, trainer = _outputs(case), _variable(case, "self")
    to_the_host = {"eval_accumulation_steps": 1}
    words = getattr(models.text_config(getattr(trainer, "model", None)), "vocab_size", None)
    if (tensors := tensors_in(outputs)) and tensors[0].shape[-1] != words:
        text = "Move each batch's outputs to the host as they come."
        yield keyword_remedy("reduce_outputs", text, TrainingArguments=to_the_host)
        return
    logits = "(logits[0] if isinstance(logits, tuple) else logits)"
    if outputs is not None:
        logits = "logits[0]" if isinstance(outputs, tuple) else "logits"
    text = "Keep only the predicted token of each position. compute_metrics then gets token ids: remove its argmax."
    reduction = {"preprocess_logits_for_metrics": f"lambda logits, labels: {logits}.argmax(-1)"}
    yield keyword_remedy("reduce_outputs", text, Trainer=reduction)
    text = "If the metric needs the logits themselves, move them to the host as they come. They must fit in RAM."
    yield keyword_remedy("offload", text, TrainingArguments=to_the_host)


def _batch_arguments(case: Case, args: Any, most_rows: int) -> dict[str, int]:
    examples = args.per_device_train_batch_size if case.failure.phase == "train" else args.per_device_eval_batch_size
    # A preference trainer makes two rows of each example.
    most_rows = max(most_rows // max((case.workload.batch_size or 0) // examples, 1), 1)
    if case.failure.phase != "train":
        return {"per_device_eval_batch_size": most_rows}
    if _compares_rows(case):
        return {"per_device_train_batch_size": most_rows}
    rows, pieces = equal_pieces(args.per_device_train_batch_size * args.gradient_accumulation_steps, most_rows)
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": pieces}


def _batch_arguments_for(case: Case, args: Any, footprint: Footprint) -> dict[str, int]:
    """What the batch must become for another change to be enough. Nothing, if it can stay."""
    most_rows = footprint.most_rows(case.capacity_bytes or 0)
    return _batch_arguments(case, args, most_rows) if most_rows and most_rows < (case.workload.batch_size or 0) else {}


def _for_the_batch(case: Case, args: Any) -> Iterator[Remedy]:
    is_training, footprint = case.failure.phase == "train", case.workload.footprint
    if is_training and _compares_rows(case):
        yield from _for_a_contrastive_loss(case)
    elif args is None or not case.fitting_batch:
        text = "Lower per_device_eval_batch_size."
        if is_training:
            text = "Lower per_device_train_batch_size, and raise gradient_accumulation_steps by the same factor."
        if args is None and not case.workload.batch_size:
            text += " If it is 1 already, shorten the sequences."
        yield Remedy("smaller_batch", text)
    else:
        arguments = _batch_arguments(case, args, case.fitting_batch)
        text = _keeping_the_batch(case, args, arguments) if is_training else "Evaluate in batches that fit."
        yield keyword_remedy("smaller_batch", text, TrainingArguments=arguments)
    if args is not None and footprint and footprint.row_bytes and case.situation == "attention_scores":
        fused = evolve(footprint, row_bytes=footprint.row_bytes - footprint.score_bytes, hole_bytes=0)
        if arguments := _batch_arguments_for(case, args, fused):
            yield models.fused_attention(case, TrainingArguments=arguments)


def _keeping_the_batch(case: Case, args: Any, arguments: Mapping[str, int]) -> str:
    effective = args.per_device_train_batch_size * args.gradient_accumulation_steps
    rows, pieces = arguments.values()
    is_stock = not splittable.foreign_code(_variable(case, "self"))
    return in_pieces(effective, rows, pieces) + ("" if is_stock else ONLY_FOR_A_MEAN)


def _compares_rows(case: Case) -> bool:
    model = case.workload.model
    return bool(case.trace.find(_CONTRASTIVE)) or (model is not None and splittable.compares_rows(model))


def _for_a_contrastive_loss(case: Case) -> Iterator[Remedy]:
    """Accumulation would not bring back the other rows, which are each row's negatives."""
    if frame := case.trace.find(r"(?i)sentence_transformers/.*/(?:multiple_?negatives_?ranking|gist_?embed)\w*\.py:"):
        loss = "GISTEmbedLoss(model, guide" if "gist" in frame.file.lower() else "MultipleNegativesRankingLoss(model"
        text = "Keep the batch and its negatives with the library's cached loss, which embeds a few rows at a time."
        yield Remedy("cached_loss", text, f"loss = losses.Cached{loss}, mini_batch_size={case.fitting_batch or 8})")
    text = (
        "Lower per_device_train_batch_size. The loss then compares fewer rows, which accumulation does not make up for."
    )
    sizes = {"TrainingArguments": {"per_device_train_batch_size": case.fitting_batch}} if case.fitting_batch else {}
    yield keyword_remedy("smaller_batch", text, **sizes)


def _for_the_optimizer(case: Case, args: Any) -> Iterator[Remedy]:
    footprint, capacity = case.workload.footprint, case.capacity_bytes or 0
    text = 'Use Adafactor, which keeps almost no state. With bitsandbytes, "adamw_8bit" keeps a quarter of Adam\'s.'
    settings: dict[str, object] = {"optim": '"adafactor"'}
    if args is None or footprint is None:
        yield keyword_remedy("lighter_optimizer", text, TrainingArguments=settings)
        return
    lighter = with_adafactor(footprint, case.workload.model)
    if lighter.fits(capacity):
        yield keyword_remedy(
            "lighter_optimizer", text, TrainingArguments=settings | _batch_arguments_for(case, args, lighter)
        )
        return
    halved = with_adafactor(footprint, case.workload.model, halved=True)
    if halved.fits(capacity) and all(weight.element_size() == 4 for weight in case.workload.model.parameters()):
        text = "Use Adafactor, which keeps almost no state, with weights in 16 bits, which round small updates away."
        settings |= _batch_arguments_for(case, args, halved)
        yield keyword_remedy("lighter_optimizer", text, TrainingArguments=settings, from_pretrained=sixteen_bits(case))


def _truncation(case: Case) -> Remedy:
    batch, ids = case.workload.batch_size, (case.workload.inputs or {}).get("input_ids")
    if ids is None or not batch or not case.fitting_batch:
        return Remedy("cap_lengths", "Truncate the few long texts, with the tokenizer's max_length.")
    code = f"tokenizer(..., truncation=True, max_length={ids.shape[1] * case.fitting_batch // batch})"
    return Remedy("cap_lengths", "Truncate the few long texts to a length at which the whole batch fits.", code)


def _switches(case: Case) -> Iterator[Remedy]:
    # Trainer scales the loss itself under fp16.
    precision = "fp16" if has_bfloat16(case) is False else "bf16"
    yield keyword_remedy("mixed_precision", "", TrainingArguments={precision: True})
    text = f"Recompute activations in the backward pass instead of keeping them.{models.renamed(case)}"
    yield keyword_remedy("checkpointing", text, TrainingArguments={models.checkpointing_name(case): True})
    yield SPLIT
    yield evolve(SPILL, code=SPLIT.code)
    yield _truncation(case)
    if case.failure.phase == "save":
        text = "Save without the optimizer's state. Training can then not be resumed from that checkpoint."
        yield keyword_remedy("checkpoint_on_host", text, TrainingArguments={"save_only_model": True})
