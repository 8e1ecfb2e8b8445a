"""The environment variables that put a process on a set of simulated cards."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from memkit.simulator.build import FALLBACK_FOLDER, PRELOADED_SONAMES, library

MAX_CARDS = 8  # as in csrc/cards.h
MAX_MIB = 9_999_999


def card_variables(
    mib: Sequence[int], context_mib: int, ledger: str, capability: tuple[int, int] = (8, 0)
) -> dict[str, str]:
    """What to add to a process's environment to give it one card of each size. The library trusts these figures.

    Processes with the same ``ledger``, a file, share the cards. Each pays ``context_mib`` on every card that it uses.
    """
    simulator = library()
    real_libraries = [folder for entry in sys.path if (folder := Path(entry, "nvidia/cu13/lib").resolve()).is_dir()]
    search_path = [simulator.parent, *real_libraries, simulator.parent / FALLBACK_FOLDER]
    return {
        "GPUSIM_MIB": ",".join(map(str, mib)),
        "GPUSIM_CONTEXT_MIB": str(context_mib),
        "GPUSIM_LEDGER": ledger,
        "GPUSIM_MAJOR": str(capability[0]),
        "GPUSIM_MINOR": str(capability[1]),
        # Autotuners check what kernels wrote, and CUDA graphs are not simulated.
        **prepended("XLA_FLAGS", " ", "--xla_gpu_autotune_level=0", "--xla_gpu_enable_command_buffer="),
        "TF_CUDNN_USE_AUTOTUNE": "0",
        # Left to choose, JAX also looks for a TPU, which can mean asking a cloud's metadata server.
        "JAX_PLATFORMS": "cuda,cpu",
        **prepended("LD_PRELOAD", os.pathsep, simulator, *PRELOADED_SONAMES),
        **prepended("LD_LIBRARY_PATH", os.pathsep, *search_path),
    }


def prepended(variable: str, separator: str, *values: str | Path) -> dict[str, str]:
    return {variable: separator.join(filter(None, [*map(str, values), os.environ.get(variable)]))}
