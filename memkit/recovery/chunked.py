"""``chunked``."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from memkit.recovery import attempts, nested
from memkit.recovery.splitter import Splitter

F = TypeVar("F", bound=Callable[..., Any])

_KEEP_LESS = " The finished pieces' outputs take the room: move each to the host, and turn gradients off."


def chunked(function: F) -> F:
    """Wrap an inference function so that it runs a batch in as few pieces as fit, with the same result.

    The positional arguments are cut along their first axis, and keyword arguments go to every piece whole. A call with
    only keyword arguments has those cut. The function must treat each row by itself.
    """
    if not callable(function):
        raise TypeError(f"chunked takes a function or a model, not {type(function).__name__}")
    splitter = Splitter()

    @functools.wraps(function, updated=())  # a model's __dict__ is not the wrapper's
    def run(*arguments: Any, **options: Any) -> Any:
        batch, shared = ((arguments, {}), options) if arguments else (((), options), {})
        rows = nested.count_rows(batch)
        outputs: list[Any] = []
        sizes: list[int] = []
        waiting = splitter.bounds(0, rows)[::-1]
        while waiting:
            start, stop = waiting.pop()
            if (
                not waiting
                and stop - start > 1
                and set(sizes) == {stop - start}
                and nested.is_square(outputs[0], sizes[0])
            ):
                # Pieces of one size cannot show which axis has the rows.
                waiting.append((middle := (start + stop) // 2, stop))
                stop = middle
            try:
                outputs.append(
                    _finished(function, batch if stop - start == rows else nested.cut(batch, start, stop), shared)
                )
                sizes.append(stop - start)
                continue
            except Exception as error:
                if not splitter.shrink(error, stop - start, rows, _KEEP_LESS if outputs else ""):
                    raise
            attempts.free_memory()
            waiting = splitter.bounds(start, rows)[::-1]
        try:
            return outputs[0] if len(outputs) == 1 else nested.join(outputs, sizes)
        except Exception as error:
            if attempts.curable(error):
                attempts.add_diagnosis(error, f"Every piece ran, but joining them does not fit.{_KEEP_LESS}")
            raise

    return cast(F, run)


def _finished(function: Callable[..., Any], piece: tuple[Any, Any], shared: dict[str, Any]) -> Any:
    output = function(*piece[0], **piece[1], **shared)
    nested.wait_for(output)
    return output
