"""On folders made here: a real cgroup is never changed."""

import pytest

from memkit.machine import cgroup
from memkit.processes.postmortem import Postmortem


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "self"


@pytest.fixture
def version_2(tmp_path):
    files = {
        "self/cgroup": "0::/job/step\n",
        "self/mountinfo": f"30 20 0:26 / {tmp_path}/fs rw - cgroup2 cgroup2 rw\n",
        "fs/job/memory.max": "4096\n",
        "fs/job/memory.current": "1024\n",
        "fs/job/step/memory.max": "max\n",
        "fs/job/step/memory.events": "oom 7\noom_kill 2\n",
    }
    return lay_out(tmp_path, files)


def test_the_tightest_limit_above_the_process_counts(version_2):
    assert cgroup.read(version_2) == (4096, 1024, 2)


def test_cache_that_the_kernel_can_take_back_is_not_counted_as_used(version_2, tmp_path):
    lay_out(tmp_path, {"fs/job/memory.stat": "anon 24\nactive_file 100\ninactive_file 900\n"})
    assert cgroup.read(version_2).used_bytes == 124


def test_a_hybrid_host_keeps_memory_on_version_1(tmp_path):
    files = {
        "self/cgroup": "4:cpu,memory:/docker/abc\n0::/\n",
        "self/mountinfo": f"1 0 0:1 / {tmp_path}/two rw - cgroup2 cgroup2 rw\n"
        f"2 0 0:2 /docker/abc {tmp_path}/one rw shared:5 - cgroup cgroup rw,cpu,memory\n",
        "one/memory.limit_in_bytes": "9223372036854771712\n",
        "one/memory.usage_in_bytes": "77\n",
        "one/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 0\n",
    }
    assert cgroup.read(lay_out(tmp_path, files)) == (None, 77, 0)


def test_no_cgroup_is_an_ordinary_answer(tmp_path):
    assert cgroup.read(tmp_path) == (None, None, None)


def test_a_kill_is_certain_only_if_the_count_rose(version_2, tmp_path):
    postmortem = Postmortem(version_2)
    assert postmortem.explain(-9, "").diagnosis is None
    assert Postmortem(tmp_path / "none").explain(-9, "").diagnosis.failure.certain is False
    assert postmortem.explain(1, "").diagnosis is None
    lay_out(tmp_path, {"fs/job/step/memory.events": "oom_kill 3\n"})
    assert postmortem.explain(1, "").diagnosis.failure.certain is False
    diagnosis = postmortem.explain(137, "").diagnosis
    assert (diagnosis.cause, diagnosis.confidence, diagnosis.failure.allocator.limit_bytes) == (
        "host_memory",
        "measured",
        4096,
    )
