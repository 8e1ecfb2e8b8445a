"""``diagnose``, ``is_oom`` and ``scan``."""

import os
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

from memkit.causes.live_facts import LiveFacts
from memkit.causes.rules import judge
from memkit.diagnosis.explain import explain
from memkit.model import Diagnosis
from memkit.plugins._registry import describe, registry, warn
from memkit.reading import exceptions
from memkit.reading.blocks import stream_chunks, text_chunks
from memkit.reading.job import Job

Text: TypeAlias = "str | os.PathLike[str] | IO[Any]"

NOTE_HEADING = "memkit's diagnosis:"
"""Marks a diagnosis that was added to an exception as a note."""

_LONGEST_PATH = 4096


def diagnose(source: "BaseException | Text") -> Diagnosis | None:
    """Explain an out-of-memory failure, or return ``None`` if there is none.

    ``source`` is an exception, the text itself, or the ``Path`` of a log. An exception raised in this process is
    also judged by this machine's figures. Of several failures in a text, the first real one is explained.
    """
    report_broken_plugins()
    if issubclass(type(source), BaseException):
        assert isinstance(source, BaseException)
        return _diagnose_exception(source)
    return next(diagnoses(_read(source)), None)


def is_oom(exc: BaseException) -> bool:
    """Whether ``diagnose`` would find a failure in this exception. It gathers no evidence."""
    if not issubclass(type(exc), BaseException):
        raise TypeError(f"is_oom takes an exception, not {type(exc).__name__}; for text, use memkit.diagnose")
    try:
        return exceptions.find(exc) is not None
    except Exception as error:
        warn(f"memkit could not read this exception: {describe(error)}")
        return False


def scan(source: Text, *more: Text) -> Iterator[Diagnosis]:
    """Each distinct failure in the texts, log files or open streams of one job, the first real one first.

    Repeats and ranks fold into one. If there are only warnings that the job survived, a ``MemkitWarning`` says so.
    """
    report_broken_plugins()
    job = _read(source, *more)
    if not job.failures() and (warnings := job.warnings()):
        warn(f"No out-of-memory failure. {warnings}")
    return diagnoses(job)


def new_job() -> Job:
    """A reader that keeps failures with different causes apart."""
    return Job(lambda failure: judge(failure)[0].cause)


def diagnoses(job: Job) -> Iterator[Diagnosis]:
    for position, logged in enumerate(job.failures()):
        context = () if position else tuple(job.context())
        yield explain(logged.failure, logged.backends, LiveFacts(notes=context), logged.origin)


def _read(*sources: Any) -> Job:
    job = new_job()
    for source in sources:
        if isinstance(source, str):
            job.read(text_chunks(source))
            if len(source) < _LONGEST_PATH and not job.failures() and os.path.isfile(source):
                warn(f"A str is the text itself. To read the file, pass pathlib.Path({source!r}).")
        elif isinstance(source, os.PathLike):
            with open(source, "rb") as file:
                job.read(stream_chunks(file, os.fsdecode(source)), os.fsdecode(source))
        elif hasattr(source, "read"):
            name = name if isinstance(name := getattr(source, "name", None), str) else None
            job.read(stream_chunks(source, name or "the stream"), name)
        else:
            raise TypeError(f"Expected text, a pathlib.Path or an open file, not {type(source).__name__}")
    return job


def _diagnose_exception(error: BaseException) -> Diagnosis | None:
    """The caller's job is already failing, so nothing here may raise."""
    try:
        found = exceptions.find(error)
        if found is None:
            return None
        link, logged = found
        failure, live_facts = logged.failure, LiveFacts()
        try:
            if exceptions.is_from_this_process(link):
                from memkit.diagnosis.evidence import gather

                failure, live_facts = gather(error, link, failure)
        except Exception as problem:
            warn(f"memkit could not measure this process, and goes by the message alone: {describe(problem)}")
        return explain(failure, logged.backends, live_facts)
    except Exception as problem:
        warn(f"memkit could not diagnose this exception: {describe(problem)}")
        return None


def report_broken_plugins() -> None:
    for status in registry().broken:
        warn(f"The memkit backend {status.name!r} from {status.source} did not load: {status.error}")
