"""What the backends share whose programs people run rather than write, and know only from their logs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from memkit.model import Device, Failure, Phase, Remedy, Situation
from memkit.plugins import Advice, Case, Workload

ON_A_GPU = Failure(memory="device", device=Device(kind="gpu"))
# General remedies that someone who only sets a program's options cannot follow.
_FOR_OWN_CODE = frozenset({"smaller_batch", "less_host_data", "fewer_workers"})


class Account(NamedTuple):
    """What a program was doing, and what helps there, in its own options."""

    remedies: Sequence[Remedy] = ()
    phase: Phase | None = None
    situation: Situation | None = None
    explanation: str | None = None


class Program:
    module: str | None = None
    contract = 1

    def account(self, case: Case) -> Account | None:
        """``None`` if the program had no part in the failure."""
        raise NotImplementedError

    def recognise(self, case: Case) -> Workload | None:
        if (account := self.account(case)) is None:
            return None
        _, phase, situation, explanation = account
        return Workload(phase=phase, situation=situation, explanation=explanation, is_application=True)

    def advise(self, case: Case) -> Advice:
        account = self.account(case) or Account()
        if case.cause in ("other_process", "other_framework"):
            return Advice(tuple(account.remedies[:1]))  # leave room on the list for getting the device back
        if not account.remedies:
            return Advice()
        ruled_out = tuple(_FOR_OWN_CODE - {remedy.id for remedy in account.remedies})
        if case.cause == "host_memory" and account.explanation:  # which the headline gives only for a device
            evidence = f"{account.explanation[0].upper()}{account.explanation[1:]}."
            return Advice(tuple(account.remedies), (evidence,), ruled_out)
        return Advice(tuple(account.remedies), ruled_out=ruled_out)


def was_read_by(case: Case, prefix: str) -> bool:
    return (case.failure.format or "").startswith(prefix)


def stated(case: Case, pattern: str) -> int | None:
    """The number that stands where the pattern has ``{}``, at its last place in the log."""
    numbers = re.findall(pattern.replace(" ", r"\s?").replace("{}", r"(\d{1,12})"), case.trace.text)
    return int(numbers[-1]) if numbers else None


def stated_share(case: Case, option: str) -> float | None:
    """The fraction that the log last gives for an option, whether it is spelt as a keyword or as a flag."""
    shares = re.findall(option.replace("_", "[_-]") + r"\W{1,3}([01]\.\d{1,6})", case.trace.text)
    return float(shares[-1]) if shares else None
