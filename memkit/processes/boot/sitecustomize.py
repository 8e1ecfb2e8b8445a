"""Starts memkit's agents in a Python of whatever version, so it keeps to the oldest syntax."""

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


def start_agents():  # type: ignore[no-untyped-def]
    import json

    for module, settings in json.loads(os.environ.get("MEMKIT_AGENTS", "{}")).items():
        __import__(module, fromlist=["start"]).start(settings)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")  # the one that this file hides
except ImportError as error:
    if "sitecustomize" not in str(error):
        raise
finally:
    sys.modules.setdefault("sitecustomize", this_module)
    try:
        start_agents()  # type: ignore[no-untyped-call]
    except Exception as error:
        sys.stderr.write("memkit: " + sys.executable + " runs without a cap: " + str(error) + "\n")
        if isinstance(error, ImportError):
            sys.stderr.write("memkit: install memkit in that Python's environment to cap it.\n")
