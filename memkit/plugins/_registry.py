"""Finds the backends, and keeps a faulty one from harming the rest."""

import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from typing import Any, TypeVar

from attrs import evolve

from memkit.machine.state import process_wide
from memkit.model import BackendStatus, MemkitError, MemkitWarning
from memkit.plugins._contract import CAPABILITIES, CONTRACT_VERSION, Backend, ReadsMessages
from memkit.plugins._formats import Format
from memkit.plugins._helpers import imported, is_library_file

T = TypeVar("T")

_GROUP = "memkit.backends"
_SERVERS = ("vllm", "sglang", "tgi", "llama_cpp", "ollama", "triton_server")
_PROGRAMS = (*_SERVERS, "mlx", "paddle", "xgboost", "faiss", "tflite")
_BUILT_IN = ("cuda", "xla", "cupy", "onnxruntime", "numpy", "os", "schedulers", *_PROGRAMS)


class Registry:
    def __init__(self) -> None:
        self.loaded: dict[str, Backend] = {}
        self.statuses: list[BackendStatus] = []
        self.capable: dict[type, list[Any]] = {capability: [] for capability in CAPABILITIES}
        self.lock = threading.RLock()
        self.complete = self._has_begun = False
        self.on_register: list[Callable[[], None]] = []

    def add(self, backend: Any, source: str) -> None:
        backend = backend() if isinstance(backend, type) else backend
        _check(backend)
        if backend.name in self.loaded:
            raise MemkitError(f"another backend is already called {backend.name!r}; rename one of them")
        capabilities = [capability for capability in CAPABILITIES if _implements(backend, capability)]
        self.loaded[backend.name] = backend
        for capability in capabilities:
            self.capable[capability].append(backend)
        names = tuple(capability.__name__ for capability in capabilities)
        problems = tuple(_half_implemented(backend))
        self.statuses.append(BackendStatus(name=backend.name, source=source, capabilities=names, problems=problems))
        for problem in problems:
            warn(problem)

    def discover_once(self) -> None:
        with self.lock:
            if not self._has_begun:  # a plugin may call register(), and so come here again, as it is imported
                self._has_begun = True
                self.discover()
                self.complete = True

    def discover(self) -> None:
        # memkit's own entry points come first, so that a plugin cannot take their names.
        points = sorted(_entry_points(self), key=lambda found: (found[0] != "memkit-ml", found[0], found[1].name))
        for source, point in points:
            try:
                self.add(point.load(), source)
            except (Exception, SystemExit) as error:
                self.statuses.append(BackendStatus(name=point.name, source=source, error=describe(error)))

    @property
    def broken(self) -> list[BackendStatus]:
        return [status for status in self.statuses if status.error]


def _entry_points(registry: Registry) -> set[tuple[str, metadata.EntryPoint]]:
    """Ask each distribution by itself: one malformed file makes ``metadata.entry_points()`` raise."""
    found: set[tuple[str, metadata.EntryPoint]] = set()
    for distribution in metadata.distributions():
        mentions_memkit = False
        try:
            if mentions_memkit := _GROUP in (distribution.read_text("entry_points.txt") or ""):
                name = distribution.name
                found.update((name, point) for point in distribution.entry_points.select(group=_GROUP))
        except Exception as error:
            if mentions_memkit:
                name = str(distribution.name)
                problem = f"its entry_points.txt is malformed ({describe(error)})"
                registry.statuses.append(BackendStatus(name=name, source=name, error=problem))
    return found


@cache
def _members(capability: type) -> list[str]:
    return [name for name in vars(capability) if not name.startswith("_")]


def _implements(backend: Any, capability: type) -> bool:
    # Before Python 3.12, asking every protocol about every backend takes a tenth of a cold diagnosis.
    return all(hasattr(backend, name) for name in _members(capability)) and isinstance(backend, capability)


def _half_implemented(backend: Any) -> Iterator[str]:
    for capability in CAPABILITIES:
        members = _members(capability)
        missing = [name for name in members if not hasattr(backend, name)]
        if 0 < len(missing) < len(members):
            yield (
                f"The memkit backend {backend.name!r} has only a part of {capability.__name__}, so memkit does not use "
                f"that capability. It lacks {', '.join(missing)}."
            )


