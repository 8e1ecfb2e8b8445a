"""Picks the logs out of a job's folder or archive."""

import os
from collections.abc import Callable
from pathlib import PurePath

# Code, settings and prose speak of failures without having them, and data and weights take long to read.
_CODE = ".py .pyc .pyi .pyx .c .cc .cpp .h .hpp .cu .cuh .rs .go .java .js .ts .sh .bat .ps1 .sbatch .md .rst .so .dll"
_DATA = ".pt .pth .ckpt .safetensors .gguf .onnx .h5 .keras .pb .npy .npz .pkl .parquet .arrow .bin .png .jpg .mp4"
_SETTINGS = ".toml .ini .cfg .conf .po .sql .diff .patch"
_NOT_LOGS = frozenset(f"{_CODE} {_SETTINGS} {_DATA}".split())
_NOT_THE_JOBS = frozenset({".git", "__pycache__", "site-packages", "node_modules"})


def may_be_a_log(name: str) -> bool:
    path = PurePath(name)
    return path.suffix.lower() not in _NOT_LOGS and _NOT_THE_JOBS.isdisjoint(path.parts)


def logs_under(folder: str, on_error: Callable[[OSError], None]) -> list[str]:
    """The regular files that may be logs, in the order of their names."""
    paths: list[str] = []
    for parent, folders, names in os.walk(folder, onerror=on_error):
        folders[:] = [name for name in folders if name not in _NOT_THE_JOBS]
        paths += [str(PurePath(parent, name)) for name in names if may_be_a_log(name)]
    return sorted(filter(os.path.isfile, paths))
