import json
import os
import pty
import subprocess

from messages import STEPS, SURVIVED, tensorflow_oom, torch_oom
from rig import MEMKIT


def test_the_exit_status_tells_found_from_none_from_error(cpu):
    assert cpu.command(*MEMKIT, "diagnose", stdin=torch_oom()).stdout.startswith("GPU 0 is out of memory")
    assert "no out-of-memory failure" in cpu.command(*MEMKIT, "diagnose", stdin=STEPS, status=1).stderr
    assert "survived 1 memory warning" in cpu.command(*MEMKIT, "diagnose", "--all", stdin=SURVIVED, status=1).stderr
    missing = cpu.command(*MEMKIT, "diagnose", "no\x1b[2Jfile", status=2)
    assert (missing.stdout, "\x1b" in missing.stderr, "Traceback" in missing.stderr) == ("", False, False)


def test_a_folder_is_one_job_and_json_is_one_object_a_line(cpu):
    (cpu.folder / "logs").mkdir()
    for name, text in {"0.log": STEPS + torch_oom(), "1.log": torch_oom(), "2.log": tensorflow_oom()}.items():
        (cpu.folder / "logs" / name).write_text(text)
    found = map(json.loads, cpu.command(*MEMKIT, "diagnose", "--all", "--json", "logs").stdout.splitlines())
    assert [list(one["origin"].values()) for one in found] == [["logs/0.log", 6, 2], ["logs/2.log", 1, 1]]
    first = cpu.command(*MEMKIT, "diagnose", "logs")
    assert "logs/0.log:6" in first.stdout
    assert "first of 2" in first.stderr


def test_a_terminal_that_lacks_the_bars_characters_still_gets_the_answer(cpu):
    assert "tensors 6.80 GiB" in cpu.command(*MEMKIT, "diagnose", stdin=torch_oom(), PYTHONIOENCODING="ascii").stdout


def test_a_long_read_shows_a_progress_bar_on_a_terminal(cpu):
    (cpu.folder / "long.log").write_text(STEPS * 600_000 + torch_oom())
    screen, terminal = pty.openpty()
    with cpu.start(*MEMKIT, "diagnose", "long.log", stderr=terminal, stdin=subprocess.DEVNULL) as process:
        assert "long.log:3000001" in process.stdout.read()
    assert b"Reading" in os.read(screen, 1 << 16)
