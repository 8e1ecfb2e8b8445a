import sys
from pathlib import Path

if __name__ == "__main__":
    # `python tests/gpusim` puts this folder on the path, but importing the package takes its parent.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

    from gpusim._launcher import main

    sys.exit(main())
