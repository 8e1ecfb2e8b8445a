"""Notices an out-of-memory error that the program catches, and then logs or exits on.

No exception hook sees such an error, and the launcher cannot read a terminal or the program's own log file.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from memkit.model import Diagnosis


def on_failure(tell: Callable[[Diagnosis], None]) -> None:
    """Pass on the diagnosis of the first such error that is logged, and of one that ``sys.exit`` is called for."""
    import wrapt

    has_told = False
    plain_exit = sys.exit

    def look() -> None:
        nonlocal has_told
        if not isinstance(error := sys.exc_info()[1], Exception):
            return
        with suppress(Exception):  # the program's own handling goes on, whatever happens here
            from memkit.diagnosis.api import diagnose

            if diagnosis := diagnose(error):
                has_told = True
                tell(diagnosis)

    @functools.wraps(plain_exit)
    def exit(status: Any = None, /) -> NoReturn:
        if status is not None and status != 0:
            look()
        plain_exit(status)

    def cover_logging(logging: Any) -> None:
        make_record = logging.getLogRecordFactory()

        def record(*arguments: Any, **options: Any) -> Any:
            made = make_record(*arguments, **options)
            # Only once, since a server may log thousands, and a diagnosis looks at every tensor.
            if not has_told and (made.levelno or 0) >= logging.ERROR:
                look()
            return made

        logging.setLogRecordFactory(record)

    sys.exit = exit
    wrapt.register_post_import_hook(cover_logging, "logging")
