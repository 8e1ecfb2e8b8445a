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
