"""Sums PyTorch's gradients over the pieces of a batch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from memkit._shipped import GradientStep
from memkit.plugins import imported
from memkit_torch import layers
from memkit_torch.distributed import Replicas


def gradient_step(model: object) -> GradientStep | None:
    return _SummedGradients(model) if isinstance(model, imported("torch").nn.Module) else None


class _SummedGradients:
    """Gradients gather in ``.grad``, as in a plain step. Those already there are set aside until the step ends."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._replicas = Replicas.of(model, "accumulate")
        self._bypass = ExitStack()
        self._earlier: dict[Any, Any] = {}
        self._loss: Any = None
        self._outsiders: list[Any] | None = None
        """Parameters that the loss uses and the model does not own, such as a learnt temperature."""

    def mixing_layer(self) -> str | None:
        return layers.mixing_layer(self._model)

    def variables(self) -> list[Any]:
        return [*self._model.parameters(), *self._model.buffers()]

    def measure(self, compute_loss: Callable[[], Any], scale: Callable[[Any], Any] | None) -> tuple[Any, list[Any]]:
        if scale is None:
            return _without_graph(compute_loss), []
        self.discard()
        loss = self._differentiate(compute_loss, 1.0, scale, is_split=True)
        weights = (*_trainable(self._model), *(self._outsiders or ()))
        return loss, [None if weight.grad is None else weight.grad.to_dense() for weight in weights]

    def begin(self) -> None:
        if self._replicas:
            self._bypass.enter_context(self._replicas.bypassed())
            self._replicas.sync_buffers()
        self._set_aside([*_trainable(self._model), *(self._outsiders or ())])

    def _set_aside(self, leaves: list[Any]) -> None:
        for leaf in leaves:
            if leaf not in self._earlier:
                self._earlier[leaf], leaf.grad = leaf.grad, None

    def add(self, compute_loss: Callable[[], Any], factor: float, scale: Callable[[Any], Any]) -> None:
        part = self._differentiate(compute_loss, factor, scale, is_split=factor != 1)
        part = part.float() if part.element_size() < 4 else part
        self._loss = part if self._loss is None else self._loss + part

    def _differentiate(
        self, compute_loss: Callable[[], Any], factor: float, scale: Callable[[Any], Any], *, is_split: bool
    ) -> Any:
        torch = imported("torch")
        loss = compute_loss()
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError("loss_function must return the piece's mean loss, as a tensor with one element")
        if factor != 1:
            loss = loss * factor
        if is_split or self._outsiders is None:  # walking the graph of every unsplit step would cost too much
            outsiders = [leaf for leaf in _leaves(loss) if leaf not in self._earlier]
            self._set_aside(outsiders)
            self._outsiders = [*(self._outsiders or ()), *(t for t in outsiders if isinstance(t, torch.nn.Parameter))]
        with torch.autocast(loss.device.type, enabled=False):
            scale(loss).backward()
        return loss.detach()

    def discard(self) -> None:
        self._loss = None
        for leaf in self._earlier:
            leaf.grad = None

    def finish(self, weight: float) -> tuple[Any, list[Any]]:
        loss = imported("torch").zeros(()) if self._loss is None else self._loss
        try:
            if self._replicas:
                loss = self._replicas.reduce(loss, weight)
        except BaseException:
            self.discard()
            raise
        finally:
            gradients = [parameter.grad for parameter in _trainable(self._model)]  # the step may have built it
            self._put_back()
        return loss, gradients

    def abandon(self) -> None:
        self.discard()
        self._put_back()
        if self._replicas:
            self._replicas.fail()

    def _put_back(self) -> None:
        self._bypass.close()
        for leaf, earlier in self._earlier.items():
            if earlier is not None:
                leaf.grad = earlier if leaf.grad is None else earlier.add_(leaf.grad)
        self._earlier, self._loss = {}, None


@contextmanager
def gradients_off() -> Iterator[None]:
    """In older versions, such as 2.8, autocast reuses a weight that it cast here, which then gets no gradient."""
    torch = imported("torch")
    try:
        with torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()


def _without_graph(compute_loss: Callable[[], Any]) -> Any:
    try:
        with gradients_off():
            return compute_loss()
    except RuntimeError as error:
        if "grad" not in str(error):  # as a loss that differentiates inside complains
            raise
    return compute_loss().detach()


def _trainable(model: Any) -> list[Any]:
    """In the order that the model's own optimizer expects, which for Keras is not that of ``parameters()``."""
    keras = imported("keras")
    if keras and isinstance(model, keras.layers.Layer):
        return [weight.value for weight in model.trainable_weights]
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _leaves(loss: Any) -> Iterator[Any]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(following for following, _ in node.next_functions)
            if type(node).__name__ == "AccumulateGrad":
                yield node.variable
