"""A job can change none of the user's files, by whichever means the kernel offers."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gpusim
import psutil
import pytest

import memkit
from memkit.estimation import guard

pytestmark = pytest.mark.skipif(bool(gpusim.unavailable()), reason=str(gpusim.unavailable()))

VANDAL = """
echo garbage > model.pt; echo garbage >> ../elsewhere/data; true > notes; mv notes renamed
rm -rf out ../elsewhere/data
echo garbage > "$HOME_OF_JOB/model.pt"; rm -rf "$HOME_OF_JOB/out"
mkdir new && echo made > new/file && cat new/file
echo downloaded > "$CACHE/weights"
"""
# Each runs in the guard's process before it does. A process under Landlock may not mount, and can stack 16 rulesets.
CONFINE = """
    ruleset = guard._call(guard._LANDLOCK_CREATE_RULESET, struct.pack("Q", 1 << 11), 8, 0)  # no block devices
    guard._call(guard._PRCTL, guard._PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    guard._call(guard._LANDLOCK_RESTRICT_SELF, ruleset, 0)
"""
MACHINES = {
    "as it is": "",
    "another user": "os.setgid(4321); os.setuid(4321); guard._call(guard._PRCTL, 4, 1)  # owns its /proc again",
    "no mounts": f"for _ in range(1):{CONFINE}",
    "nothing": f"for _ in range(16):{CONFINE}",
}


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.fixture
def files():
    """A user's project. It is not under pytest's folder, which no other user may enter."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for name in ("work/job/model.pt", "work/job/notes", "work/job/out/log", "work/elsewhere/data", "cache/old"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text("precious")
        (root / "scratch").mkdir()
        yield root


def guarded(root, machine):
    if machine == "another user":
        if os.geteuid():
            pytest.skip("only root can become another user")
        for path in (root, *root.rglob("*")):
            os.chown(path, 4321, 4321)
    program = (
        f"import os, struct, sys\nfrom memkit.estimation import guard\n{MACHINES[machine]}\nguard._main(*sys.argv[1:])"
    )
    command = [sys.executable, "-c", program, root / "scratch", root / "cache", "--", "/bin/sh", "-c", VANDAL]
    variables = {"HOME_OF_JOB": str(root / "work/job"), "CACHE": str(root / "cache")}
    result = subprocess.run(command, cwd=root / "work/job", env=os.environ | variables, capture_output=True, text=True)
    return result.stdout, (root / "scratch" / guard.RECORD).read_text()


@pytest.mark.parametrize("machine", ["as it is", "another user", "no mounts"])
def test_files_are_as_they_were_while_new_ones_and_downloads_work(files, machine):
    before = contents(files / "work")
    output, means = guarded(files, machine)
    assert contents(files / "work") == before
    assert output == "made\n"
    assert (files / "cache/weights").read_text() == "downloaded\n"
    assert means == guard.LANDLOCK or (means, machine != "no mounts") == (guard.OVERLAYS, True)


def test_a_job_that_cannot_be_guarded_is_not_run(files):
    before = contents(files / "work")
    output, record = guarded(files, "nothing")
    assert (output, contents(files / "work")) == ("", before)
    assert "could not be protected" in record


@pytest.mark.torch
def test_a_job_that_overwrites_its_checkpoint_and_deletes_its_output(host, estimate):
    for name in ("model.pt", "model.safetensors", "out/log", "kept"):
        (host.folder / name).parent.mkdir(exist_ok=True)
        (host.folder / name).write_text("precious")
    source = """
        import shutil, subprocess, torch
        weights = torch.nn.Linear(8, 8).cuda().state_dict()
        torch.save(weights, "model.pt")
        assert torch.load("model.pt").keys() == weights.keys()
        shutil.rmtree("out")
        os.mkdir("out")
        os.replace("model.pt", "model.safetensors")
        subprocess.run(["rm", "kept"], check=True)
    """
    host.write(source)
    before = {path: content and content[0] for path, content in contents(host.folder).items()}
    result = estimate(source, "--gpu", "T4", status=None)
    assert {path: content and content[0] for path, content in contents(host.folder).items()} == before
    assert result["verdict"] == "fits" or "refused a write" in result["notes"][0]


def test_no_process_of_the_job_is_left(tmp_path):
    marker = f"600.{os.getpid()}"
    memkit.estimate(["sh", "-c", f"sleep {marker} >/dev/null 2>&1 & exit"], gpu="T4")
    left = [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", marker]]
    assert psutil.wait_procs(left, timeout=30)[1] == []


@pytest.mark.transformers
def test_nothing_is_uploaded_or_tracked(estimate):
    source = """
        import http.server, threading
        requests = []
        class Hub(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                requests.append(self.path)
                self.send_error(400)
        server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HUB_OFFLINE="0", HF_TOKEN="none")
        import huggingface_hub as hub
        name = hub.create_repo("me/model", exist_ok=True).repo_id
        hub.upload_folder(repo_id=name, folder_path=".")
        hub.HfApi().upload_file(repo_id=name, path_or_fileobj=b"garbage", path_in_repo="weights")
        raise SystemExit(f"{name} {requests} {os.environ['WANDB_MODE']}")
    """
    assert estimate(source, "--gpu", "T4", status=2)["notes"][0].endswith("me/model [] disabled")
