"""What the launcher looks out for while the command runs. Each finding is a sentence for the user."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from memkit.machine import cgroup, cuda, nvml
from memkit.model import format_size
from memkit.processes.messages import Mailbox
from memkit.processes.postmortem import NEARLY_ALL


def breaches(mailbox: Mailbox) -> list[str]:
    return [sentence for sentences in mailbox.read("breaches", list[str]) for sentence in sentences]


def uncapped(family: Sequence[psutil.Process], mailbox: Mailbox) -> Iterator[str]:
    """The processes that are on a GPU with no agent in them."""
    listed = {pid for card in cuda.current_cards() for pid in nvml.processes(card)}
    if not listed:
        return
    has_host_pids = not all(map(psutil.pid_exists, listed))
    entered = mailbox.senders("started")
    for member in family:
        with suppress(psutil.Error, OSError):
            if member.pid in entered or _is_fork(member):
                continue
            name = f"process {member.pid} ({member.name()})"
            if member.pid in listed and not has_host_pids:
                yield f"{name} is on the GPU without a cap: memkit is not in it."
            elif has_host_pids and _seems_to_use_cuda(member):
                yield f"{name} probably is on the GPU without a cap: it has loaded CUDA, and memkit is not in it."


def _is_fork(member: psutil.Process) -> bool:
    """A forked worker has its parent's cap, if any, and its parent's command line."""
    parent = member.parent()
    return parent is not None and parent.cmdline() == member.cmdline()


def _seems_to_use_cuda(member: psutil.Process) -> bool:
    """In a container NVML lists the host's ids, which match nothing here. What a process has mapped still tells."""
    mapped = Path(f"/proc/{member.pid}/maps").read_bytes()
    has_cuda_library = re.search(rb"/lib\w*cuda", mapped) is not None
    is_python = Path(member.exe()).name.startswith("python")  # PyTorch 2.4, for one, changes the process's name
    return b"/dev/nvidia-uvm" in mapped or (has_cuda_library and is_python)


def doom(resident: int, process: Path = Path("/proc/self")) -> str | None:
    """Where the OOM killer ends the whole container, launcher included, the only time to speak is before it does."""
    container = cgroup.read(process)
    if not container.limit_bytes or not cgroup.kills_all(process):
        return None
    # Workers count their shared pages once each, and the cgroup counts files that were merely read.
    if min(resident, container.used_bytes or 0) < NEARLY_ALL * container.limit_bytes:
        return None
    return (
        f"the job has nearly filled its container's {format_size(container.limit_bytes)} of RAM. At that limit the "
        "whole container is killed, so no diagnosis can follow. Raise the limit, or load less data at once."
    )
