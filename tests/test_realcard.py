"""The command for a real card keeps working between the times that there is one."""

import json
import sys

import pytest
from rig import TESTS


@pytest.mark.torch
def test_it_saves_what_each_check_saw(simulated):
    machine = simulated(8192, needs_init=True)
    result = machine.command(sys.executable, TESTS / "realcard", "out.json", "--only", "sizes", "conv_net")
    results = json.loads((machine.folder / "out.json").read_text())
    assert results["sizes"]["real"] == results["sizes"]["simulated"]
    assert (results["sizes"]["real"]["holds"], results["sizes"]["real"]["context"]) == (True, 300 << 20)
    real, estimated = results["conv_net"]["real"], results["conv_net"]["estimated"]
    assert estimated["allocated_bytes"] == real["allocated_bytes"] > 500 << 20
    assert estimated["reserved_bytes"] == real["reserved_bytes"]
    assert "+0.0%" in result.stdout.splitlines()[-1]
