"""Watches the command from outside, to explain the deaths that a process cannot explain itself."""

import signal
from contextlib import suppress
from pathlib import Path

from attrs import evolve

from memkit.machine import cgroup, cuda, nvml
from memkit.model import Allocator, Diagnosis, Failure, format_size
from memkit.render.terminal import complain

_KILL, _BUS = 9, 7
# This near its limit, memory is the likeliest reason for a sudden death.
_NEARLY_ALL = 0.9


class Monitor:
    def __init__(self, folder: Path, expects_caps: bool, process: Path = Path("/proc/self")) -> None:
        self._folder, self._expects_caps, self._process = folder, expects_caps, process
        self._kills = self._count_kills()
        self._resident: int | None = None
        self._was_tight = False
        self._told: set[int] = set()

    def _count_kills(self) -> tuple[int | None, int]:
        """The OOM killer's count in this cgroup, and on the whole machine."""
        return cgroup.read(self._process).kills, int(cgroup.counter(self._process.parent / "vmstat") or 0)

    def look(self, pid: int) -> None:
        import psutil

        with suppress(psutil.Error):
            family = [root := psutil.Process(pid), *root.children(recursive=True)]
            self._resident = max(member.memory_info().rss for member in family)
            ram, limit = psutil.virtual_memory(), cgroup.read(self._process).limit_bytes
            self._was_tight = self._resident > _NEARLY_ALL * min(limit or ram.total, self._resident + ram.available)
            on_gpu = (
                {pid for card in cuda.current_cards() for pid in nvml.processes(card)} if self._expects_caps else set()
            )
            for member in family:
                # A forked worker has its parent's cap, and its parent's command line.
                if member.pid in on_gpu - self._told and not any(
                    (self._folder / f"{one.pid}.started").exists()
                    for one in (member, *member.parents())
                    if one.cmdline() == member.cmdline()
                ):
                    self._told.add(member.pid)
                    complain(
                        f"process {member.pid} ({member.name()}) is on the GPU without a cap: memkit is not in it."
                    )

    def explain(self, status: int, last_words: str | None) -> Diagnosis | None:
        from memkit.causes.live_facts import LiveFacts
        from memkit.diagnosis.api import diagnose
        from memkit.diagnosis.explain import explain

        number = -status if status < 0 else status - 128  # the latter from a shell
        ours, anyones = (
            now is not None and now > (then or 0) for now, then in zip(self._count_kills(), self._kills, strict=True)
        )
        told = diagnose(last_words or "")
        if number == _KILL and not (ours or anyones or self._was_tight) and self._kills[0] is not None:
            complain(
                "the command was killed by SIGKILL, but probably not for being out of memory: the kernel counted no "
                "such kill. Look for a person, a time limit or a scheduler."
            )
            return None
        if number == _KILL:
            failure = self._killed(ours, anyones)
        elif told and (number in (signal.SIGABRT, signal.SIGSEGV, _BUS) or not told.failure.certain):
            return told
        elif ours:  # a worker may have been the victim, or a stranger in the same cgroup
            failure = evolve(self._killed(ours, anyones), certain=False)
        elif number == signal.SIGABRT and self._was_tight:
            failure = Failure(framework="os", memory="host", certain=False, message="SIGABRT with RAM nearly full")
        else:
            if number == signal.SIGABRT and last_words is None:
                complain("the command aborted. If the lines above speak of memory, paste them into: memkit diagnose")
            return None
        seen = [f"When last seen, its largest process held {format_size(self._resident)}."] if self._resident else []
        return explain(failure, ["os"], LiveFacts(notes=tuple(seen)))

    def _killed(self, ours: bool, anyones: bool) -> Failure:
        if ours:
            note = "The kernel's OOM killer struck in this job's cgroup while it ran."
        elif anyones:
            note = "The kernel's OOM killer struck on this machine while the job ran."
        else:
            note = "The kernel counted no OOM kill, so it may have come from a person, a scheduler or a memory daemon."
        limit = cgroup.read(self._process).limit_bytes
        return Failure(
            framework="os",
            memory="host",
            certain=ours,
            message="Killed by SIGKILL",
            format=None if ours else "sigkill",
            allocator=Allocator(limit_bytes=limit) if limit else None,
            notes=(note,),
        )
