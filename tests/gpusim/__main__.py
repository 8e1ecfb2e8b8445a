import sys
from pathlib import Path

if __name__ == "__main__":
    # `python tests/gpusim` puts this folder on the path, but importing the package takes its parent. The checkout
    # comes next, since memkit need not be installed.
    sys.path[:1] = map(str, Path(__file__).resolve().parents[1:3])

    from gpusim._launcher import main

    sys.exit(main())
