"""In a real IPython kernel."""

import pytest

jupyter = pytest.importorskip("jupyter_client.manager")


@pytest.fixture
def cell(gpu):
    manager = jupyter.KernelManager(transport="ipc", ip=str(gpu.folder / "k"))
    manager.start_kernel(env=gpu.environment | {"IPYTHONDIR": str(gpu.folder)}, cwd=str(gpu.folder))
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=60)

    def run(source):
        """Whether the cell succeeded, and all that it showed."""
        shown = []

        def note(message):
            content = message["content"]
            shown.extend([content.get("text", ""), content.get("evalue", ""), *content.get("data", {}).values()])

        reply = client.execute_interactive(source, output_hook=note, timeout=120)
        return reply["content"]["status"] == "ok", "".join(shown)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_failure_is_explained_and_release_lets_a_smaller_size_run(cell, framework):
    succeeded, shown = cell(f"""%load_ext memkit
import memkit
from workload import *
def train(size):
    first = allocate({framework!r}, size)
    cycle = [first, locals()]
    cycle.append(cycle)
    return allocate({framework!r}, size).shape
""")
    assert succeeded, shown
    succeeded, shown = cell("train(5)")
    assert not succeeded
    assert shown.count("GPU 0 is out of memory") == 1
    assert "memkit.release()" in shown
    assert cell("import gc; gc.collect(); assert failure_of(train, 2.9)")[0]
    succeeded, shown = cell("released = memkit.release(); print(released); assert released.freed_bytes >= 5 * eighth()")
    assert succeeded, shown
    assert ("keeps its pool" in shown) == (framework == "tensorflow")
    assert cell("train(2.9)")[0]
    assert cell("memkit.release()")[1].startswith("Freed ")
    succeeded, shown = cell("with memkit.watch() as watch: watch.step()\nwatch.report()")
    assert "<svg" in shown


@pytest.mark.torch
def test_cells_are_named_measured_and_their_outputs_released(cell):
    assert cell("%load_ext memkit\nimport memkit\nfrom workload import *")[0]
    assert cell("# a table\ntable = allocate('torch', 1)")[0]
    assert cell("def train(size):\n    first = allocate('torch', size)\n    return allocate('torch', size).shape")[0]
    _, shown = cell("train(4)")
    assert "first in cell 3, line 2" in shown
    assert "table in cell 2, line 2" in shown
    _, shown = cell("train(2)")
    assert "the last error (sys.last_value)  (an earlier error's frames" in shown
    succeeded, shown = cell("%%memkit\nimport torch\nkept = torch.empty(1 << 20, device=0)\nlen(kept.clone())")
    assert (succeeded, "peak 8.00 MiB, 4.00 MiB retained" in shown, "1048576" in shown) == (True, True, True)
    succeeded, shown = cell("%%memkit\ntorch.empty(1 << 40, device=0)")
    assert (succeeded, shown.count("GPU 0 is out of memory"), "cell 7, line 2" in shown) == (False, 1, True)
    assert cell("class Shown: pass\nshown = Shown(); shown.tensor = allocate('torch', 2)\nglobals().pop('shown')")[0]
    assert "2.00 GiB  Out " in cell("print(memkit.release())")[1]
    assert cell("print(memkit.release(outputs=True).freed_bytes / eighth(), Out)") == (True, "2.0 {}\n")


def test_an_isolated_function_from_a_cell_prints_into_the_notebook(cell):
    assert cell("import memkit\nfactor = 3\n@memkit.isolated\ndef f(x):\n    print('inside'); return x * factor")[0]
    assert cell("f(14)") == (True, "inside\n42")
