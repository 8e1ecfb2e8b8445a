"""What memkit adds to the start of a process, against the time of ``import torch``."""

import compileall
import sys

from benchmarks.timing import import_torch_seconds, judged, machine, seconds
from messages import torch_oom
from rig import MEMKIT, ROOT


def measure():
    for package in ("memkit", "memkit_torch", "memkit_tf"):  # as installing does, and as PyTorch's files are
        compileall.compile_dir(ROOT / package, quiet=1)
    torch = import_torch_seconds()
    cold = seconds(sys.executable, "-c", f"import memkit; str(memkit.diagnose({torch_oom()!r}))")
    print(f"     import torch {torch:.2f} s; cold diagnosis {cold:.3f} s")
    yield judged("cold diagnosis / import torch", cold / torch, at_most=0.1)
    with machine(8192) as gpu:
        bare = [sys.executable, "-c", "pass"]
        added = seconds(*MEMKIT, "run", "--fraction", "0.5", "--", *bare, environment=gpu.environment)
        added -= seconds(*bare, environment=gpu.environment)
    print(f"     memkit run adds {added:.3f} s")
    yield judged("memkit run's start-up / import torch", added / torch, at_most=0.2)
