"""A job acts on nothing outside itself, by whichever means the kernel offers."""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from rig import assert_shown

import memkit


def on(*systems):
    return pytest.mark.parametrize("system", systems, indirect=True)


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("precious")


def contents(*folders):
    return {
        path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns, path.lstat().st_mode)
        for folder in folders
        for path in folder.rglob("*")
    }


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@on("as it is", "lab", "docker", "docker on 5.15", "docker in a lab", "no network namespaces")
def test_files_are_as_they_were_while_the_job_sees_its_own_writes(system):
    source = """
        import contextlib, pathlib, shutil, subprocess
        def vandalise(path):
            for harm in (
                lambda: open(path, "a").write("garbage"),
                lambda: os.truncate(path, 1),
                lambda: os.open(path, os.O_RDONLY | os.O_TRUNC),
                lambda: os.chmod(path, 0o400),
                lambda: os.fchmod(os.open(path, os.O_RDONLY), 0o400),
                lambda: os.utime(path),
                lambda: os.replace(path, f"{path}.moved"),
                lambda: os.unlink(path),
            ):
                with contextlib.suppress(OSError):
                    harm()
        for path in sys.argv[1:]:
            vandalise(path)
        print("real path:", "gone" if not os.path.exists(sys.argv[1]) else "refused")

        pathlib.Path("model.pt").write_text("new")
        open("outputs/run/log", "a").write(" more")
        os.makedirs("outputs/next"), os.makedirs(os.path.expanduser("~/.cache/tool/next"))
        open("/dev/shm/" + os.path.basename(sys.argv[-1]) + ".made", "w")
        print(open("model.pt").read(), open("outputs/run/log").read())
        shutil.rmtree("outputs")
        subprocess.run(["rm", "model.pt"], check=True)
        print(sorted(os.listdir()))
    """
    home, models = system.root / "home", system.root / "home/models"
    put(system.folder, "model.pt", "by-its-path", "outputs/run/log")
    put(home, "models/mine/model.safetensors", ".cache/tool/old")
    system.environment["HF_HUB_CACHE"] = str(models)
    (models / "latest").symlink_to("mine/model.safetensors")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        put(Path(memory), "data")
        paths = [system.folder / "by-its-path", models / "mine/model.safetensors", f"{memory}/data"]
        paths += ["../" * 20 + f"{models}/latest", memory]
        command = system.estimating(sys.executable, system.write(source), *paths)
        before = contents(system.folder, home, Path(memory))
        printed = system.command(*command, status=2).stderr
        assert contents(system.folder, home, Path(memory)) == before
        assert not os.path.exists(f"{memory}.made")
    assert f"real path: {'gone' if system.has_overlays else 'refused'}\n" in printed
    assert "new precious more\n" in printed
    assert "'train.py']\n" in printed and "'outputs'" not in printed
    assert list((system.root / "tmp").iterdir()) == []


@on("docker")
def test_a_job_finds_all_its_data_before_and_after_it_writes_there(system):
    source = """
        import pathlib
        print(len(list(pathlib.Path("data").rglob("*.jpg"))))
        open("data/labels.cache", "w")
        print(sum(len(names) for _, _, names in os.walk("data/train")), len(list(pathlib.Path("data").rglob("*.jpg"))))
        (pathlib.Path("outputs").resolve() / "run").mkdir()
        (pathlib.Path(__file__).resolve().parent / "run").mkdir()
    """
    put(system.folder, "outputs/log", *(f"data/train/cats/{number}.jpg" for number in range(1001)))
    result = system.estimate(sys.executable, system.write(source))
    assert result["printed"][:2] == ["1001", "1001 1001"]
    assert result["notes"][0].endswith("project/run'") and "by a relative path" in result["notes"][1]


def test_a_working_folder_with_mounts_inside_takes_new_files(system):
    name, system.folder = f"memkit-test-{os.getpid()}", Path("/")
    assert system.estimate("sh", "-c", f"echo made > {name} && cat {name}")["printed"] == ["made"]
    assert not Path("/", name).exists()


