"""Starts the command, stays out of its way, and speaks only when it has died of a lack of memory."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memkit.launch.monitor import Monitor
from memkit.limits.budget import make_budget
from memkit.machine.visibility import Visibility
from memkit.model import Diagnosis
from memkit.plugins import AppliesLimits
from memkit.plugins._registry import capable
from memkit.processes.agents import isolating_flag, with_agent
from memkit.processes.child import Child
from memkit.processes.messages import Mailbox, new_mailbox
from memkit.processes.postmortem import Postmortem
from memkit.render.files import check_writable, replace_file
from memkit.render.terminal import complain, show

_POLL_SECONDS = 0.5


def launch(command: Sequence[str], cap: dict[str, Any], devices: list[int] | None, report: str | None) -> int:
    budget = make_budget(**cap, devices=devices, known=[backend.name for backend, _ in capable(AppliesLimits)])
    page = check_writable(report) if report else None
    visibility = Visibility()
    wants_cap = any(cap[name] is not None for name in ("fraction", "max_memory", "shares")) or not cap["grow"]
    if cards := visibility.numbered():
        budget.check_against(cards)
        visibility.show(visibility.setting_for(budget.devices))
    elif wants_cap:
        complain("no NVIDIA GPU is visible, so there is none to cap.")
    if flag := isolating_flag(command):
        complain(f"{command[0]} runs without a cap: under {flag} it ignores PYTHONPATH, through which memkit gets in.")
    with new_mailbox() as mailbox:
        settings = {"folder": mailbox.folder, "limit": cap if wants_cap else None, "report": bool(page)}
        environment = with_agent(os.environ, "memkit.launch.agent", settings)
        monitor, postmortem = Monitor(mailbox, wants_cap and not flag), Postmortem()
        try:
            child = Child(command, environment, stands_in=True)
        except OSError as error:
            hint = ". Put python before it." if command[0].endswith(".py") and os.path.isfile(command[0]) else ""
            complain(f"cannot run {command[0]}: {error.strerror}{hint}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        while (status := child.wait(_POLL_SECONDS)) is None:
            monitor.look(child.pid)
            postmortem.look(child.pid)
        diagnosis = next(iter(mailbox.read("explained", Diagnosis)), None)
        if not diagnosis:
            diagnosis, remark = postmortem.explain(status, child.last_words())
            if remark:
                complain(remark)
            if diagnosis:
                print(file=sys.stderr)
                show(diagnosis, sys.stderr)
        if page:
            _write_report(page, mailbox, diagnosis)
    return _end_like(status)


def _write_report(page: Path, mailbox: Mailbox, diagnosis: Diagnosis | None) -> None:
    from attrs import evolve

    from memkit.render.report import Report

    report: Report = max(
        mailbox.read("report", Report),
        key=lambda one: (bool(one.diagnosis and one.device), bool(one.device), not one.finished, one.peak_bytes or 0),
        default=Report(),
    )
    try:
        replace_file(page, evolve(report, diagnosis=report.diagnosis or diagnosis).to_html().encode())
    except OSError as error:  # the command's own exit status matters more
        complain(f"cannot write the report: {error}")


def _end_like(status: int) -> int:
    """Die of the signal that the command died of, so that the caller sees the same status."""
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the command's core file is the one worth keeping
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    return 128 - status if status < 0 else status
