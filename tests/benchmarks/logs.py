"""Large logs: against grep, against a plain log, against the first release, and against themselves at a quarter."""

import json
import subprocess
import sys

from benchmarks.timing import judged, machine, seconds, with_bytecode
from messages import torch_oom, traceback
from rig import GIB, MEMKIT, MIB, ROOT

GREP = ["grep", "-ciE", "out of memory|OOM|RESOURCE_EXHAUSTED|ALLOC_FAILED|Killed"]
FIRST_RELEASE = "5549f30"
LONG_LINE = (
    "2026-03-01 12:{minute:02}:{second:02},123 INFO [rank{rank}] epoch 3 step {step} loss=0.{noise} lr=3e-4 "
    "memory: 11023 MiB, 812.5 samples/s\n"
)
SHORT_LINE = "12:{minute:02}:{second:02} INFO [rank{rank}] step {step} loss=0.{noise} memory={rank}MB\n"
SERVING_LINE = (
    "INFO 03-01 12:{minute:02}:{second:02} [loggers.py:111] Engine 000: Avg generation throughput: {noise}.5 tokens/s, "
    "Running: {rank} reqs, Waiting: 0 reqs, GPU KV cache usage: {second}.1%\n"
)
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _write(path, piece, count, end):
    with path.open("w") as file:
        for _ in range(count):
            file.write(piece)
        file.write(end)
    return path


def _log_of(path, line, size):
    piece = "".join(
        line.format(minute=step // 60 % 60, second=step % 60, rank=step % 8, step=step, noise=step * 7919 % 9973)
        for step in range(10_000)
    )
    return _write(path, piece, size // len(piece) + 1, traceback(torch_oom()))


def _diagnosing(cpu, log, repeats):
    return seconds(*MEMKIT, "diagnose", log, repeats=repeats, environment=cpu.environment, check=True)


def _peak_mib(cpu, log):
    """It also checks that the failure is found."""
    *found, kibibytes = cpu.command(
        sys.executable, "-c", PEAK, *MEMKIT, "diagnose", "--all", "--json", log
    ).stdout.splitlines()
    assert [json.loads(line)["cause"] for line in found] == ["working_set"]
    return int(kibibytes) / 1024


def _against_grep(cpu, log):
    for label, line in {"long lines": LONG_LINE, "short lines": SHORT_LINE}.items():
        _log_of(log, line, GIB)
        ours, grep = _diagnosing(cpu, log, 3), seconds(*GREP, log, repeats=3)
        print(f"     1 GiB of {label}: memkit {ours:.2f} s, grep {grep:.2f} s")
        yield judged(f"1 GiB of {label}, time / grep's", ours / grep, at_most=1.5)
        yield judged(f"1 GiB of {label}, memory", _peak_mib(cpu, log), at_most=150, unit=" MiB")


def _against_a_plain_log(cpu, log):
    plain, serving = (_diagnosing(cpu, _log_of(log, line, 256 * MIB), 3) for line in (LONG_LINE, SERVING_LINE))
    print(f"     256 MiB: plain {plain:.2f} s, serving {serving:.2f} s")
    yield judged("a log with KV cache on every line, time / a plain one's", serving / plain, at_most=5)
    yield judged("a log with KV cache on every line, memory", _peak_mib(cpu, log), at_most=150, unit=" MiB")


def _against_the_first_release(cpu, log):
    release = cpu.folder / "release"
    install = [sys.executable, "-m", "pip", "install", "-q", "--target", release, f"git+file://{ROOT}@{FIRST_RELEASE}"]
    subprocess.run(install, check=True)
    _write(log, torch_oom() + "\n", 100_000, "")
    ours = _diagnosing(cpu, log, 3)
    # Without site-packages and the current folder, so that none of today's plugins reach it.
    program = f"import sys; sys.path[0] = {str(release)!r}; from memkit.cli import main; sys.exit(main())"
    theirs = seconds(sys.executable, "-S", "-c", program, "diagnose", log, repeats=1, check=True)
    print(f"     100,000 repeats: {ours:.2f} s, the first release {theirs:.2f} s")
    yield judged("100,000 repeats, time / the first release's", ours / theirs, at_most=0.2)
    yield judged("100,000 repeats, memory", _peak_mib(cpu, log), at_most=150, unit=" MiB")


def _against_a_quarter(cpu, log):
    for label, piece in {"line": "x" * 250_000, "progress bar": "\r 50%|#####     | 5/10 [00:01]" * 8_333}.items():
        quarter, whole = (_diagnosing(cpu, _write(log, piece, count, torch_oom()), 1) for count in (100, 400))
        yield judged(f"one {label} of 100 MB, time / a quarter's", whole / quarter, at_most=5)
        yield judged(f"one {label} of 100 MB, memory", _peak_mib(cpu, log), at_most=150, unit=" MiB")


def measure():
    with machine() as cpu:
        cpu.environment = with_bytecode(cpu.environment, cpu.folder)
        for comparison in (_against_grep, _against_a_plain_log, _against_the_first_release, _against_a_quarter):
            yield from comparison(cpu, cpu.folder / "job.log")
