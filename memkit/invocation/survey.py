"""Finds out how this process was started."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from memkit.invocation import files, parsers
from memkit.invocation.launch import launch
from memkit.invocation.settings import Invocation, Setting
from memkit.machine.warning import is_library_file
from memkit.model._commands import masked
from memkit.plugins import imported

_HOLDS_SETTINGS = re.compile(r"(?i)conf|cfg|setting|arg|opt|param|const|default")
_MOST_FILES = 30


def whole_command() -> list[str] | None:
    """Without its secrets. ``None`` in a notebook or at a prompt."""
    if command := launch().command:
        return list(command)
    if not (script := _script()) or imported("ipykernel"):
        return None
    if "TORCHELASTIC_RUN_ID" in os.environ:
        import psutil

        program, *words = psutil.Process().parent().cmdline()  # type: ignore[union-attr]
    elif _is_as_started():
        program, *words = sys.orig_argv
    else:
        program, words = "python", [script.removeprefix(os.getcwd() + os.sep), *sys.argv[1:]]
    return masked([os.path.basename(program), *words])


def _is_as_started() -> bool:
    """Not where another program, such as a debugger or a profiler, runs the script within itself."""
    at = len(sys.orig_argv) - len(sys.argv)
    return at > 0 and (
        sys.orig_argv[at:] == sys.argv
        or (sys.orig_argv[at - 1 : at] + sys.orig_argv[at + 1 :] == ["-m", *sys.argv[1:]])
    )


def survey(command: Sequence[str], running: Iterable[str]) -> Invocation:
    """``running`` are the files of the calls that are under way."""
    arguments = masked(sys.argv[1:])
    is_direct = not any(word.endswith(".sh") for word in command)
    is_direct &= list(command[len(command) - len(arguments) :]) == arguments
    settings: list[Setting] = parsers.in_command(arguments) if is_direct else []
    code = [files.Code(path) for path in _own_files(running)]
    given = [*command, *(word.rpartition("=")[2] for word in arguments), *(one.value for one in settings)]
    for path in _existing(given, (".py",)):
        if path != _script():
            settings += files.Code(path, is_config=True).settings
    for path in _existing([*given, *sorted(text for one in code for text in one.texts)], files.CONFIG_SUFFIXES):
        settings += files.in_config(path)
    for path in _existing(command[:2], (".sh",)):
        settings += files.in_config(path)
    if hydra := imported("hydra.core.hydra_config"):
        settings += _for_hydra(hydra.HydraConfig)
    return Invocation(
        arguments=tuple(arguments),
        settings=(*settings, *(setting for one in code for setting in one.settings)),
        call_ends=tuple(end for one in code for end in one.call_ends),
    )


def _script() -> str | None:
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.path.abspath(path) if isinstance(path, str) else None


def _own_files(running: Iterable[str]) -> list[str]:
    modules = [vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)]
    likely = [path for path in modules if isinstance(path, str) and _HOLDS_SETTINGS.search(os.path.basename(path))]
    own = (path for path in (_script(), *running, *likely) if path and not is_library_file(path))
    return _existing(own, (".py",))


def _existing(paths: Iterable[str], suffixes: tuple[str, ...]) -> list[str]:
    found = (os.path.abspath(path) for path in paths if path.endswith(suffixes) and os.path.isfile(path))
    return list(dict.fromkeys(found))[:_MOST_FILES]


def _for_hydra(config: Any) -> Iterable[Setting]:
    """Hydra's files are named nowhere in the command."""
    sources = config.get().runtime.config_sources if config.initialized() else ()
    folders = [source.path for source in sources if source.provider == "main"]
    paths = [str(path) for folder in folders for path in sorted(Path(folder).glob("**/*.yaml"))]
    return [setting for path in paths[:_MOST_FILES] for setting in files.in_config(path)]
