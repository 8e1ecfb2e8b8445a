"""Joins PyTorch's tensors and Transformers' containers, and saves the random state."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from memkit.plugins import imported


def is_array(value: object) -> bool:
    return isinstance(value, imported("torch").Tensor)


def tensors_in(value: object) -> list[Any]:
    """In lists, tuples and mappings. For a pasted traceback there are none, and PyTorch may not be there."""
    if isinstance(value, list | tuple):
        return [tensor for item in value if not isinstance(item, int | float | str) for tensor in tensors_in(item)]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return [value]
    return tensors_in(list(value.values())) if isinstance(value, Mapping) else []


def concatenate(arrays: Sequence[Any]) -> Any:
    return imported("torch").cat(list(arrays))


def wait_for(array: Any) -> None:
    """PyTorch allocates before it queues a kernel, so its failures are never late."""


def save_random_state(model: object) -> Callable[[], None]:
    torch = imported("torch")
    host = torch.get_rng_state()
    cards = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore() -> None:
        torch.set_rng_state(host)
        torch.cuda.set_rng_state_all(cards)

    return restore


def unpack(value: Any) -> tuple[Sequence[Any], Callable[[Sequence[Any]], Any]] | None:
    tokenizers = imported("transformers.tokenization_utils_base")
    if tokenizers and isinstance(value, tokenizers.BatchEncoding):
        # word_ids() and its like read the encodings, of which there is one for each row.
        return [value.data, value.encodings], lambda parts: type(value)(*parts, n_sequences=value.n_sequences)
    if not _is_cache(value):
        return None
    names = [name for name, part in vars(value).items() if _holds_rows(part)]

    def rebuild(parts: Sequence[Any]) -> Any:
        twin = copy.copy(value)
        for name, part in zip(names, parts, strict=True):
            setattr(twin, name, list(part) if isinstance(part, tuple) else part)
        return twin

    # As a list, two layers in a piece of two rows could be taken for one item a row.
    return [tuple(part) if isinstance(part := getattr(value, name), list) else part for name in names], rebuild


def _is_cache(value: object) -> bool:
    """Whether it is a cache of keys and values, or one layer of it."""
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def _holds_rows(part: Any) -> bool:
    if isinstance(part, list | dict):
        return any(map(_holds_rows, part.values() if isinstance(part, dict) else part))
    return _is_cache(part) or len(getattr(part, "shape", ())) > 1
