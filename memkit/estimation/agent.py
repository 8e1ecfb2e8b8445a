"""What ``estimate`` does inside each Python process of the job."""

import atexit
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from attrs import evolve, frozen

from memkit._shipped import Extras, Peak
from memkit.diagnosis.api import is_oom
from memkit.estimation import downloads, edits
from memkit.estimation.downloads import stop_uploads
from memkit.estimation.progress import FEWEST_STEPS, MOST_PASSES, Progress
from memkit.inspection.notes import recovering
from memkit.invocation.launch import launch
from memkit.invocation.parsers import listen_to_parsers
from memkit.invocation.settings import Invocation
from memkit.invocation.survey import survey
from memkit.machine import visibility
from memkit.machine.warning import describe
from memkit.model import Device, Diagnosis, Edit, format_size
from memkit.plugins._helpers import after_import
from memkit.processes.messages import Mailbox
from memkit.registry.asking import ask, ask_one, capable
from memkit.simulator.cards import MAX_CARDS
from memkit.watching import hooks

# The subjects of an agent's messages.
STARTED, STATUS, SO_FAR, OUTCOME, STOPPED, FINISHED = "started", "status", "so-far", "outcome", "stopped", "finished"
_PAGED = "{} is paged, as by a paged optimizer, and is not counted: it moves to RAM when the card is full."
_PASSES_BETWEEN_NEWS = 10
_NOTHING = Peak(allocated_bytes=0, needed_bytes=0, live_bytes=0)


@frozen(kw_only=True)
class Outcome:
    """What one process found."""

    peak: Peak | None = None
    steps: int = 0
    notes: tuple[str, ...] = ()
    doubt: str | None = None
    """Why the peak cannot be relied on."""
    ran_out: bool = False
    has_crashed: bool = False
    """Whether it ended in an error that is no lack of memory."""
    diagnosis: Diagnosis | None = None
    invocation: Invocation | None = None
    """Given for a plan."""
    was_recovered: bool = False
    spilled_bytes: int = 0

    @property
    def whole_peak(self) -> Peak | None:
        """The peak of a run that showed its whole need."""
        return None if self.ran_out or self.doubt else self.peak


def start(settings: dict[str, Any]) -> None:
    edits.pretend([Edit(*edit) for edit in settings["edits"]])
    launch().command, launch().is_planning = settings["command"], settings["is_planning"]
    launch().is_simulated = True
    listen_to_parsers()
    mailbox = Mailbox(settings["mailbox"])
    agent = _Agent(mailbox, Device(**settings["card"]), settings["ranks"], settings["steps"])
    visibility.intercept(_first_cards)
    stop_uploads()
    downloads.allow(mailbox, is_cut_off=settings["is_cut_off"])
    hooks.install()
    hooks.observers.append(agent.explained)
    atexit.register(agent.leave)
    ask(Extras.count_steps, agent.end_step)
    for plugin in capable(Extras.join_dry_run):
        after_import(plugin.module or "sys", partial(agent.admit, plugin.name))


def _first_cards(setting: str | None) -> str:
    """A job that picks GPU 3 of its real machine gets the first pretend card."""
    if setting in ("", "-1"):
        return ""
    return ",".join(map(str, range(len(setting.split(",")) if setting else MAX_CARDS)))


