"""Runs programs in forks of a Python that has imported a framework already, since that import is most of a test's time.

Importing a framework does not start CUDA, so each fork still finds its own cards in its own environment.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

# These are read after the import, so forks of one server may differ in them.
READ_LATE = ("GPUSIM_", "CUDA_VISIBLE_DEVICES", "MEMKIT_", "PYTEST_")


def run(modules, program, arguments, environment, folder, seconds):
    """What ``subprocess.run`` gives for ``python program ...``, with the modules imported beforehand."""
    early = {name: value for name, value in environment.items() if not name.startswith(READ_LATE)}
    server = _server(tuple(modules), json.dumps(early, sort_keys=True))
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, name) for name in ("stdout", "stderr")]
        command = [program, *map(str, arguments)]
        request = [command, environment, str(folder), list(map(str, outputs))]
        server.stdin.write(json.dumps(request).encode() + b"\n")
        pid = int(server.stdout.readline())
        if not select.select([server.stdout], [], [], seconds)[0]:
            os.killpg(pid, signal.SIGKILL)
            server.stdout.readline()
            raise subprocess.TimeoutExpired(command, seconds)
        status = int(server.stdout.readline())
        return subprocess.CompletedProcess(command, status, *(path.read_text(errors="replace") for path in outputs))


@functools.cache
def _server(modules, environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    server = subprocess.Popen([sys.executable, __file__, *modules], env=json.loads(environment), **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    """Answer each request with the fork's id and then its exit status. Only a fork returns."""
    answers = os.dup(1)
    with contextlib.redirect_stdout(sys.stderr):
        for module in sys.argv[1:]:
            importlib.import_module(module)
    gc.freeze()  # or each fork's first collection would copy the whole heap
    while line := sys.stdin.readline():
        if not (pid := os.fork()):
            os.close(answers)
            return json.loads(line)
        os.write(answers, b"%d\n" % pid)
        os.write(answers, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _become(command, environment, folder, outputs):
    os.setsid()
    for number, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND), number)
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv, sys.path[0] = command, os.path.dirname(command[0])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = command[0]
    return compile(Path(command[0]).read_bytes(), command[0], "exec"), vars(main)


if __name__ == "__main__":
    exec(*_become(*_serve()))
