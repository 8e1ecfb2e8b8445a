"""What a Keras model needs on the device, from its layers' shapes. It runs nothing."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from memkit.model import Tensor
from memkit.plugins import Footprint, imported

# They return a view of their input.
_VIEWS = ("InputLayer", "Reshape", "Flatten", "Identity")
# They keep a mask, or their result before and after they scale it.
_KEEP_TWO = ("Dropout", "SpatialDropout1D", "SpatialDropout2D", "SeparableConv2D", "LayerNormalization")
# The backward pass needs only the result of these, so their layer keeps one tensor rather than two.
_IN_PLACE = ("linear", "relu", "sigmoid", "tanh", "softmax")
# A recurrent layer keeps about this many tensors of its width for each time step: the gates and the states.
_RECURRENT_TENSORS = 8
# The scores, their softmax and its dropout.
_SCORE_TENSORS = 3
# While one layer runs there are its input, its output, and each of them in cuDNN's layout.
_PASSING_TENSORS = 4
_OPTIMIZER_COPIES = {"SGD": 0, "Adafactor": 0, "RMSprop": 1, "Adagrad": 1, "Lion": 1}
_USUAL_COPIES = 2


class Output(NamedTuple):
    """What one layer makes for one row."""

    layer: str
    bytes: int
    kept_bytes: int
    """With what the layer keeps inside for the backward pass."""


class _UnknownError(Exception):
    """A shape is open, or a layer has parts that its output does not show."""


def tensor_of(variable: Any) -> Tensor:
    return Tensor(tuple(variable.shape), getattr(variable.dtype, "name", str(variable.dtype).removeprefix("torch.")))


def bytes_of(variables: Any) -> int:
    return sum(tensor_of(variable).bytes or 0 for variable in variables)


def outputs_of(model: Any) -> list[Output]:
    """Empty where the model is no graph of layers with fixed shapes."""
    try:
        return list(_outputs(model))
    except (_UnknownError, AttributeError, ValueError):
        return []


def _outputs(model: Any) -> Iterator[Output]:
    keras = imported("keras")
    if not model.outputs:
        raise _UnknownError
    for layer in getattr(model, "operations", None) or model.layers:
        if isinstance(layer, keras.Model):
            yield from _outputs(layer)
        elif type(layer).__name__ not in _VIEWS:
            size = _row_bytes(layer.output)
            yield Output(layer.name, size, size + _inner_bytes(layer, size))


def _row_bytes(tensors: Any) -> int:
    if isinstance(tensors, list | tuple):
        return sum(map(_row_bytes, tensors))
    if None in tensors.shape[1:]:
        raise _UnknownError
    return Tensor(tuple(tensors.shape[1:]), tensor_of(tensors).dtype).bytes or 0


def _inner_bytes(layer: Any, size: int) -> int:
    layers = imported("keras").layers
    if isinstance(layer, layers.MultiHeadAttention):
        length, width = layer.output.shape[1], size // math.prod(layer.output.shape[1:])
        config = layer.get_config()
        return int(width * length * config["num_heads"] * (_SCORE_TENSORS * length + 4 * config["key_dim"]))
    if isinstance(layer, layers.RNN | layers.Bidirectional):
        return _RECURRENT_TENSORS * size * (1 if layer.return_sequences else layer.input.shape[1])
    if not type(layer).__module__.startswith("keras.") or isinstance(layer, layers.Wrapper):
        raise _UnknownError
    activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
    return size if type(layer).__name__ in _KEEP_TWO or activation not in _IN_PLACE else 0


def row_bytes(outputs: list[Output], *, is_training: bool) -> int:
    largest = max(output.bytes for output in outputs)
    if not is_training:
        return max(_PASSING_TENSORS * largest, *(output.kept_bytes for output in outputs))
    return sum(output.kept_bytes for output in outputs) + (_PASSING_TENSORS - 1) * largest


def inner_optimizer(model: Any) -> Any:
    optimizer = getattr(model, "optimizer", None)
    return getattr(optimizer, "inner_optimizer", optimizer)


def fixed_part(model: Any, *, is_training: bool) -> Footprint:
    optimizer = inner_optimizer(model)
    existing = bytes_of(optimizer.variables) if getattr(optimizer, "built", False) else 0
    if not is_training:
        return Footprint(weight_bytes=bytes_of(model.weights), optimizer_bytes=existing)
    trained = bytes_of(model.trainable_weights)
    copies = _OPTIMIZER_COPIES.get(type(optimizer).__name__, _USUAL_COPIES) + bool(getattr(optimizer, "momentum", 0))
    return Footprint(
        weight_bytes=bytes_of(model.weights),
        gradient_bytes=trained,
        optimizer_bytes=max(existing, copies * trained),
        update_bytes=max((bytes_of([weight]) for weight in model.trainable_weights), default=0),
    )