class _Agent:
    """The ``DryRun`` that backends see."""

    def __init__(self, mailbox: Mailbox, card: Device, ranks: int, steps: int | None) -> None:
        self.card, self.ranks = card, ranks
        self._mailbox = mailbox
        self._progress = Progress(steps)
        self._gauges: list[Callable[[], Peak | None]] = []
        self._notes: dict[str, None] = {}
        self._reached: set[str] = set()
        self._evaluate: Callable[[], object] | None = None
        self._diagnosis: Diagnosis | None = None
        self._invocation: Invocation | None = None
        mailbox.leave(STARTED)

    def admit(self, name: str) -> None:
        gauge = ask_one(name, Extras.join_dry_run, self)
        self._gauges.append(gauge or self.give_up(f"The memkit backend {name!r} could not join the run."))

    @property
    def steps(self) -> int:
        return self._progress.steps

    @property
    def is_steady(self) -> bool:
        return self._progress.is_steady

    def expect_steps(self, optimizer: object) -> None:
        self._progress.expect_steps(optimizer)

    def expect_training(self) -> None:
        self._progress.expects_training = True

    def end_step(self, optimizer: object) -> None:
        self._reached.add("training")
        peak = self._peak()
        is_enough = self._progress.end_step(optimizer, peak or _NOTHING)
        self._tell_status(f"step {self.steps}", peak)
        if is_enough:
            self._evaluate_early()
            self._stop(f"step {self.steps}", self._doubt_from_growth())

    def end_pass(self, *, trains: bool) -> None:
        self._reached.add("training" if trains else "evaluation")
        peak, progress = self._peak(), self._progress
        is_enough = progress.end_pass(peak or _NOTHING)
        if progress.passes % _PASSES_BETWEEN_NEWS == 0:
            self._tell_status(f"pass {progress.passes}", peak)
        if not is_enough:
            return
        is_unfinished = progress.passes >= MOST_PASSES and (progress.awaits_optimizer or not progress.is_steady)
        doubt = f"After {MOST_PASSES:,} passes the job's memory was still rising, or its optimizer had made no step."
        self._stop(f"{progress.passes} passes", doubt if is_unfinished else None)

    @contextmanager
    def evaluating_early(self, evaluate: Callable[[], object] | None) -> Iterator[None]:
        self._evaluate = evaluate
        try:
            yield
        finally:
            self._evaluate = None

    def note(self, sentence: str) -> None:
        self._notes[sentence] = None

    def give_up(self, reason: str) -> NoReturn:
        self._end_job(reason)

    def explained(self, error: BaseException, diagnosis: Diagnosis) -> None:
        self._diagnosis = self._diagnosis or diagnosis
        if launch().is_planning and not self._invocation:
            running = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
            self._invocation = survey(launch().command or (), running)
        self._report(None)

    def leave(self) -> None:
        if not self._diagnosis:  # the program may have put its own hook in place of memkit's
            hooks.explain_uncaught(getattr(sys, "last_value", None))
        if 0 < self.steps < FEWEST_STEPS and not hasattr(sys, "last_value"):
            self.note(f"The job ended by itself after step {self.steps}. If it should have gone on, it can need more.")
        self._report(None)
        if not hasattr(sys, "last_value"):
            self._mailbox.leave(FINISHED)

    def _peak(self) -> Peak | None:
        """Two frameworks on one card each keep a pool, so their needs add up."""
        peaks = sorted(filter(None, (gauge() for gauge in self._gauges)), key=lambda peak: peak.allocated_bytes)
        if not peaks:
            return None
        failures = 0 if recovering().has_recovered else peaks[-1].failures  # memkit's recovery fails by design
        return evolve(peaks[-1], needed_bytes=sum(peak.needed_bytes for peak in peaks), failures=failures)

    def _tell_status(self, position: str, peak: Peak | None) -> None:
        self._mailbox.leave(STATUS, f"{position}, {format_size(peak.needed_bytes)} so far" if peak else position)
        self._report(None, peak, SO_FAR)

    def _evaluate_early(self) -> None:
        if self._evaluate is None or "evaluation" in self._reached:
            return
        self.note(f"The job's evaluation was brought forward, and ran after step {self.steps}.")
        try:
            self._evaluate()
        except Exception as error:
            if is_oom(error):
                raise
            self.note(f"That evaluation failed, perhaps on made-up values, so it may need more: {describe(error)}")

    def _doubt_from_growth(self) -> str | None:
        if growth := self._progress.growth_per_step():
            return f"Live memory grows by {format_size(growth)} a step, so the need depends on how long the job runs."
        return None

    def _stop(self, position: str, doubt: str | None) -> NoReturn:
        missed = ", ".join(phase for phase in ("training", "evaluation", "saving") if phase not in self._reached)
        self.note(f"The job was stopped after {position}. Not reached: {missed} and whatever else follows.")
        if self._progress.awaits_optimizer:
            self.note("One of the job's optimizers made no step, so its state is not counted.")
        self._end_job(doubt)

    def _end_job(self, doubt: str | None) -> NoReturn:
        self._report(doubt)
        self._mailbox.leave(STOPPED)
        os.killpg(0, signal.SIGKILL)  # the job has a session to itself, and its handlers must not save anything
        raise SystemExit

    def _report(self, doubt: str | None, peak: Peak | None = None, subject: str = OUTCOME) -> None:
        peak = peak or self._peak()
        paged = [_PAGED.format(format_size(peak.paged_bytes))] if peak and peak.paged_bytes else []
        outcome = Outcome(
            peak=peak,
            steps=self.steps,
            notes=(*paged, *self._notes),
            doubt=doubt,
            ran_out=peak is not None and peak.failures > self._progress.failures_survived,
            diagnosis=self._diagnosis,
            invocation=self._invocation,
            was_recovered=recovering().has_recovered,
            spilled_bytes=recovering().most_spilled,
        )
        self._mailbox.leave(subject, outcome)
