"""Fits a remedy to the system and the program of the person who will paste it."""

import re
import shlex
from collections.abc import Callable, Sequence

from attrs import evolve

from memkit._shipped import Extras
from memkit.advice import phases
from memkit.advice.catalogue import ANY_JOB, CATALOGUE, Entry
from memkit.advice.signs import may_be_nvidia_on_linux
from memkit.invocation.launch import launch
from memkit.model import Remedy
from memkit.plugins import Case
from memkit.registry.asking import capable

# Python before 3.10, as paths spell it.
_OLD_PYTHON = re.compile(r"(?i)[/\\]py(?:thon)?(?:2\.?7|3\.?[0-9])(?!\d)")
_EXPORT = re.compile(r"(?m)^export (\w+)=(\S+)$")
_LINUX_ONLY = re.compile(r"\b(?:dmesg|journalctl|sysctl)\b")
_CALLS_MEMKIT = re.compile(r"\bmemkit(?:\.\w+\(| run| estimate)")
_ONLY_IN_TRAINING = ("checkpointing", "lighter_optimizer", "fused_loss", "train_adapters")
# memkit status knows NVIDIA's cards alone.
_STATUS_COMMANDS = {"xpu": "xpu-smi ps", "npu": "npu-smi info", "tpu": "tpu-info", "mps": None}


def fitted(remedy: Remedy, case: Case) -> Remedy | None:
    """The remedy with code that can run there, without its code, or ``None`` if nothing is left of it."""
    code = remedy.code or ""
    if remedy.id in _ONLY_IN_TRAINING and phases.is_unknown(case):
        remedy = evolve(remedy, text=f"If it was training: {remedy.text[0].lower()}{remedy.text[1:]}")
    if code == "memkit status":
        return evolve(remedy, code=_status_command(case))
    if case.trace.system in ("windows", "mac"):
        if _LINUX_ONLY.search(code):
            return None
        if _EXPORT.search(code):
            return evolve(remedy, code=_EXPORT.sub(lambda variable: _setting(variable[1], variable[2], case), code))
    entry = CATALOGUE.get(remedy.id, Entry(remedy.id))
    if not _CALLS_MEMKIT.search(code) or _memkit_can_act(case, entry.code_needs):
        return remedy
    return None if entry.is_code_only else evolve(remedy, code=None)


def _status_command(case: Case) -> str | None:
    if re.match("(?i)hip|rocm", case.failure.message or ""):
        return "rocm-smi --showpids"
    kind = case.failure.device.kind if case.failure.device else None
    return _STATUS_COMMANDS.get(kind or "", "memkit status")


def _setting(name: str, value: str, case: Case) -> str:
    if not case.workload.is_application:
        return f'import os; os.environ["{name}"] = "{value}"  # on the first line of the program'
    return f"set {name}={value}" if case.trace.system == "windows" else f"{name}={value} PROGRAM"


def pointer_to_estimate(case: Case, command: Sequence[str] | None) -> str | None:
    if not can_be_estimated(case):
        return None
    job = shlex.join(["--", *command]) if command else ANY_JOB
    return f"For the job's whole need, and the smallest card that would do: memkit estimate {job}"


def can_be_estimated(case: Case) -> bool:
    """A failure shows only how far the job came."""
    is_too_large = case.cause in ("working_set", "oversized_request")
    is_real = not launch().is_simulated
    return is_too_large and is_real and may_be_nvidia_on_linux(case) and _memkit_can_act(case, Extras.join_dry_run)


def _memkit_can_act(case: Case, needs: Callable[..., object] | None) -> bool:
    if case.workload.is_application or case.workload.predates_memkit:
        return False
    if not case.trace.is_live and (case.failure.framework is None or _OLD_PYTHON.search(case.trace.text)):
        return False
    return not needs or case.failure.framework in (None, *(plugin.name for plugin in capable(needs)))