def _check(backend: Any) -> None:
    if missing := [name for name in ("name", "module", "contract") if not hasattr(backend, name)]:
        raise MemkitError(f"a backend needs the attributes name, module and contract; it lacks {', '.join(missing)}")
    if backend.contract != CONTRACT_VERSION:
        raise MemkitError(f"it wants contract {backend.contract!r}, and this memkit speaks {CONTRACT_VERSION}")
    if not isinstance(backend.name, str) or not re.fullmatch(r"[\w.-]+", backend.name):
        raise MemkitError(f"its name must be one word, not {backend.name!r}")
    if not isinstance(backend.module, str | None):
        raise MemkitError(f"its module must be a module's name or None, not {backend.module!r}")
    if isinstance(backend, ReadsMessages):
        for form in expect(backend.formats, list | tuple):
            if not all(expect(keyword, str).strip() for keyword in expect(form, Format).keywords):
                raise MemkitError(f"its format {form.name!r} has an empty keyword")


def _with_built_in_backends() -> Registry:
    fresh = Registry()
    for name in _BUILT_IN:
        fresh.add(import_module(f"memkit.builtin.{name}").backend, "built in")
    return fresh


_registry = process_wide(_with_built_in_backends)


def registry() -> Registry:
    known = _registry()
    if not known.complete:  # otherwise without the lock, which a fork could leave held
        known.discover_once()
    return known


def capable(capability: Callable[..., T]) -> list[tuple[Backend, T]]:
    """A pair for each backend with the capability: the same object, typed as a ``Backend`` and as the capability."""
    return [(backend, backend) for backend in registry().capable[capability]]  # type: ignore[index]


def active(capability: Callable[..., T]) -> list[tuple[Backend, T]]:
    """The same, for backends whose framework has been imported."""
    return [pair for pair in capable(capability) if pair[0].module is None or imported(pair[0].module)]


def describe(error: BaseException) -> str:
    try:
        return str(error) if isinstance(error, MemkitError) else f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def expect(value: T, kind: Any) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {getattr(kind, '__name__', kind)}, got {type(value).__name__}")
    return value


def warn(message: str) -> None:
    """Warn on a path that must not raise, even where warnings are errors."""
    try:
        warnings.warn(message, MemkitWarning, stacklevel=users_stack_level())
    except MemkitWarning as warning:
        warnings.showwarning(warning, MemkitWarning, __file__, 0)


def users_stack_level() -> int:
    """The ``stacklevel`` at which the caller's warning points at the user's line, however deep it was found."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return next((level for level, file in enumerate(files, 1) if not is_library_file(file)), 2)


@contextmanager
def guarded(name: str, task: str) -> Iterator[None]:
    """Turn a backend's failure into a warning that names it."""
    try:
        yield
    except Exception as error:
        warn(f"The memkit backend {name!r} failed to {task}: {describe(error)}")


def register(backend: Backend) -> None:
    """Add a backend that has no entry point. A cap that is in force then covers it too.

    :param backend: An object with the attributes of ``memkit.plugins.Backend``, or its class.
    :raises MemkitError: If it does not meet the contract, or its name is taken.

    For example::

        memkit.register(AcmeBackend())
    """
    known = registry()
    with known.lock:
        if any(backend is other for other in known.loaded.values()):
            return
        try:
            known.add(backend, "registered")
        except Exception as error:
            name = getattr(backend, "name", type(backend).__name__)
            raise MemkitError(f"Cannot register the backend {name!r}: {describe(error)}") from error
    for listener in known.on_register:
        listener()


def backends() -> tuple[BackendStatus, ...]:
    """List the backends that were found. It imports no framework.

    :returns: Each with its capabilities, or with the reason why it did not load.

    For example::

        for status in memkit.backends():
            print(status)
    """
    known = registry()
    return tuple(
        status if status.error else evolve(status, framework_version=_version(known.loaded[status.name].module))
        for status in known.statuses
    )


def _version(module: str | None) -> str | None:
    if module is None:
        return None
    if version := getattr(imported(module), "__version__", None):
        return str(version)
    # A module's distribution may carry a suffix, as in tensorflow-cpu or cupy-cuda12x.
    for distribution in metadata.distributions():
        with guarded(module, "tell its framework's version"):
            if (distribution.name or "").replace("-", "_").startswith(module) and any(
                file.parts == (module, "__init__.py") or file.parts == (f"{module}.py",)
                for file in distribution.files or ()
            ):
                return distribution.version
    return None
