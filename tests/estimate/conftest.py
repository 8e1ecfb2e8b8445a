import json
import signal

import gpusim
import pytest
from rig import MEMKIT, MIB

from memkit.estimation.agent import OUTCOME, Outcome
from memkit.processes.messages import new_mailbox


@pytest.fixture
def host(cpu):
    """A machine with no card, on which the simulator can be built."""
    if reason := gpusim.unavailable():
        pytest.skip(reason)
    return cpu


@pytest.fixture
def estimate(host):
    """Runs the command on a program, and gives its JSON."""

    def run(source, *options, status=0, launcher=("python",)):
        command = [*MEMKIT, "estimate", "--json", *options, "--", *launcher, host.write(source)]
        return json.loads(host.command(*command, status=status).stdout)

    return run


@pytest.fixture
def dry_run(simulated):
    """Runs a program under the agent alone, in a fork that has its imports done. Gives the outcome and what it told."""

    def run(source, mib=8192, ranks=1, before=""):
        machine = simulated(mib)
        with new_mailbox() as mailbox:
            card = {"kind": "gpu", "total_bytes": mib * MIB, "free_bytes": (mib - 300) * MIB}
            settings = {"mailbox": mailbox.folder, "card": card, "ranks": ranks, "steps": None}
            start = f"if os.getpgrp() != os.getpid(): os.setsid()\n{before}\n"  # the agent kills its process group
            start += f"from memkit.estimation import agent; agent.start({settings!r}); import runpy\n"
            result = machine.run(f"{start}runpy.run_path({machine.write(source, 'job.py')!r})", status=None)
            [outcome] = mailbox.read(OUTCOME, Outcome)
        assert result.status in (0, -signal.SIGKILL) or outcome.ran_out, result.stderr[-3000:]
        return outcome, result

    return run
