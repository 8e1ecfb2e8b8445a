"""Programs that run a graph in a ``Session``: TensorFlow 1, and ``tf.compat.v1``."""

from collections.abc import Iterator

from memkit.model import Remedy
from memkit.plugins import Advice, Case, Workload
from memkit_tf.remedies import halving, stated_batch

_SESSION = r"python/client/session\.py"
_TENSORFLOW_1 = r"\(see above for traceback\)|\[\[Node: |Original stack trace for|Caused by op"
_SAVING = r"training/saver\.py:save:|save/SaveV2"
# DeepLab trains BatchNorm only with batches above this.
_BATCH_NORM_ROWS = 12


class SessionsBackend:
    name = "tf.compat.v1"
    module = None
    contract = 1

    def recognise(self, case: Case) -> Workload | None:
        if case.failure.framework != "tensorflow" or not (
            case.trace.find(_SESSION) or case.trace.mentions(_TENSORFLOW_1)
        ):
            return None
        # TensorFlow 2 keeps these words for its sessions, but names the Python that it runs on in its paths.
        is_old = not case.trace.is_live and case.trace.mentions(r"\(see above for traceback\)|\[\[Node: |Caused by op")
        is_old = is_old or not (case.trace.is_live or case.trace.mentions(r"(?i)python3\.?1\d"))
        if case.trace.mentions(_SAVING):
            explanation = "Saver is copying every variable to the host at once"
            return Workload(phase="save", situation="checkpoint", explanation=explanation, predates_memkit=is_old)
        phase = "train" if case.trace.mentions(r"gradients/|/Adam|/Momentum") else None
        return Workload(phase=phase, batch_size=_fed_rows(case), predates_memkit=is_old)  # type: ignore[arg-type]

    def advise(self, case: Case) -> Advice:
        return Advice(tuple(_remedies(case)), ruled_out=("split_batch", "mixed_precision", "checkpointing"))


def _fed_rows(case: Case) -> int | None:
    frame = case.trace.find(rf"{_SESSION}:run:")
    fed = (frame.variables.get("feed_dict") if frame else None) or {}
    return next((int(value.shape[0]) for value in fed.values() if getattr(value, "ndim", 0)), None)


def _remedies(case: Case) -> Iterator[Remedy]:
    batch = stated_batch(case)
    if batch and batch > 1 and case.trace.mentions(r"research[/\\]deeplab"):
        frozen = " --fine_tune_batch_norm=false" if batch // 2 <= _BATCH_NORM_ROWS else ""
        text = f"Use a batch below {batch}, and halve it again if that fails. A smaller --train_crop_size helps too."
        yield Remedy("smaller_batch", text, f"python train.py ... --train_batch_size={batch // 2}{frozen}")
    elif case.trace.find(_SESSION) and not case.trace.find("keras/") and batch and batch > 1:
        yield Remedy("smaller_batch", "", f"batch_size = {batch // 2}  # the rows in each feed_dict; {halving(batch)}")
    code = "results = [session.run(output, {x: data[i : i + 256]}) for i in range(0, len(data), 256)]"
    yield Remedy("stream_data", "", code)
    yield Remedy("lighter_optimizer", "", "optimizer = tf.compat.v1.train.GradientDescentOptimizer(learning_rate)")


backend = SessionsBackend()
