"""``memkit run`` around programs that do not know of it."""

import functools
import os
import pty
import signal
import subprocess
import sys
import venv

import pytest
from rig import MEMKIT, TORCHRUN

RUN = [*MEMKIT, "run"]
PYTHON = [*RUN, "--", sys.executable]
VERDICT = "out of memory:"


@pytest.mark.torch
@pytest.mark.tensorflow
@pytest.mark.parametrize("capped", [True, False])
def test_two_programs_share_a_card_only_under_a_cap(gpu, capped):
    launcher = [*RUN, "--fraction", "0.4", "--"] if capped else []
    first = gpu.write("kept = allocate('tensorflow', 2); print(flush=True); input()", "first.py")
    second = gpu.write("tell(diagnosis=failure_of(allocate, 'torch', 3), held=held())", "second.py")
    with gpu.start(*launcher, sys.executable, first) as running:
        running.stdout.readline()
        result = gpu.command(*launcher, sys.executable, second)
        running.communicate("\n")
    assert running.returncode == 0
    assert (result["diagnosis"] and result["diagnosis"]["cause"]) == (None if capped else "other_process")


@pytest.mark.torch
def test_every_rank_of_a_torchrun_is_capped_on_every_card(simulated):
    machine = simulated(8192, 8192)
    script = machine.write("""
        load("torch").distributed.init_process_group("gloo")
        tell(filled=[fill("torch", card) for card in (0, 1)])
        load("torch").distributed.barrier()
        tell(held=[held(0), held(1)])
        load("torch").distributed.barrier()
    """)
    result = machine.command(*RUN, "--fraction", "0.25", "--", *TORCHRUN, script)
    assert [one["filled"] for one in result.told if "filled" in one] == [[2, 2], [2, 2]]
    assert max(result["held"]) < 4.7


@pytest.mark.torch
def test_a_spawned_worker_of_a_module_in_a_shell_script_is_capped_and_explained(simulated):
    machine = simulated(8192, 8192)
    machine.write("""
        import multiprocessing
        def work():
            tell(filled=fill("torch"), held=[held(0), held(1)])
            allocate("torch", 1)
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start(), worker.join()
            sys.exit(3)
    """)
    options = ["--max-memory", "2GiB", "--devices", "1", "--shares", "tensorflow=0", "--report", "run.html"]
    result = machine.command(*RUN, *options, "--", "sh", "-c", f"{sys.executable} -m train", status=3)
    assert (result["filled"], result["held"][0]) == (2, 0)
    assert result.stderr.count(VERDICT) == 1
    assert result.stderr.index("Traceback") < result.stderr.index("reached its cap of 2.00 GiB")
    page = (machine.folder / "run.html").read_text(encoding="utf-8")
    assert "Cause: limit" in page
    assert "cap 2.00 GiB" in page


def test_streams_and_status_pass_through(cpu):
    program = "import os, sys; os.write(2, b'\\xff1'); os.write(1, os.read(0, 9)); os.write(2, b'3'); sys.exit(7)"
    options = {"input": b"2", "env": cpu.environment, "stdout": subprocess.PIPE}
    apart = subprocess.run([*PYTHON, "-c", program], stderr=subprocess.PIPE, **options)
    together = subprocess.run([*PYTHON, "-c", program], stderr=subprocess.STDOUT, **options)
    assert (apart.returncode, apart.stdout, apart.stderr, together.stdout) == (7, b"2", b"\xff13", b"\xff123")


def test_a_background_process_keeps_its_output(cpu):
    assert cpu.command(*RUN, "--", "sh", "-c", "(sleep 1; echo late >&2) &").stderr == "late\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_reaches_the_command_and_its_death_is_mirrored(cpu, number):
    # A test run in the background, or under nohup, has inherited an order to ignore some of these.
    heed = functools.partial(signal.signal, number, signal.SIG_DFL)
    with cpu.start(*RUN, "--", "sh", "-c", "echo; exec sleep 60", preexec_fn=heed) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(number)
        assert launcher.stdout.read() == ""
    assert launcher.returncode == -number


