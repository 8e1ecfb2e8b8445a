"""What a Lightning step does beside its loss. A failed attempt must leave none of it, and pieces must count once."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from memkit.plugins import Piece, imported, replaced
from memkit_torch.trainers.means import weighted_mean


def metrics_of(module: Any) -> list[Any]:
    torchmetrics = imported("torchmetrics")
    return [part for part in module.modules() if torchmetrics and isinstance(part, torchmetrics.Metric)]


class _Logged(NamedTuple):
    piece: Piece
    value: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


class Effects:
    """One step's calls of ``self.log``, its updates of metrics, and what it appends to the module's lists."""

    def __init__(self, module: Any, metrics: Sequence[Any]) -> None:
        self._module = module
        self._states = [(metric, _copied(metric.metric_state)) for metric in metrics]
        self._lengths = [(value, len(value)) for value in vars(module).values() if type(value) is list]
        self._logged: dict[tuple[str, int], list[_Logged]] = defaultdict(list)
        self._has_run = self._is_committed = False

    def recording(self, piece: Piece) -> AbstractContextManager[None]:
        self._has_run = True
        calls: Counter[str] = Counter()

        def log(name: str, value: Any, *args: Any, **options: Any) -> None:
            calls[name] += 1
            self._logged[name, calls[name]].append(_Logged(piece, value, args, options))

        return replaced(self._module, log=log)

    def undo(self) -> None:
        """A step that is run again only for its gradients is cleared up by the undoing of the step that follows."""
        self._logged.clear()
        if self._has_run and not self._is_committed:
            self.restore()

    def restore(self) -> None:
        for metric, state in self._states:
            for name, value in _copied(state).items():
                setattr(metric, name, value)
        for values, length in self._lengths:
            del values[length:]

    def commit(self) -> None:
        self._is_committed = True
        for (name, _), calls in self._logged.items():
            options = calls[0].options
            if options.get("batch_size") is not None:
                options = options | {"batch_size": _batch_size(calls)}
            self._module.log(name, _combined(calls), *calls[0].args, **options)
        self._logged.clear()


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(value) if isinstance(value, list) else value.clone() for name, value in state.items()}


def _batch_size(calls: list[_Logged]) -> int:
    return sum(call.options["batch_size"] for call in calls)


def _combined(calls: list[_Logged]) -> Any:
    values = [call.value for call in calls]
    if len(values) == 1 or isinstance(values[0], imported("torch").nn.Module):  # a metric has seen every piece
        return values[0]
    reduction = calls[0].options.get("reduce_fx", "mean")
    by_name = {"sum": sum, "max": max, "min": min}
    if combine := by_name.get(getattr(reduction, "__name__", reduction)):
        return combine(values)  # type: ignore[operator]
    return weighted_mean(values, [call.piece for call in calls])
