"""Runs small programs in subprocesses, as a user would, on a real card, on simulated ones or on none."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import textwrap
import unittest
from pathlib import Path

import preloaded

TESTS = Path(__file__).parent
ROOT = TESTS.parent
MEMKIT = [sys.executable, "-m", "memkit"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
# TensorFlow crashes under a tight RLIMIT_DATA, but has a cap of its own for the CPU.
TENSORFLOW_HOST_CAP = {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": "512"}
MIB, GIB = 1 << 20, 1 << 30
LONGEST_RUN = 400


class Result(dict):
    """What a program passed to ``tell``, with its output and exit status as attributes."""

    def __init__(self, process, status=None):
        assert status is None or process.returncode == status, process.stdout[-3000:] + process.stderr[-5000:]
        self.status, self.stdout, self.stderr = process.returncode, process.stdout, process.stderr
        self.told = [json.loads(line[2:]) for line in process.stdout.splitlines() if line.startswith("@@")]
        super().__init__(pair for values in self.told for pair in values.items())


class Machine:
    def __init__(self, folder, variables, imported=()):
        self.folder = Path(folder)
        self.imported = imported
        """The modules that ``run`` may import before the program's first line, to save time."""
        quiet = {
            "TF_CPP_MIN_LOG_LEVEL": "3",
            "TF_ENABLE_ONEDNN_OPTS": "0",  # its allocator, the default on some processors, keeps what is freed
            "JAX_PLATFORMS": "cpu",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "USE_HUB_KERNELS": "0",
            "WANDB_MODE": "disabled",
            "MEMKIT_CLAIMS": str(self.folder / "claims"),
        }
        self.environment = os.environ | quiet | variables
        self.add_path(TESTS)

    def add_path(self, folder):
        self.environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(folder), self.environment.get("PYTHONPATH")])
        )

    def write(self, source, name="train.py"):
        """Save a program. Its first line brings in memkit and the helpers, so its own lines keep their numbers."""
        path = self.folder / name
        path.write_text("import memkit; from workload import *" + textwrap.dedent("\n" + source.lstrip("\n")))
        return str(path)

    def command(self, *command, status=0, stdin=None, **variables):
        process = subprocess.run(
            list(map(str, command)),
            env=self.environment | variables,
            cwd=self.folder,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=LONGEST_RUN,
        )
        return Result(process, status)

    def run(self, source, *arguments, status=0, **variables):
        """Run a program. With variables of its own it starts afresh, since an import may read them."""
        program = self.write(source)
        if variables or not self.imported:
            return self.command(sys.executable, program, *arguments, status=status, **variables)
        return Result(
            preloaded.run(self.imported, program, arguments, self.environment, self.folder, LONGEST_RUN), status
        )

    def start(self, *command, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(list(map(str, command)), env=self.environment, cwd=self.folder, **pipes | options)


def skip_on(framework, version, reason):
    """Ends a test where an old version behaves otherwise. The benchmarks use this file without pytest."""
    if importlib.metadata.version(framework).startswith(f"{version}."):
        raise unittest.SkipTest(f"{framework} {version} {reason}")


def assert_shown(page, output):
    """A page of the manual shows exactly this output. Where a figure varies from run to run, the page has ``…``."""
    blocks = re.findall(r"```text\n(.*?)\n```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)
    patterns = [re.escape(block).replace("…", "[^\n]*") for block in blocks]
    assert any(re.fullmatch(pattern, output.strip("\n")) for pattern in patterns), f"{page} should show:\n{output}"