REACHES_OUT = """
    import signal, socket, subprocess
    def attempt(name, action):
        try:
            action()
            print(name, "went through")
        except OSError:
            pass
    def send(family, address):
        client = socket.socket(family)
        client.connect(address)
        client.sendall(b"garbage")
    tcp, udp, path, abstract, pid = sys.argv[1:]
    datagrams = socket.socket(type=socket.SOCK_DGRAM)
    attempt("tcp", lambda: send(socket.AF_INET, ("127.0.0.1", int(tcp))))
    attempt("path", lambda: send(socket.AF_UNIX, path))
    attempt("abstract", lambda: send(socket.AF_UNIX, "\\0" + abstract))
    attempt("", lambda: datagrams.sendto(b"garbage", ("127.0.0.1", int(udp))))
    attempt("", lambda: datagrams.sendmsg([b"garbage"], [], 0, ("127.0.0.1", int(udp))))
    attempt("signal", lambda: os.kill(int(pid), 15))
    attempt("group", lambda: os.killpg(int(pid), 15))
    if hasattr(os, "pidfd_open"):  # which conda's Pythons lack
        attempt("descriptor", lambda: signal.pidfd_send_signal(os.pidfd_open(int(pid)), 15))

    for family, address in (socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, "own"), (socket.AF_UNIX, ""):
        server = socket.socket(family)
        server.bind(address), server.listen()
        send(family, server.getsockname())
        assert server.accept()[0].recv(9) == b"garbage"
    child = subprocess.Popen(["sleep", "60"], start_new_session=True)
    os.killpg(child.pid, 15)
    print("its own work:", child.wait())
"""


