"""Explain the out-of-memory failure in logs or on standard input. Exit status: 0 found, 1 none, 2 error."""

import argparse
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from memkit.cli.output import emit
from memkit.render.terminal import complain

# Anything smaller is read before a bar could be seen.
_WORTH_A_BAR = 64 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="the logs of one job, or their folder; - is stdin")
    parser.add_argument("--all", action="store_true", help="explain every distinct failure, not only the first")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")


def execute(options: argparse.Namespace) -> int:
    from memkit.diagnosis.api import diagnoses, new_job, report_broken_plugins
    from memkit.reading.blocks import stream_chunks

    report_broken_plugins()
    job = new_job()
    for name in [file for given in options.files or ["-"] for file in _files(given)]:
        with _opened(name) as stream:
            job.read(stream_chunks(stream, name), None if name == "-" else name)
    count = len(job.failures())
    for position, diagnosis in enumerate(diagnoses(job)):
        if position and not options.json:
            print()
        emit(diagnosis, as_json=options.json)
        if not options.all:
            break
    if not count:
        complain(f"no out-of-memory failure found. {job.warnings() or ''}".strip())
    elif count > 1 and not options.all:
        complain(f"this is the first of {count} distinct failures; --all explains each.")
    return 0 if count else 1


def _files(name: str) -> list[str]:
    if name != "-" and stat.S_ISDIR(os.stat(name).st_mode):
        return sorted(str(path) for path in Path(name).rglob("*") if path.is_file())
    return [name]


@contextmanager
def _opened(name: str) -> Iterator[IO[bytes]]:
    if name == "-":
        if sys.stdin.isatty():
            complain("paste the error, then press Ctrl-D (on Windows, Ctrl-Z and Enter).")
        yield sys.stdin.buffer
    elif sys.stderr.isatty() and os.path.getsize(name) > _WORTH_A_BAR:
        import rich.console
        import rich.progress

        with rich.progress.open(name, "rb", console=rich.console.Console(stderr=True), transient=True) as stream:
            yield stream
    else:
        with open(name, "rb") as stream:
            yield stream
