"""``usage``."""

import os

from attrs import evolve

from memkit.limits.coordinator import coordinator
from memkit.machine import host, nvml
from memkit.machine.nvml import Card
from memkit.machine.visibility import visibility
from memkit.model import Allocator, Device, DeviceUsage, LimitError, Process, Usage
from memkit.plugins._pools import measured_pools


def usage() -> Usage:
    """The visible cards, who holds them, this process's pools, and the host. Looking starts no framework."""
    try:
        devices = device_usage()
        notes = () if devices else ("No GPU is visible." if nvml.cards() else "No NVIDIA driver or card was found.",)
    except LimitError as error:
        devices, notes = (), (str(error),)
    return Usage(devices=devices, host=host.host_usage(), notes=notes)


def device_usage() -> tuple[DeviceUsage, ...]:
    cards = visibility().current()
    return tuple(
        DeviceUsage(
            device=device_of(card, index),
            name=card.name,
            processes=_processes(card),
            allocators={name: _with_cap(pool, coordinator().cap_of(name, index)) for name, pool in pools.items()},
        )
        for index, (card, pools) in enumerate(zip(cards, measured_pools(cards), strict=True))
    )


def device_of(card: Card, index: int) -> Device:
    return Device(kind="gpu", index=index, total_bytes=card.total_bytes, free_bytes=nvml.free_bytes(card))


def _with_cap(pool: Allocator, cap: int | None) -> Allocator:
    if cap is None:
        return pool
    limit = cap if pool.limit_bytes is None else pool.limit_bytes
    return evolve(pool, limit_bytes=limit, limit_kind="pool", settings=(*pool.settings, "memkit"))


def _processes(card: Card) -> tuple[Process, ...]:
    listed, found = nvml.processes(card), []
    for pid, size in listed.items():
        name = host.process_name(pid)
        # In a container NVML gives the host's ids, so an id that matches nothing here may still be this process.
        own = pid == os.getpid() if name or os.getpid() in listed else None
        found.append(Process(pid=pid, name=name, bytes=size, own=own))
    return tuple(sorted(found, key=lambda process: -(process.bytes or 0)))
