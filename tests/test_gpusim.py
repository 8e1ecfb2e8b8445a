"""The simulated cards themselves, driven through ctypes and pynvml in subprocesses."""

import ast
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import gpusim
import pytest

needs_simulator = pytest.mark.skipif(bool(gpusim.unavailable()), reason=str(gpusim.unavailable()))

LAUNCHER = [sys.executable, str(Path(gpusim.__file__).parent)]
TIMEOUT = 60
OK, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE, INVALID_DEVICE = 0, 1, 2, 3, 100, 101

# Evaluates each line of its input and prints the result. Sizes are in MiB.
CLIENT = """
import os, sys
from ctypes import CDLL, byref, c_int, c_size_t, c_void_p

MIB = 1 << 20
cuda = CDLL("libcuda.so.1")
pointers = []

def alloc(mib, function="cudaMalloc"):
    pointer = c_void_p()
    status = getattr(cuda, function)(byref(pointer), c_size_t(int(mib * MIB)))
    if status == 0:
        pointers.append(pointer)
    return status

def release():
    return cuda.cudaFree(pointers.pop())

def free():
    free, total = c_size_t(), c_size_t()
    assert cuda.cudaMemGetInfo(byref(free), byref(total)) == 0
    return free.value // MIB

def totals():
    count, total = c_int(), c_size_t()
    cuda.cuDeviceGetCount(byref(count))
    return [total.value // MIB for i in range(count.value) if cuda.cuDeviceTotalMem_v2(byref(total), i) == 0]

def ask(query, card=0, **options):
    import pynvml
    pynvml.nvmlInit()
    try:
        return getattr(pynvml, "nvmlDeviceGet" + query)(pynvml.nvmlDeviceGetHandleByIndex(card), **options)
    except pynvml.NVMLError as error:
        return str(error)

def holders(card=0):
    return {p.pid: p.usedGpuMemory and p.usedGpuMemory // MIB for p in ask("ComputeRunningProcesses", card)}

def nvml(card):
    return ask("MemoryInfo", card).used // MIB, holders(card)

def figures(*names, **options):
    return [getattr(ask("MemoryInfo", **options), name) // MIB for name in names]

def in_fork(function):
    pid = os.fork()
    if pid == 0:
        os._exit(function())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


class Client:
    """A process on the simulated cards. Call it with an expression to get the value that it has there."""

    def __init__(self, process):
        self.process = process

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return ast.literal_eval(self.process.stdout.readline())


@pytest.fixture
def machine(monkeypatch):
    """`machine(*mib)` sets up cards and returns a function that starts a Client on them."""
    if reason := gpusim.unavailable():
        pytest.skip(reason)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with ExitStack() as stack:

        def set_up(*mib, **options):
            variables = stack.enter_context(gpusim.cards(*mib, **options))

            def start(**extra):
                command = [sys.executable, "-c", CLIENT]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                process = stack.enter_context(subprocess.Popen(command, env=os.environ | variables | extra, **pipes))
                stack.callback(process.kill)
                return Client(process)

            return start

        yield set_up


def launch(*arguments, **variables):
    environment = os.environ | variables
    return subprocess.run([*LAUNCHER, *arguments], env=environment, capture_output=True, text=True, timeout=TIMEOUT)


def test_processes_share_a_card(machine):
    start = machine(2000, context_mib=100)
    first, second = start(), start()
    assert first("alloc(1000)") == OK
    assert second("free()") == 800
    assert second("alloc(1000)") == OUT_OF_MEMORY
    assert first("release()") == OK
    assert second("alloc(1000)") == OK


def test_separate_machines_share_nothing(machine):
    assert machine(1000)()("alloc(600)") == OK
    assert machine(1000)()("free()") == 700


def test_racing_processes_never_overdraw_a_card(machine):
    start = machine(4000, context_mib=0)
    clients = [start() for _ in range(4)]
    assert [client("free()") for client in clients] == [4000] * 4
    with ThreadPoolExecutor(len(clients)) as threads:
        granted = threads.map(lambda client: client("sum(alloc(2) == 0 for _ in range(2000))"), clients)
    assert sum(granted) == 2000


def test_nvml_sees_each_holder_on_the_physical_card(machine):
    pytest.importorskip("pynvml")
    start = machine(1000, 2000)
    holder, observer = start(CUDA_VISIBLE_DEVICES="1"), start(CUDA_VISIBLE_DEVICES="")
    assert holder("alloc(100)") == OK
    assert observer("nvml(0)") == (0, {})
    assert observer("nvml(1)") == (400, {holder.process.pid: 400})


def test_host_pids_do_not_exist_here(machine):
    client = machine(1000, pids="host")()
    assert client("alloc(100)") == OK
    [(pid, mib)] = client("holders()").items()
    assert mib == 400
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize(("mode", "listed"), [("zero", 0), ("unavailable", None)])
def test_nvml_may_not_know_a_process_s_bytes(machine, mode, listed):
    client = machine(1000, process_bytes=mode)()
    assert client("alloc(100), nvml(0)") == (OK, (400, {client.process.pid: listed}))


def test_cuda_answers_where_nvml_has_no_memory_figures(machine):
    client = machine(1000, memory_figures=False)()
    assert client("ask('MemoryInfo'), ask('MemoryInfo', version=2), free()") == ("Not Supported", "Not Supported", 700)


def test_the_driver_s_reserve_is_in_nvml_s_total_only(machine):
    client = machine(1000, reserved_mib=24)()
    assert client("totals(), free()") == ([1000], 700)
    assert client("figures('total', 'used', 'free')") == [1024, 324, 700]
    assert client("figures('total', 'used', 'free', 'reserved', version=2)") == [1024, 300, 700, 24]


def test_a_card_with_a_holder_is_busy(machine):
    client = machine(1000)()
    assert client("ask('UtilizationRates').gpu, alloc(2), ask('UtilizationRates').gpu") == (0, OK, 100)


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_memory_returns_when_a_process_ends(machine, ending):
    start = machine(2000)
    holder, observer = start(), start()
    assert holder("alloc(1000)") == OK
    assert observer("free()") == 400
    if ending == "exit":
        holder.process.stdin.close()
    else:
        holder.process.kill()
    os.waitid(os.P_PID, holder.process.pid, os.WEXITED | os.WNOWAIT)  # a zombie must hold nothing either
    assert observer("free()") == 1700


def test_a_card_fills_exactly_and_recovers_from_out_of_memory(machine):
    client = machine(1000)()
    assert client("alloc(702)") == OUT_OF_MEMORY
    assert client("cuda.cudaGetLastError(), cuda.cudaGetLastError()") == (OUT_OF_MEMORY, OK)
    assert client("alloc(700), free()") == (OK, 0)
    assert client("release(), free()") == (OK, 700)


def test_a_context_needs_room(machine):
    start = machine(500)
    assert start()("cuda.cudaSetDevice(0)") == OK
    assert start()("cuda.cudaSetDevice(0)") == OUT_OF_MEMORY


@pytest.mark.parametrize(("function", "cost"), [("cudaMalloc", 2), ("cudaMallocAsync", 32), ("cudaMallocHost", 0)])
def test_what_a_small_allocation_costs(machine, function, cost):
    client = machine(1000, context_mib=0)()
    assert client(f"alloc(0.5, {function!r}), free()") == (OK, 1000 - cost)
    assert client("release(), free()") == (OK, 1000)


def test_bad_pointers_and_ordinals_are_refused(machine):
    client = machine(1000)()
    assert client("alloc(2)") == OK
    assert client("cuda.cudaFree(c_void_p(pointers[0].value + 1))") == INVALID_VALUE
    assert client("cuda.cudaFree(pointers[0]), cuda.cudaFree(pointers[0])") == (OK, INVALID_VALUE)
    assert client("cuda.cudaSetDevice(1)") == INVALID_DEVICE


@pytest.mark.parametrize(
    ("visible", "totals"),
    [
        ("2,0", [3000, 1000]),
        ("GPU-ca7d0001", [2000]),
        ("1,7,0", [2000]),
        ("0,0", []),
        ("-1", []),
        ("", []),
    ],
)
def test_cuda_visible_devices(machine, visible, totals):
    client = machine(1000, 2000, 3000)(CUDA_VISIBLE_DEVICES=visible)
    assert client("totals()") == totals
    assert client("cuda.cuInit(0)") == (OK if totals else NO_DEVICE)


def test_cuda_visible_devices_is_read_at_the_first_call(machine):
    client = machine(1000, 2000)()
    client("os.putenv('CUDA_VISIBLE_DEVICES', '1')")
    assert client("totals()") == [2000]
    client("os.putenv('CUDA_VISIBLE_DEVICES', '0')")
    assert client("totals()") == [2000]


def test_the_driver_may_refuse_to_count_cards_before_it_has_started(machine):
    client = machine(1000, needs_init=True)()
    assert client("cuda.cuDeviceGetCount(byref(c_int()))") == NOT_INITIALIZED
    assert client("cuda.cuInit(0), totals()") == (OK, [1000])


def test_a_fork_can_use_cuda_only_if_its_parent_has_not(machine):
    client = machine(1000)()
    assert client("in_fork(lambda: alloc(100))") == OK
    assert client("alloc(100)") == OK
    assert client("in_fork(lambda: alloc(100)), in_fork(release)") == (NOT_INITIALIZED, NOT_INITIALIZED)
    assert client("free()") == 600


@pytest.mark.parametrize("mib", [(), (0,), (-1,), (1.5,), ("8192",), (True,), (1000,) * 9, (10**7,)])
def test_cards_rejects_bad_sizes(mib):
    with pytest.raises(ValueError, match=r"MiB|sizes"), gpusim.cards(*mib):
        pass


@needs_simulator
def test_a_missing_prebuilt_library_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUSIM_LIBRARY", str(tmp_path / "missing.so"))
    assert "missing.so" in gpusim.unavailable()
    with pytest.raises(RuntimeError, match=r"missing\.so"), gpusim.cards(1000):
        pass
    result = launch("--", "true")
    assert result.returncode == 2
    assert "missing.so" in result.stderr


@needs_simulator
def test_a_prebuilt_library_needs_no_compiler(tmp_path):
    library = launch("--build").stdout.strip()
    code = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    variables = {"GPUSIM_LIBRARY": library, "PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    result = launch("--", sys.executable, "-c", code, **variables)
    assert (result.returncode, result.stderr) == (OK, "")


@needs_simulator
@pytest.mark.skipif("GPUSIM_LIBRARY" in os.environ, reason="the library is prebuilt")
def test_concurrent_builds_yield_one_library(tmp_path):
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda _: launch("--build", XDG_CACHE_HOME=str(tmp_path)), range(3)))
    [library] = tmp_path.rglob("libgpusim.so")
    assert [result.stdout.strip() for result in results] == [str(library)] * 3


@needs_simulator
@pytest.mark.parametrize(
    "order", ["gpusim.jax_support, jax._src.hardware_utils", "jax._src.hardware_utils, gpusim.jax_support"]
)
def test_jax_support_replaces_the_check_for_device_files(tmp_path, order):
    (tmp_path / "jax/_src").mkdir(parents=True)
    (tmp_path / "jax/__init__.py").touch()
    (tmp_path / "jax/_src/hardware_utils.py").write_text("def has_visible_nvidia_gpu(): return False")
    code = f"import {order}; print(jax._src.hardware_utils.has_visible_nvidia_gpu())"
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parent)])
    assert launch("--", sys.executable, "-c", code, PYTHONPATH=path).stdout == "True\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--mib 8GiB -- true", "whole number of MiB"),
        ("--mib 8192, -- true", "whole number of MiB"),
        ("--mib 0 -- true", "above zero"),
        ("--mib 1,1,1,1,1,1,1,1,1 -- true", "1 to 8 sizes"),
        ("--context-mib=-1 -- true", "whole number of MiB"),
        ("--mib 8192", "a command or --build"),
        ("--build -- true", "a command or --build"),
    ],
)
def test_launcher_rejects_bad_input(arguments, message):
    result = launch(*arguments.split())
    assert result.returncode == 2
    assert message in result.stderr


@needs_simulator
@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["true"], 0),
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -TERM $$"], 128 + signal.SIGTERM),
        (["./no-such-program"], 127),
    ],
)
def test_launcher_exit_status(command, status):
    assert launch("--", *command).returncode == status


@needs_simulator
def test_launcher_gives_the_command_its_cards(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    command = [*LAUNCHER, "--mib", "1000,2000", "--context-mib", "50", "--", sys.executable, "-c", CLIENT]
    output = subprocess.check_output(command, input="totals(), free()", text=True, timeout=TIMEOUT)
    assert ast.literal_eval(output) == ([1000, 2000], 950)
