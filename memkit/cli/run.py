"""Run a command with a cap on each Python process under it, and explain its out-of-memory failures."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cap = parser.add_mutually_exclusive_group()
    cap.add_argument("--fraction", type=float, metavar="F", help="the part of each GPU for each process, such as 0.5")
    cap.add_argument("--max-memory", metavar="SIZE", help="the size for each process on each GPU, such as 6GiB")
    parser.add_argument("--devices", type=_devices, metavar="N,N", help="the GPUs to keep visible, such as 0,1")
    parser.add_argument(
        "--shares", type=_shares, metavar="NAME=W,...", help="each framework's weight; 0 means CPU only"
    )
    parser.add_argument("--no-grow", action="store_true", help="reserve each share at once where that is possible")
    parser.add_argument("--report", metavar="FILE", help="write an HTML report, even if the command dies")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND ...")


def _devices(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"give numbers with commas, such as 0,1, not {text!r}") from None


def _shares(text: str) -> dict[str, float]:
    try:
        return {name.strip(): float(weight) for name, weight in (pair.split("=") for pair in text.split(","))}
    except ValueError:
        raise argparse.ArgumentTypeError(f"give NAME=WEIGHT pairs with commas, not {text!r}") from None


def execute(options: argparse.Namespace) -> int:
    from memkit.launch.launcher import launch
    from memkit.model import MemkitError

    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise MemkitError("give the command to run, as in: memkit run --fraction 0.5 -- python train.py")
    cap = {"fraction": options.fraction, "max_memory": options.max_memory, "shares": options.shares}
    return launch(command, cap | {"grow": not options.no_grow}, options.devices, options.report)
