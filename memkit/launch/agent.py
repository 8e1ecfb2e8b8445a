"""What ``memkit run`` does inside each Python process. It reports back through the launchers' mailboxes."""

import atexit
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from memkit.inspection.growth import track_steps
from memkit.inspection.notes import recovering
from memkit.invocation.launch import launch
from memkit.invocation.parsers import listen_to_parsers
from memkit.model import Diagnosis
from memkit.placement import JOB
from memkit.processes.messages import Mailbox
from memkit.watching import hooks

# A cap that does not hold shows for as long as the framework runs, so a slow look finds it.
_BREACH_SECONDS = 2


def start(settings: dict[str, Any]) -> None:
    """``settings`` has the fields of ``memkit.launch.settings.Settings``."""
    launch().command = settings["command"]
    listen_to_parsers()
    agent = _Agent([Mailbox(folder) for folder in settings["mailboxes"]])
    if settings["report"]:
        agent.record()
    if settings["limit"] or settings["granted"]:
        from memkit.limits.api import impose

        impose(granted=settings["granted"], **settings["limit"])
    if settings["limit"]:
        agent.guard_cap()
    if settings["recover"]:
        from memkit.recovery.protect import protect_all

        protect_all(not settings["inexact"], "add --inexact to memkit run --recover")
    if JOB in os.environ:
        from memkit.placement.membership import membership

        membership().join()


class _Agent:
    def __init__(self, mailboxes: list[Mailbox]) -> None:
        self._mailboxes = mailboxes
        self._watch: Any = None
        self._has_explained = False
        self._breaches: list[str] = []
        self._tell("started")
        hooks.install()
        track_steps()
        hooks.observers.append(self._explained)
        on_failure(lambda diagnosis: self._tell("handled", diagnosis))
        atexit.register(self._leave)

    def _tell(self, subject: str, value: object = None) -> None:
        for mailbox in self._mailboxes:
            mailbox.leave(subject, value)

    def record(self) -> None:
        from memkit.watching.watch import Watch

        self._watch = Watch(lambda report: self._tell("report", report)).__enter__()

    def guard_cap(self) -> None:
        from memkit.limits.uncapped import breaches

        def look() -> None:
            if new := [sentence for sentence in breaches() if sentence not in self._breaches]:
                self._breaches += new
                self._mailboxes[-1].leave("breaches", self._breaches)

        def keep_looking() -> None:
            while True:
                time.sleep(_BREACH_SECONDS)
                look()

        threading.Thread(target=keep_looking, name="memkit-cap", daemon=True).start()
        atexit.register(look)

    def _explained(self, error: BaseException, diagnosis: Diagnosis) -> None:
        self._has_explained = True
        self._tell("explained", diagnosis)
        if self._watch:
            self._watch._finish(error, diagnosis)

    def _leave(self) -> None:
        if not self._has_explained:  # the program may have put its own hook in place of memkit's
            hooks.explain_uncaught(getattr(sys, "last_value", None))
        if not self._has_explained and recovering().has_recovered and hasattr(sys, "last_value"):
            self._tell("recovered")  # the failures in its output are not what ended it
        if self._watch:
            self._watch._finish(None)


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
