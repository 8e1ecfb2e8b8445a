"""``diagnose``, ``is_oom`` and ``scan``."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeAlias

from memkit.causes.figures import LiveFacts
from memkit.causes.rules import judge
from memkit.diagnosis.explain import explain
from memkit.inspection.notes import recovering
from memkit.machine import reserve
from memkit.machine.warning import describe, warn
from memkit.model import Diagnosis
from memkit.reading import exceptions
from memkit.reading.blocks import text_chunks
from memkit.reading.grouping import had_room
from memkit.reading.job import JobFailures
from memkit.reading.streams import logs_in
from memkit.registry.discovery import registry

Text: TypeAlias = "str | os.PathLike[str] | IO[Any]"

NOTE_HEADING = "memkit's diagnosis:"
"""Marks a diagnosis that was added to an exception as a note."""

CARRIED = "_memkit_diagnosis"
"""The attribute in which an error from another process carries the diagnosis that was made there."""

_LONGEST_PATH = 4096
_LAST_ERROR: Any = ...  # not None, which is more likely a caller's mistake


@reserve.lent()
def diagnose(source: "BaseException | Text" = _LAST_ERROR) -> Diagnosis | None:
    """Explain an out-of-memory failure.

    :param source: an exception, the text itself, or the ``Path`` or open file of a log. Without it, the error that is
        being handled, or else the last uncaught one, as in a notebook. An exception raised in this process is also
        judged by this machine's figures.
    :return: the diagnosis of the first real failure, or ``None`` if there is none.
    :raises OSError: if a log cannot be opened. For an exception, nothing is ever raised.
    :raises MemkitError: if a log is packed in a way that memkit cannot read.

    >>> diagnose("MemoryError").cause
    'host_memory'
    """
    if source is _LAST_ERROR:
        return _diagnose_last_error()
    if issubclass(type(source), BaseException):
        assert isinstance(source, BaseException)
        return _diagnose_exception(source)
    report_broken_plugins()
    return next(diagnoses(_read(source)), None)


@reserve.lent()
def is_oom(exc: BaseException) -> bool:
    """Tell whether an exception, or one behind it, reports a lack of memory. No evidence is gathered.

    :param exc: any exception.
    :raises TypeError: if it is not an exception. Nothing else is ever raised.

    >>> is_oom(MemoryError()), is_oom(KeyError("OOMKilled"))
    (True, False)
    """
    if not issubclass(type(exc), BaseException):
        raise TypeError(f"is_oom takes an exception, not {type(exc).__name__}; for text, use memkit.diagnose")
    with _warning_instead("could not read this exception"):
        return _carried(exc) is not None or exceptions.find(exc) is not None
    return issubclass(type(exc), MemoryError)


def scan(source: Text, *more: Text) -> Iterator[Diagnosis]:
    """Explain each distinct failure of one job.

    :param source: a text, or the ``Path`` or open file of a log.
    :param more: the job's other logs.
    :return: the diagnoses, the first real failure's first. Repeats and ranks fold into one. If there are only warnings
        that the job survived, a ``MemkitWarning`` says so.
    :raises OSError: if a log cannot be opened.
    :raises MemkitError: if a log is packed in a way that memkit cannot read.

    >>> [diagnosis.origin.mentions for diagnosis in scan("MemoryError", "MemoryError")]
    [2]
    """
    report_broken_plugins()
    job = _read(source, *more)
    if not job.failures() and (warnings := job.warnings()):
        warn(f"No out-of-memory failure. {warnings}")
    return diagnoses(job)


def new_job() -> JobFailures:
    """A reader that keeps failures with different causes apart."""
    return JobFailures(lambda failure: judge(failure)[0].cause)


def diagnoses(job: JobFailures) -> Iterator[Diagnosis]:
    for position, logged in enumerate(job.failures()):
        remarks = () if position else tuple(job.remarks())
        yield explain(logged.failure, logged.backends, LiveFacts(notes=remarks), logged.origin, logged.context)


def read_stream(job: JobFailures, stream: IO[Any], name: str | None) -> None:
    for log in logs_in(stream, name):
        job.read(log.chunks, log.name)


def _read(*sources: Any) -> JobFailures:
    job = new_job()
    for source in sources:
        if isinstance(source, str):
            job.read(text_chunks(source))
            if len(source) < _LONGEST_PATH and not job.failures() and os.path.isfile(source):
                warn(f"A str is the text itself. To read the file, pass pathlib.Path({source!r}).")
        elif isinstance(source, os.PathLike):
            with open(source, "rb") as file:
                read_stream(job, file, os.fsdecode(source))
        elif hasattr(source, "read"):
            name = getattr(source, "name", None)
            read_stream(job, source, name if isinstance(name, str) else None)
        else:
            raise TypeError(f"Expected text, a pathlib.Path or an open file, not {type(source).__name__}")
    return job


def _diagnose_last_error() -> Diagnosis | None:
    error = sys.exc_info()[1]
    if error is None:
        error = getattr(sys, "last_value", None)
    if error is None:
        warn("There has been no uncaught error to diagnose. Pass an exception, a text or a Path.")
        return None
    return _diagnose_exception(error)


def _diagnose_exception(error: BaseException) -> Diagnosis | None:
    with _warning_instead("could not diagnose this exception"):
        report_broken_plugins()
        if carried := _carried(error):
            return carried
        found = exceptions.find(error)
        if found is None:
            return None
        link, logged = found
        failure, live_facts = logged.failure, LiveFacts()
        with _warning_instead("could not measure this process, and goes by the message alone"):
            if exceptions.is_from_this_process(link):
                from memkit.diagnosis.evidence import gather

                failure, live_facts = gather(error, link, failure)
                failure = recovering().disown_cap(failure)
        if had_room(failure):
            return None
        why = recovering().explain(link, failure) if live_facts.frames else None
        return explain(failure, logged.backends, live_facts, context=logged.context, unrecovered=why)
    return None


def _carried(error: BaseException) -> Diagnosis | None:
    attached = (exceptions.attribute(link, CARRIED) for link in exceptions.chain(error, contexts=False))
    return next((diagnosis for diagnosis in attached if type(diagnosis) is Diagnosis), None)


@contextmanager
def _warning_instead(what_happened: str) -> Iterator[None]:
    """The caller's job is already failing, so nothing may raise, even when there is no memory left for a warning."""
    try:
        yield
    except Exception as problem:
        with suppress(Exception):
            warn(f"memkit {what_happened}: {describe(problem)}")


def report_broken_plugins() -> None:
    for status in registry().broken:
        warn(f"The memkit backend {status.name!r} from {status.source} did not load: {status.error}")
