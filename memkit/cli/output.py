"""How the commands print."""

import json
import sys
from typing import Any

from memkit.render.terminal import show


def emit(result: Any, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict()), flush=True)
    else:
        show(result, sys.stdout)
