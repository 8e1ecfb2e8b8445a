"""The tutorial's commands, as it gives them, print what it shows."""

import re
import shlex
import sys

import pytest
from rig import MEMKIT, ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
STEPS = re.split(r"^## \d\. ", PAGE, flags=re.MULTILINE)[1:]
SIMULATOR = "python tests/gpusim --mib 8192 -- "


@pytest.mark.transformers
@pytest.mark.parametrize(("step", "status"), list(zip(STEPS, [1, 0, 0], strict=True)), ids=["fail", "ask", "finish"])
def test_a_step_prints_what_the_page_shows(simulated, cpu, step, status):
    command = re.search(r"```sh\n(.*)\n```", step)[1]
    machine = simulated(8192) if command.startswith(SIMULATOR) else cpu
    _, *arguments, _, script = shlex.split(command.removeprefix(SIMULATOR))
    result = machine.command(*MEMKIT, *arguments, sys.executable, ROOT / script, status=status)
    for line in "\n".join(re.findall(r"```text\n(.*?)\n```", step, re.DOTALL)).splitlines():
        assert re.search(re.escape(line).replace("…", ".*"), result.stdout + result.stderr), line
