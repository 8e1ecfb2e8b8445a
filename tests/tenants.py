"""Jobs that share simulated cards, as forks of a test's program so that each costs no start-up."""

import atexit
import ctypes
import json
import os
import random
import signal
import time
import traceback
from contextlib import suppress

import workload

import memkit
from memkit.limits.coordinator import coordinator
from memkit.machine import nvml
from memkit.placement.board import folder, open_board

__all__ = ["Job", "crowd", "hog", "place", "queue_of", "share_with_all_users"]

MIB, GIB = 1 << 20, 1 << 30
USERS = (54321, 54322)
_PR_SET_KEEPCAPS, _CAPABILITY_VERSION, _CAP_DAC_READ_SEARCH = 8, 0x20080522, 2


class Job:
    """Runs a function in a fork, which then stays until it is killed."""

    def __init__(self, function, *arguments, uid=None, stays=True, **options):
        reader, writer = os.pipe()
        self.pid = os.fork()
        if self.pid:
            os.close(writer)
            self._answers = os.fdopen(reader)
            atexit.register(self.kill)
            return
        try:
            if uid:
                _become(uid)
            try:
                answer = function(*arguments, **options)
            except (memkit.MemkitError, KeyboardInterrupt) as error:
                answer = f"{type(error).__name__}: {error}"
            os.write(writer, json.dumps(answer).encode() + b"\n")
            while stays:
                signal.pause()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def answer(self):
        """What the function returned, memkit's error as text, or None after any other error."""
        return json.loads(self._answers.readline() or "null")

    def kill(self):
        atexit.unregister(self.kill)
        os.kill(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


def _become(uid):
    """Give up root, but for the right to read: Python and memkit may be installed in root's home."""
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_KEEPCAPS, 1)
    os.setgid(uid)
    os.setuid(uid)
    kept = 1 << _CAP_DAC_READ_SEARCH
    assert libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)(kept, kept)) == 0


def share_with_all_users():
    os.chmod(os.environ["GPUSIM_LEDGER"], 0o666)
    os.chmod(os.path.dirname(folder()), 0o1777)


def place(gib=None, devices="auto", wait=False, takes=0):
    """Call ``limit``, take some memory behind its back, and return the cards that the process got."""
    memkit.limit(max_memory=gib and int(gib * GIB), devices=devices, wait=wait)
    if takes:
        hog(takes)
    return os.environ["CUDA_VISIBLE_DEVICES"]


def hog(gib, card=0):
    """Hold memory as a program that knows nothing of memkit does."""
    runtime = ctypes.CDLL(None)
    assert runtime.cudaSetDevice(card) == 0
    assert runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(int(gib * GIB))) == 0


def queue_of(length):
    """Wait until the queue has this length, and return its pids."""
    while True:
        with suppress(memkit.LimitError), open_board() as board:
            if len(waiters := board.waiters()) == length:
                return [entry.record.pid for entry in waiters]
        time.sleep(0.02)


def crowd(count, frameworks, *, uses_memkit=True, longest_delay=1.0, seed=0):
    """Start jobs of mixed sizes at once, each of which fills its cap after a delay and then ends.

    The rival to memkit's placement picks the card with the most free memory. Returns the part of its cap that
    each job got, and the largest part of a card that was ever promised.
    """
    for framework in frameworks:
        workload.load(framework)
    coordinator().frameworks()
    share_with_all_users()
    draw = random.Random(seed)
    gate, opener = os.pipe()

    def work(framework, mib, delay):
        os.read(gate, 1)
        cards = [card for card, _ in nvml.cards()]
        emptiest = max(range(len(cards)), key=lambda index: nvml.free_bytes(cards[index]))
        where = {"devices": "auto", "wait": True} if uses_memkit else {"devices": [emptiest]}
        memkit.limit(max_memory=mib * MIB, shares={name: int(name == framework) for name in frameworks}, **where)
        time.sleep(delay)
        filled = workload.fill(framework, piece=mib / 64 * MIB / workload.eighth()) * workload.eighth()
        time.sleep(longest_delay)
        return filled / (mib * MIB)

    users = USERS if os.geteuid() == 0 else (None, None)
    jobs = [
        Job(
            work,
            frameworks[index % len(frameworks)],
            draw.randrange(700, 6000),
            draw.uniform(0, longest_delay),
            uid=users[index // 2 % 2],
            stays=False,
        )
        for index in range(count)
    ]
    os.write(opener, bytes(count))
    most_promised, running = 0, list(jobs)
    while running:
        time.sleep(0.05)
        most_promised = max(most_promised, _most_promised())
        running = [job for job in running if not os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)]
    return [job.answer() or 0 for job in jobs], most_promised


def _most_promised():
    if not os.path.isdir(folder()):
        return 0
    with open_board() as board, board.locked(60):
        claims = [entry.record.cards for entry in board.claims()]
    return max(sum(cards.get(card.uuid, 0) for cards in claims) / card.total_bytes for card, _ in nvml.cards())
