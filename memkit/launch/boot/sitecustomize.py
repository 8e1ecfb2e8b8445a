"""Runs at the start of every Python under ``memkit run``, of whatever version, so it keeps to the oldest syntax."""

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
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
        from memkit.launch.agent import start

        start()
    except Exception as error:
        sys.stderr.write("memkit: " + sys.executable + " runs without a cap: " + str(error) + "\n")
        if isinstance(error, ImportError):
            sys.stderr.write("memkit: install memkit in that Python's environment to cap it.\n")
