"""Show each card, who holds and claims it, the queue, and the host's memory."""

import argparse
import sys
import time
from typing import TYPE_CHECKING

import memkit
from memkit.cli.output import emit

if TYPE_CHECKING:
    from memkit.placement.status import Status

_REFRESH_SECONDS = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--watch", action="store_true", help="keep it on screen until Ctrl-C")


def execute(options: argparse.Namespace) -> int:
    if not options.watch:
        emit(_status(), as_json=options.json)
        return 0
    if sys.stdout.isatty() and not options.json:
        _keep_on_screen()
    while True:
        emit(_status(), as_json=options.json)
        if not options.json:
            print(flush=True)
        time.sleep(_REFRESH_SECONDS)


def _status() -> "Status":
    from memkit.machine.visibility import visibility
    from memkit.placement.status import status

    usage = memkit.usage()
    return status(usage, visibility().current() if usage.devices else [])


def _keep_on_screen() -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(screen=True, auto_refresh=False) as live:
        while True:
            live.update(Text(str(_status()), no_wrap=True), refresh=True)
            time.sleep(_REFRESH_SECONDS)
