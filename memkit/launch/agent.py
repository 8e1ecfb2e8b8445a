"""What ``memkit run`` does inside each Python process. It reports back through files in the launcher's folder."""

import atexit
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from memkit.model import Diagnosis
from memkit.watching import hooks

if TYPE_CHECKING:
    from memkit.render.report import Report

SETTINGS = "MEMKIT_RUN"


def start() -> None:
    if SETTINGS not in os.environ:
        return
    settings = json.loads(os.environ[SETTINGS])
    agent = _Agent(Path(settings["folder"]), settings["report"])
    hooks.install()
    hooks.observers.append(agent.explained)
    atexit.register(agent.leave)
    if settings["limit"]:
        from memkit.limits.api import impose

        impose(**settings["limit"])


class _Agent:
    def __init__(self, folder: Path, wants_report: bool) -> None:
        self._folder, self._watch, self._has_explained = folder, None, False
        self._leave_file("started")
        if wants_report:
            from memkit.watching.watch import Watch

            self._watch = Watch(self._publish).__enter__()

    def _leave_file(self, kind: str, content: bytes = b"") -> None:
        from memkit.render.files import replace_file

        with suppress(OSError):  # this process has outlived the launcher
            replace_file(self._folder / f"{os.getpid()}.{kind}", content)

    def _publish(self, report: "Report") -> None:
        import pickle

        self._leave_file("report", pickle.dumps(report))

    def explained(self, error: BaseException, diagnosis: Diagnosis) -> None:
        import pickle

        self._has_explained = True
        self._leave_file("explained", pickle.dumps(diagnosis))
        if self._watch:
            self._watch._finish(error, diagnosis)

    def leave(self) -> None:
        if not self._has_explained:  # the program may have put its own hook in place of memkit's
            hooks.explain_uncaught(getattr(sys, "last_value", None))
        if self._watch:
            self._watch._finish(None)
