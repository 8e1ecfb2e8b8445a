"""The environment variables that put a process on a set of simulated cards."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gpusim._build import CUDA_13, FALLBACK_FOLDER, PRELOADED_SONAMES, library

MAX_CARDS = 8  # as in csrc/cards.h
MAX_MIB = 9_999_999
CONTEXT_MIB = 300
PIDS = ("own", "host")
PROCESS_BYTES = ("true", "zero", "unavailable")


def check_sizes(mib: Sequence[int], *costs_mib: int) -> None:
    """Raise ValueError for sizes that the library, which trusts its environment, would misread."""
    for size in (*mib, *costs_mib):
        if type(size) is not int or not 0 <= size <= MAX_MIB:
            raise ValueError(f"{size!r} is not a whole number of MiB from 0 to {MAX_MIB}")
    if not 1 <= len(mib) <= MAX_CARDS or not all(mib):
        raise ValueError(f"give 1 to {MAX_CARDS} sizes above zero")


@contextmanager
def cards(
    *mib: int,
    context_mib: int = CONTEXT_MIB,
    pids: str = "own",
    process_bytes: str = "true",
    memory_figures: bool = True,
    reserved_mib: int = 0,
) -> Iterator[dict[str, str]]:
    """Yield the variables to add to a subprocess's environment to give it one card of each size.

    Processes given the same variables share the cards. Each pays `context_mib` on every card that it uses.
    The other arguments make NVML answer as it does on some real machines: see README.md.
    """
    check_sizes(mib, context_mib, reserved_mib)
    if pids not in PIDS or process_bytes not in PROCESS_BYTES:
        raise ValueError(f"pids must be one of {PIDS}, and process_bytes one of {PROCESS_BYTES}")
    simulator = library()
    search_path = [simulator.parent, CUDA_13 / "lib", simulator.parent / FALLBACK_FOLDER]
    with tempfile.NamedTemporaryFile(prefix="gpusim-") as ledger:
        yield {
            "GPUSIM_MIB": ",".join(map(str, mib)),
            "GPUSIM_CONTEXT_MIB": str(context_mib),
            "GPUSIM_LEDGER": ledger.name,
            "GPUSIM_PIDS": pids,
            "GPUSIM_PROCESS_BYTES": process_bytes,
            "GPUSIM_MEMORY_FIGURES": str(int(memory_figures)),
            "GPUSIM_RESERVED_MIB": str(reserved_mib),
            # Autotuners check what kernels wrote, and CUDA graphs are not simulated.
            **_prepended("XLA_FLAGS", " ", "--xla_gpu_autotune_level=0", "--xla_gpu_enable_command_buffer="),
            "TF_CUDNN_USE_AUTOTUNE": "0",
            # Left to choose, JAX also looks for a TPU, which can mean asking a cloud's metadata server.
            "JAX_PLATFORMS": "cuda,cpu",
            **_prepended("LD_PRELOAD", os.pathsep, simulator, *PRELOADED_SONAMES),
            **_prepended("LD_LIBRARY_PATH", os.pathsep, *search_path),
            **_prepended("PATH", os.pathsep, Path(sys.executable).parent),
        }


def _prepended(variable: str, separator: str, *values: str | Path) -> dict[str, str]:
    return {variable: separator.join(filter(None, [*map(str, values), os.environ.get(variable)]))}
