"""Compile the simulator against the headers and symbol lists that the frameworks' wheels ship."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "csrc"
SITE = Path(sysconfig.get_paths()["purelib"])
TF_INCLUDE = SITE / "tensorflow/include"
CUDA_12_INCLUDE = TF_INCLUDE / "external/cuda_cudart/include"
CUDA_13 = SITE / "nvidia/cu13"
CUDNN = SITE / "nvidia/cudnn"

LIBRARY_NAME = "libgpusim.so"
# Wheels find the real libraries of these names through their RPATH, which outranks LD_LIBRARY_PATH, and JAX then takes
# its functions from that handle. A name that is already loaded outranks both, so the simulator is preloaded under each.
PRELOADED_SONAMES = ["libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcudnn.so.9"]
# The names under which the frameworks dlopen the libraries that the simulator stands in for.
SONAMES = [
    *PRELOADED_SONAMES,
    "libcuda.so",
    "libcuda.so.1",
    "libnvidia-ml.so.1",
    "libcudart.so.12",
    "libcublas.so.12",
    "libcublasLt.so.12",
    "libcufft.so.11",
    "libcusolver.so.11",
]
# TensorFlow ignores the cards unless it can open this one, but JAX calls into it. So the link lives in a subfolder that
# is searched after the real library's.
FALLBACK_FOLDER = "fallback"
FALLBACK_SONAME = "libcusparse.so.12"
# Each library's "not supported" status, for functions whose callers would go on to use an unwritten pointer or size.
REFUSALS = {
    r"nvml": 3,
    r"cu(da)?(Malloc|MemAlloc|MemPoolCreate|CtxCreate|Ipc|Mem(Export|Import)|StreamBeginCapture)": 801,
    r"cudnn(\w*Get\w*Size|GetRNN)": 3000,
}


def unavailable() -> str | None:
    """Say why the simulator cannot run here, or return None if it can. Imports no framework and builds nothing."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "gpusim needs Linux on x86-64"
    if prebuilt := os.environ.get("GPUSIM_LIBRARY"):
        return None if Path(prebuilt).is_file() else f"GPUSIM_LIBRARY names {prebuilt}, which is not a file"
    for program in ("cc", "nm"):
        if not shutil.which(program):
            return f"gpusim needs {program} on PATH"
    if not all(folder.is_dir() for folder in (CUDA_12_INCLUDE, CUDA_13, CUDNN)):
        return "gpusim needs tensorflow and the CUDA 13 build of torch, or a prebuilt library in GPUSIM_LIBRARY"
    return None


def library() -> Path:
    """Return the library that GPUSIM_LIBRARY names, or else a cached build, which the first caller compiles."""
    if reason := unavailable():
        raise RuntimeError(reason)
    if prebuilt := os.environ.get("GPUSIM_LIBRARY"):
        return Path(prebuilt).resolve()

    import fcntl  # not at the top, so that unavailable() can answer on Windows

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpusim").resolve()
    folder = cache / _fingerprint()
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                # Built aside and renamed, so that an interrupted build is never taken for a finished one.
                with tempfile.TemporaryDirectory(dir=cache) as scratch:
                    _compile(Path(scratch)).rename(folder)
    return folder / LIBRARY_NAME


def _fingerprint() -> str:
    """Hash all that a build depends on: the sources, this recipe and the installed CUDA packages."""
    digest = hashlib.sha256()
    for path in (Path(__file__), *sorted(SOURCES.glob("*.[ch]"))):
        digest.update(path.read_bytes())
    for stem in ("nvidia", "tensorflow"):
        for package in sorted(SITE.glob(f"{stem}*.dist-info")):
            digest.update(package.name.encode())
    return digest.hexdigest()[:12]


def _compile(scratch: Path) -> Path:
    """Build the library and its links in a new folder under `scratch`, and return that folder."""

    def cc(*arguments: str | Path) -> None:
        flags = ["-O1", "-fPIC", f"-DCUDNN_VERSION={_cudnn_version()}", f"-I{TF_INCLUDE}/external/cuda_nvcc/include"]
        subprocess.run(["cc", *flags, *arguments], cwd=scratch, check=True)

    # Weak, so that a function defined in the sources takes the place of its stub.
    stubs = (f"__attribute__((weak)) int {name}(void) {{ return {_stub_status(name)}; }}\n" for name in _api_names())
    (scratch / "stubs.c").write_text("".join(stubs))
    # PyTorch asks each library for a symbol version named after it. Empty ones satisfy the loader and leave the
    # functions unversioned, so that they match the references of any CUDA release.
    (scratch / "versions.map").write_text("".join(f"{name} {{}};\n" for name in PRELOADED_SONAMES))

    properties = SOURCES / "properties.c"
    cc(f"-I{CUDA_12_INCLUDE}", "-c", properties, "-o", "properties12.o")
    cc(f"-I{CUDA_13 / 'include'}", "-c", properties, "-o", "properties13.o")

    folder = scratch / "lib"
    folder.mkdir()
    cudnn8 = SOURCES / "cudnn8.c"
    sources = [path for path in sorted(SOURCES.glob("*.c")) if path not in (properties, cudnn8)]
    inputs = [*sources, "stubs.c", "properties12.o", "properties13.o"]
    cc("-shared", "-Wl,--version-script=versions.map", *inputs, "-o", folder / LIBRARY_NAME)
    cc("-shared", cudnn8, "-Wl,--no-as-needed", f"-L{folder}", f"-l:{LIBRARY_NAME}", "-o", folder / "libcudnn.so.8")
    for name in SONAMES:
        (folder / name).symlink_to(LIBRARY_NAME)
    (folder / FALLBACK_FOLDER).mkdir()
    (folder / FALLBACK_FOLDER / FALLBACK_SONAME).symlink_to(Path("..", LIBRARY_NAME))
    return folder


def _api_names() -> list[str]:
    """List every function that the frameworks may call."""
    names: set[str] = set()
    for api in ("cuda", "cudart", "cublas", "cublasLt", "cudnn", "nvml"):
        names.update(re.findall(r'"(\w+)"', (TF_INCLUDE / f"xla/tsl/cuda/{api}.inc").read_text()))
    for name in ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13"):
        names.update(_exported(CUDA_13 / "lib" / name))
    names.update(_exported(CUDNN / "lib/libcudnn.so.9"))
    return sorted(names)


def _exported(path: Path) -> list[str]:
    listing = subprocess.run(["nm", "-D", "--defined-only", path], capture_output=True, text=True, check=True)
    return re.findall(r" T (_*(?:cu|nvml)\w+)", listing.stdout)


def _stub_status(name: str) -> int:
    return next((status for pattern, status in REFUSALS.items() if re.match(pattern, name)), 0)


def _cudnn_version() -> int:
    header = (CUDNN / "include/cudnn_version.h").read_text()
    major, minor, patch = re.findall(r"#define CUDNN_(?:MAJOR|MINOR|PATCHLEVEL) (\d+)", header)
    return int(major) * 10000 + int(minor) * 100 + int(patch)
