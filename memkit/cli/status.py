"""Show each card, who holds it, and the host's memory."""

import argparse

import memkit
from memkit.cli.output import emit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(options: argparse.Namespace) -> int:
    emit(memkit.usage(), as_json=options.json)
    return 0
