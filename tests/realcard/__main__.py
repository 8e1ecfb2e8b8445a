"""Check memkit on this machine's first card, which must be idle, and on a simulated one of the same size.

Then run some workloads on the card and under ``memkit estimate``, and print their peaks side by side. It needs PyTorch
and memkit's own dependencies, and no network. The exit status is 1 if a check does not hold.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gpusim
from realcard import estimates
from realcard.checks import CHECKS, PRELUDE
from rig import MEMKIT, MIB, ROOT, Machine

from memkit.machine import cuda

WITHOUT_A_CARD_MIB = 8192


def run(check, machine):
    if not importlib.util.find_spec(check.needs):
        return {"skipped": f"{check.needs} is not installed"}
    source = textwrap.dedent(PRELUDE) + textwrap.dedent(check.program)
    try:
        if check.launcher:
            command = [*MEMKIT, "run", *check.launcher, "--", sys.executable, machine.write(source)]
            result = machine.command(*command, status=None)
        else:
            result = machine.run(source, status=None, **check.variables or {})
    except subprocess.TimeoutExpired:
        return {"holds": False, "error": "it did not end"}
    if result.status or not result.told:
        return {**result, "holds": False, "error": result.stderr[-3000:]}
    return {**result, "holds": check.holds(result) if check.holds else None}


def summary(told):
    verdict = {True: "ok", False: "FAILED", None: "recorded"}[told.get("holds")]
    shown = {name: value for name, value in told.items() if name not in ("holds", "message", "error")}
    return f"{verdict:<9}{json.dumps(shown)}"


def main():
    parser = argparse.ArgumentParser(prog="python tests/realcard", description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write, again after each check")
    names = [*(check.name for check in CHECKS), *estimates.WORKLOADS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    options = parser.parse_args()
    cards = cuda.current_cards()
    results = {}
    with tempfile.TemporaryDirectory() as folder:

        def run_all(side, machine):
            machine.add_path(ROOT / "docs/examples/memkit-jax")
            for check in CHECKS:
                if check.name in options.only:
                    told = results.setdefault(check.name, {})[side] = run(check, machine)
                    print(f"{side:<10}{check.name:<36}{summary(told)}", flush=True)
                    options.output.write_text(json.dumps(results, indent=1))

        def compare_all(machine):
            print(estimates.HEADING)
            for name in filter(options.only.__contains__, estimates.WORKLOADS):
                sides = results[name] = {"real": run(estimates.as_check(name), machine)} if cards else {}
                sides["estimated"] = estimates.estimate(name, machine, None if cards else f"{WITHOUT_A_CARD_MIB}MiB")
                print(estimates.side_by_side(name, sides), flush=True)
                options.output.write_text(json.dumps(results, indent=1))

        host = Machine(folder, {"CUDA_VISIBLE_DEVICES": cards[0].uuid if cards else ""})
        if cards:
            run_all("real", host)
        else:
            print("There is no card here, so only the simulator's side runs.")
        if reason := gpusim.unavailable():
            print(f"The simulator's side cannot run: {reason}")
        else:
            with gpusim.cards(
                cards[0].total_bytes // MIB if cards else WITHOUT_A_CARD_MIB, needs_init=True
            ) as variables:
                os.environ.pop("CUDA_VISIBLE_DEVICES", None)
                run_all("simulated", Machine(folder, variables, ["torch"]))
            compare_all(host)
    sides = [told for check in results.values() for told in check.values()]
    return int(not sides or any(told.get("holds") is False for told in sides))


sys.exit(main())