def test_the_terminal_is_the_commands_own_and_ctrl_c_arrives_once(cpu):
    program = """
import os, signal, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
print("ready", flush=True)
while not seen: time.sleep(0.01)
time.sleep(0.5)
print([os.isatty(fd) for fd in range(3)], len(seen), "end")
"""
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with cpu.start("setsid", "--ctty", *PYTHON, "-c", program, **streams):
        shown = b""
        while b"ready" not in shown:
            shown += os.read(screen, 100)
        os.write(screen, b"\x03")
        while b"end" not in shown:
            shown += os.read(screen, 100)
    assert b"[True, True, True] 1" in shown


def test_a_kill_is_explained_without_a_claim_and_leaves_a_report(cpu):
    program = "import os, time; time.sleep(1); os.kill(os.getpid(), 9)"
    result = cpu.command(*RUN, "--report", "run.html", "--", sys.executable, "-c", program, status=-9)
    assert all(word in result.stderr for word in ("SIGKILL", "probably", "out of memory"))
    assert "<polyline" in (cpu.folder / "run.html").read_text(encoding="utf-8")


def test_a_native_abort_is_explained_only_if_it_was_about_memory(cpu):
    new = "import ctypes; ctypes.CDLL('libstdc++.so.6')._Znwm(ctypes.c_size_t(1 << 60))"
    assert "The host is out of memory" in cpu.command(*PYTHON, "-c", new, status=-signal.SIGABRT).stderr
    assert cpu.command(*PYTHON, "-c", "import os; os.abort()", status=-signal.SIGABRT).stderr == ""


def test_a_program_with_its_own_hook_is_still_explained(cpu):
    program = "import sys; sys.excepthook = lambda *error: None; bytearray(1 << 60)"
    assert cpu.command(*PYTHON, "-c", program, status=1).stderr.count(VERDICT) == 1


def test_an_existing_sitecustomize_still_runs(cpu):
    (cpu.folder / "sitecustomize.py").write_text("print('mine'); MARK = 1")
    cpu.add_path(cpu.folder)
    assert cpu.command(*PYTHON, "-c", "import sitecustomize; print(sitecustomize.MARK)").stdout.split()[-2:] == [
        "mine",
        "1",
    ]


def test_a_python_that_cannot_be_capped_says_so(cpu):
    venv.create(cpu.folder / "bare")
    for command in ([cpu.folder / "bare/bin/python"], [sys.executable, "-I"]):
        result = cpu.command(*RUN, "--fraction", "0.5", "--", *command, "-c", "print(1)")
        assert (result.stdout, "runs without a cap" in result.stderr) == ("1\n", True)


@pytest.mark.torch
def test_a_process_on_the_gpu_that_memkit_never_entered_is_named(gpu):
    program = "import time, torch; torch.empty(1, device=0); time.sleep(2)"
    result = gpu.command(*RUN, "--fraction", "0.5", "--", "sh", "-c", f"{sys.executable} -I -c '{program}'")
    assert "is on the GPU without a cap" in result.stderr


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        (["--fraction", "50"], "fraction=0.5"),
        (["--max-memory", "lots"], "6GiB"),
        (["--shares", "torch"], "NAME=WEIGHT"),
        (["--report", "missing/run.html"], "make its folder"),
    ],
)
def test_bad_options_run_nothing(cpu, options, fix):
    result = cpu.command(*RUN, *options, "--", "echo", "ran", status=2)
    assert (result.stdout, fix in result.stderr) == ("", True)


def test_a_missing_command_has_the_shells_status(cpu):
    assert "cannot run" in cpu.command(*RUN, "--", "no-such-command", status=127).stderr
    cpu.write("pass")
    assert "Put python before it" in cpu.command(*RUN, "--", "train.py", status=127).stderr


def test_a_program_that_loosens_the_launchers_cap_is_told(gpu):
    program = "import memkit; memkit.limit(0.1); print(flush=True); memkit.limit(shares={'torch': 0})"
    result = gpu.command(*RUN, "--fraction", "0.25", "--", sys.executable, "-c", program)
    assert result.stderr.count("replaces the lower cap") == 1
