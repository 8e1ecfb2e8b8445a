"""RAM, shared memory and processes."""

import os
import shutil

import psutil

from memkit.machine import cgroup
from memkit.model import HostUsage


def host_usage() -> HostUsage:
    ram, container = psutil.virtual_memory(), cgroup.read()
    shared = shutil.disk_usage("/dev/shm") if os.path.isdir("/dev/shm") else None
    return HostUsage(
        total_bytes=ram.total,
        available_bytes=ram.available,
        process_bytes=resident_bytes(),
        container_limit_bytes=container.limit_bytes,
        container_used_bytes=container.used_bytes if container.limit_bytes else None,
        shared_total_bytes=shared.total if shared else None,
        shared_free_bytes=shared.free if shared else None,
    )


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def is_sibling(pid: int) -> bool:
    try:
        return pid != os.getpid() and psutil.Process(pid).ppid() == os.getppid()
    except (psutil.Error, ValueError):
        return False


def process_name(pid: int) -> str | None:
    """``None`` if there is no such process here, as with a host's id seen from a container."""
    try:
        return psutil.Process(pid).name()
    except (psutil.Error, ValueError):
        return None