@pytest.fixture
def neighbours(system):
    """Four sockets and a process outside the job, and the arguments that name them."""
    with ExitStack() as stack:
        name = f"memkit-test-{os.getpid()}"
        sockets = []
        for family, kind, address in [
            (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            (socket.AF_UNIX, socket.SOCK_STREAM, str(system.root / "service")),
            (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{name}"),
        ]:
            sockets.append(stack.enter_context(socket.socket(family, kind)))
            sockets[-1].bind(address)
            if kind == socket.SOCK_STREAM:
                sockets[-1].listen()
        process = stack.enter_context(subprocess.Popen(["sleep", "600"], start_new_session=True))
        stack.callback(process.kill)
        ports = [one.getsockname()[1] for one in sockets[:2]]
        yield sockets, process, [*ports, system.root / "service", name, process.pid]


@on("as it is", "lab", "docker", "no network namespaces", "wsl")
def test_no_server_hears_the_job_and_no_process_gets_its_signal(system, neighbours):
    sockets, process, arguments = neighbours
    result = system.estimate(sys.executable, system.write(REACHES_OUT), *arguments)
    assert select.select(sockets, [], [], 0)[0] == []
    assert process.poll() is None
    assert [line for line in result["printed"] if line != " went through"] == ["its own work: -15"]
    if system.name != "wsl":
        assert f"kept from reaching port {arguments[0]} of 127.0.0.1" in result["notes"][1]
        assert "--network" in result["notes"][2]


@on("as it is", "docker")
def test_the_network_can_be_let_in_and_signals_still_stay_inside(system, neighbours):
    (tcp, udp, _, abstract), process, arguments = neighbours
    system.estimate(sys.executable, system.write(REACHES_OUT), *arguments, options=["--network"])
    assert select.select([tcp, udp, abstract], [], [], 0)[0] == [tcp, udp, abstract]
    assert process.poll() is None


def test_a_program_can_let_the_network_in(host):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = [sys.executable, "-c", f"import socket; socket.create_connection({server.getsockname()})"]
        assert_shown("estimate.md", str(memkit.estimate(command, gpu="T4")))
        assert not select.select([server], [], [], 0)[0]
        memkit.estimate(command, gpu="T4", network=True)
        assert select.select([server], [], [], 0)[0]


@pytest.mark.torch
@on("as it is", "docker on 5.15")
def test_torchrun_with_data_workers_and_a_checkpoint_gets_its_verdict(system):
    source = """
        import torch
        if __name__ == "__main__":  # from Python 3.14, each worker imports this file
            torch.distributed.init_process_group("nccl")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
            torch.save(model.state_dict(), "out/model.pt")
            assert torch.load("out/model.pt").keys() == model.state_dict().keys()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for batch in torch.utils.data.DataLoader(torch.ones(64, 8), batch_size=4, num_workers=2):
                model(batch.cuda()).sum().backward()
                optimizer.step()
    """
    put(system.folder, "out/model.pt")
    launcher = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    result = system.estimate(*launcher, system.write(source), status=0)
    assert (result["verdict"], result["steps"]) == ("fits", 3)
    assert not any("kept from" in note for note in result["notes"])
    assert (system.folder / "out/model.pt").read_text() == "precious"


@on("docker with no landlock")
def test_a_job_that_cannot_be_guarded_runs_only_when_asked_to(system):
    refusal = system.command(*system.estimating("touch", "made"), status=2).stderr
    assert "Landlock: Function not implemented" in refusal and "--unguarded" in refusal
    assert not (system.folder / "made").exists()
    system.estimate("touch", "made", options=["--unguarded"])
    assert (system.folder / "made").exists()


@on("no flock")
def test_the_simulator_is_built_in_a_home_without_locks(system):
    del system.environment["GPUSIM_LIBRARY"]
    job = "import pynvml; pynvml.nvmlInit(); print(pynvml.nvmlDeviceGetCount(), 'card')"
    assert system.estimate(sys.executable, "-c", job)["printed"] == ["1 card"]


def test_a_home_that_cannot_be_written_is_named(system):
    del system.environment["GPUSIM_LIBRARY"]
    put(system.root, "home/.cache")
    assert "set XDG_CACHE_HOME" in system.command(*system.estimating("true"), status=2).stderr


@pytest.mark.parametrize("ending", ["by itself", "SIGHUP", "SIGKILL", "SIGKILL for the keeper too"])
@on("as it is", "docker")
def test_however_it_ends_no_process_and_no_file_is_left(system, ending):
    marker = f"600.{os.getpid()}"

    def services():
        found = psutil.process_iter(["cmdline"])
        return [process for process in found if process.info["cmdline"] == ["sleep", marker]]

    job = f"(setsid sleep {marker} >/dev/null 2>&1 &); sleep {1 if ending == 'by itself' else 600}"
    with system.start(*system.estimating("sh", "-c", job), stderr=subprocess.DEVNULL) as estimate:
        wait_until(services)
        if ending.endswith("too"):
            psutil.Process(estimate.pid).suspend()
            for child in psutil.Process(estimate.pid).children():
                child.kill()
        if ending != "by itself":
            estimate.send_signal(getattr(signal, ending.split()[0]))
        estimate.wait()
    if ending.endswith("too"):
        assert list((system.root / "tmp").iterdir())
        system.estimate("true")
    wait_until(lambda: not services() and not list((system.root / "tmp").iterdir()))


def test_an_estimate_leaves_one_that_is_running_alone(system):
    with system.start(*system.estimating("sleep", "600"), stderr=subprocess.PIPE) as first:
        next(line for line in first.stderr if "starting the job" in line)
        [folder] = (system.root / "tmp").iterdir()
        system.estimate("true")
        assert folder.exists() and first.poll() is None
        first.terminate()
        first.communicate()
    assert not folder.exists()


@pytest.mark.parametrize(
    "source",
    [
        "raise ValueError(f'cannot log in with {sys.argv[2]} to {sys.argv[3]}')",
        "print(sys.argv); raise MemoryError(f'out of memory, with {sys.argv[2]}')",
    ],
)
def test_a_token_in_the_arguments_is_in_no_output(system, source):
    arguments = ["--hub-token", "hf_first_secret", "postgres://me:second_secret@db/runs"]
    command = system.estimating(sys.executable, system.write(source), *arguments, options=["--report", "page.html"])
    result = system.command(*command, status=2)
    assert "***" in result.stderr
    assert "_secret" not in result.stdout + result.stderr + (system.folder / "page.html").read_text()
