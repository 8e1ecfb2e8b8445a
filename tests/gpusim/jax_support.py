"""Import this module before JAX first looks for devices, and it will find the simulated cards.

JAX skips its CUDA backend unless a /dev/nvidia* file exists, so that check is replaced. This module does not import
JAX, which leaves a test free to choose when that happens, and it does nothing outside the simulator.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

HARDWARE_MODULE = "jax._src.hardware_utils"


def _patch(module: ModuleType) -> None:
    vars(module)["has_visible_nvidia_gpu"] = lambda: True


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _patch(module)


class _PatchingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == HARDWARE_MODULE else None
        if spec and spec.origin:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


if "GPUSIM_LEDGER" in os.environ:
    if HARDWARE_MODULE in sys.modules:
        _patch(sys.modules[HARDWARE_MODULE])
    else:
        sys.meta_path.insert(0, _PatchingFinder())
