"""What ``memkit run`` does inside each Python process. It reports back through files in the launcher's folder."""

import atexit
import sys
from typing import Any

from memkit.model import Diagnosis
from memkit.processes.messages import Mailbox
from memkit.watching import hooks


def start(settings: dict[str, Any]) -> None:
    agent = _Agent(Mailbox(settings["folder"]), settings["report"])
    hooks.install()
    hooks.observers.append(agent.explained)
    atexit.register(agent.leave)
    if settings["limit"]:
        from memkit.limits.api import impose

        impose(**settings["limit"])


class _Agent:
    def __init__(self, mailbox: Mailbox, wants_report: bool) -> None:
        self._mailbox, self._watch, self._has_explained = mailbox, None, False
        mailbox.leave("started")
        if wants_report:
            from memkit.watching.watch import Watch

            self._watch = Watch(lambda report: mailbox.leave("report", report)).__enter__()

    def explained(self, error: BaseException, diagnosis: Diagnosis) -> None:
        self._has_explained = True
        self._mailbox.leave("explained", diagnosis)
        if self._watch:
            self._watch._finish(error, diagnosis)

    def leave(self) -> None:
        if not self._has_explained:  # the program may have put its own hook in place of memkit's
            hooks.explain_uncaught(getattr(sys, "last_value", None))
        if self._watch:
            self._watch._finish(None)
