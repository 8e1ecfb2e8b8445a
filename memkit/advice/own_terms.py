"""Puts remedies into the terms of the job that failed in this process: its own command, flags and files."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from attrs import evolve

from memkit.advice.audience import can_be_estimated
from memkit.advice.catalogue import ANY_JOB
from memkit.advice.wording import SEARCH_BY_HAND
from memkit.invocation import changes
from memkit.invocation.settings import Invocation, Setting
from memkit.invocation.survey import survey, whole_command
from memkit.model import Edit, Remedy
from memkit.model._commands import masked_text
from memkit.plugins import Case


class OwnTerms:
    def __init__(self, case: Case) -> None:
        self._case = case
        self.command: list[str] | None = None
        with suppress(Exception):  # its launcher or its working folder may be gone
            self.command = whole_command()

    @cached_property
    def _invocation(self) -> Invocation:
        return survey(self.command or (), (frame.file for frame in self._case.trace.frames))

    def put(self, remedy: Remedy) -> Remedy:
        with suppress(Exception):  # the program's files and parsers may hold anything, and the remedy stands without
            return self._in_own_terms(remedy)
        return remedy

    def _in_own_terms(self, remedy: Remedy) -> Remedy:
        if not self.command:
            return remedy
        if (code := remedy.code or "").endswith(ANY_JOB):
            return _as_command(remedy, [*shlex.split(code.removesuffix(ANY_JOB)), "--", *self.command])
        if remedy.id == "smaller_batch" and not (remedy.arguments or self._case.fitting_batch):
            return self._searching(remedy, self.command)
        if not (values := self._values(remedy)):
            return remedy
        if remedy.id == "smaller_batch" and not remedy.arguments and self._invocation.accumulation():
            remedy = evolve(remedy, text=f"{remedy.text} Each update shrinks with it, unless you accumulate more.")
        command, edits = changes.changed(self.command, self._invocation, values)
        if not edits:
            return _as_command(remedy, command)
        if remedy.arguments:  # its keywords say it already
            return remedy
        return evolve(remedy, code="\n".join(map(_with_its_place, edits)))

    def _values(self, remedy: Remedy) -> dict[Setting, str] | None:
        if remedy.arguments:
            return changes.for_keywords(self._invocation, remedy.arguments)
        if remedy.id == "smaller_batch":
            return {setting: str(self._case.fitting_batch) for setting in self._batch()}
        return changes.switch_for(self._invocation, remedy.id) if remedy.id in changes.SWITCHES else None

    def _batch(self) -> list[Setting]:
        """No run will prove it, so only a setting counts that has the batch's value."""
        rows = self._case.workload.batch_size
        return [
            setting
            for setting in self._invocation.batch(rows, evaluates=self._case.failure.phase == "evaluate")
            if setting.count == rows
        ][:1]

    def _searching(self, remedy: Remedy, command: Sequence[str]) -> Remedy:
        has_a_number = remedy.code and not remedy.text.endswith(SEARCH_BY_HAND)
        if has_a_number or not (can_be_estimated(self._case) and self._invocation.batch(None)):
            return remedy
        text = f"{remedy.text.removesuffix(SEARCH_BY_HAND)} This finds the largest that fits, and needs no GPU."
        return _as_command(evolve(remedy, text=text), ["memkit", "plan", "--", *command])


def _with_its_place(edit: Edit) -> str:
    """Not every other format allows a comment on the line."""
    text, place = masked_text(edit.text.strip()), f"# {edit.file}:{edit.line}"
    return f"{text}  {place}" if edit.file.endswith(".py") else f"{place}\n{text}"


def _as_command(remedy: Remedy, command: Sequence[str]) -> Remedy:
    return evolve(remedy, code=shlex.join(command), command=tuple(command))
