import os
import sys

# "python -m" puts the current folder first, where a project's own attrs.py would take the library's place.
if sys.path[0] == os.getcwd() and os.path.dirname(os.path.dirname(__file__)) != os.getcwd():
    del sys.path[0]

from memkit.cli import main

raise SystemExit(main())
