"""Large logs: against grep, and against themselves at a quarter of the size."""

import json
import sys

from benchmarks.timing import judged, machine, seconds
from messages import torch_oom, traceback
from rig import GIB, MEMKIT

GREP = ["grep", "-ciE", "out of memory|OOM|RESOURCE_EXHAUSTED|ALLOC_FAILED|Killed"]
LINE = (
    "2026-03-01 12:{:02}:{:02},123 INFO [rank{}] epoch 3 step {} loss=0.{} lr=3e-4 memory: 11023 MiB, 812.5 samples/s\n"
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


def _peak_mib(cpu, log):
    *found, kibibytes = cpu.command(
        sys.executable, "-c", PEAK, *MEMKIT, "diagnose", "--all", "--json", log
    ).stdout.splitlines()
    assert [json.loads(line)["cause"] for line in found] == ["working_set"]
    return int(kibibytes) / 1024


def measure():
    with machine() as cpu:
        steps = "".join(LINE.format(i // 60 % 60, i % 60, i % 8, i, i * 7919 % 9973) for i in range(10_000))
        log = _write(cpu.folder / "job.log", steps, GIB // len(steps) + 1, traceback(torch_oom()))
        ours, grep = seconds(*MEMKIT, "diagnose", log, repeats=5), seconds(*GREP, log, repeats=5)
        print(f"     1 GiB log: memkit {ours:.2f} s, grep {grep:.2f} s")
        yield judged("1 GiB log, time / grep's", ours / grep, at_most=2)
        yield judged("1 GiB log, memory", _peak_mib(cpu, log), at_most=150, unit=" MiB")
        shapes = {
            "100,000 repeats": (torch_oom() + "\n", 100_000),
            "one 100 MB line": ("x" * (10**6 // 4), 400),
            "one 100 MB progress bar": ("\r 50%|#####     | 5/10 [00:01]" * 8_333, 400),
        }
        for label, (piece, count) in shapes.items():
            quarter, whole = (
                seconds(*MEMKIT, "diagnose", _write(log, piece, part, torch_oom()), repeats=1)
                for part in (count // 4, count)
            )
            print(f"     {label}: {whole:.2f} s, {_peak_mib(cpu, log):.0f} MiB")
            yield judged(f"{label}, time / a quarter's", whole / quarter, at_most=5)
