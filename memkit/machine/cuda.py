"""Which cards CUDA shows this process, and in which order, found out without starting CUDA here."""

import ctypes
import os
import re
import sys
import warnings

from memkit.machine import driver, nvml
from memkit.machine.nvml import Card
from memkit.model import LimitError

VISIBLE = driver.VISIBLE

_NOT_INITIALIZED = 3


def visible_cards(setting: str | None) -> dict[str, Card]:
    """The cards under a value of CUDA_VISIBLE_DEVICES, in CUDA's order, by the entry that selects each."""
    physical = _in_cuda_order()
    # With MIG on, CUDA sees the first instance in place of the card.
    indexed = [instances[0] if instances else card for card, instances in physical]
    if setting is None:
        return {str(index): card for index, card in enumerate(indexed)}
    named = [found for card, instances in physical for found in (card, *instances)]
    chosen: dict[str, Card] = {}
    for entry in map(str.strip, setting.split(",")):
        if index := re.match(r"[0-9]{1,9}", entry):
            matches = indexed[int(index[0]) :][:1]
        else:
            matches = [card for card in named if entry.startswith(("GPU-", "MIG-")) and card.uuid.startswith(entry)]
        if len(matches) != 1:
            break  # the first bad entry ends the list
        if matches[0] in chosen.values():
            return {}  # and a repeated one hides every card
        chosen[entry] = matches[0]
    return chosen


def current_cards() -> list[Card]:
    return list(visible_cards(os.environ.get(VISIBLE)).values())


def cards_shown_by_the_driver() -> list[Card] | None:
    """Only for when a framework is starting CUDA anyway. ``None`` if the answer does not match NVML's cards."""
    known = {card.uuid[4:]: card for whole, instances in nvml.cards() for card in (whole, *instances)}
    uuids = driver.shown_devices() if known else None
    return None if uuids is None or not known.keys() >= set(uuids) else [known[uuid] for uuid in uuids]


def _in_cuda_order() -> list[tuple[Card, tuple[Card, ...]]]:
    physical = list(nvml.cards())
    if len({card[1:] for card, _ in physical}) < 2 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return physical
    order = driver.all_devices()  # only the driver knows its ranking of unequal cards
    if not order:
        raise LimitError(
            "Cannot tell in which order CUDA counts these unequal cards. Set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    return [
        pair for uuid in order for pair in physical if any(card.uuid.endswith(uuid) for card in (pair[0], *pair[1]))
    ]


def has_context(index: int) -> bool:
    if not has_read_visibility():
        return False
    flags, active = ctypes.c_uint(), ctypes.c_int()
    ctypes.CDLL(driver.LIBRARY).cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def has_read_visibility() -> bool:
    """Whether anything here has started the driver, which reads CUDA_VISIBLE_DEVICES only once."""
    return refuses_forked_child() if sys.platform == "linux" else answers_without_init()


def answers_without_init() -> bool:
    """Until ``cuInit`` has been called, the driver's other functions return NOT_INITIALIZED."""
    try:
        return bool(ctypes.CDLL(driver.LIBRARY).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
    except OSError:
        return False


def refuses_forked_child() -> bool:
    """The driver refuses a forked child exactly when its parent has called it. This asks it nothing in the parent."""
    import signal

    try:
        start = ctypes.CDLL(driver.LIBRARY, mode=os.RTLD_NOLOAD).cuInit
    except OSError:
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the child runs no Python that could need another thread
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(driver.PROBE_SECONDS)
            os._exit(start(0) == _NOT_INITIALIZED)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0
