import random

import pytest

import memkit
from memkit.inspection.timeline import Reading, Series, trend

LOOPS = """
        import collections, random
        module = load({framework!r})
        def loop(steps, size, keep):
            outputs = keep()
            with memkit.watch() as watch:
                for step in range(steps):
                    output = allocate({framework!r}, size(step))
                    outputs.append(output)
                    watch.step()
            return watch.report()
        last = lambda count: lambda: collections.deque(maxlen=count)
"""


def test_a_growing_list_is_a_leak_and_healthy_loops_are_not(gpu, framework):
    result = gpu.run(f"""
        {LOOPS.format(framework=framework)}
        random.seed(0)
        tell(leak=loop(30, lambda step: 0.05, list), eighth=eighth())
        tell(healthy=[
            loop(30, lambda step: 0.05, last(1)).leak,
            loop(60, lambda step: 0.05, last(10)).leak,
            loop(30, lambda step: 0.01 * (step + 1), last(1)).leak,
            *(loop(steps, lambda step: random.uniform(0.01, 0.5), last(1)).leak for steps in range(6, 40)),
        ])
        tell(
            failure=failure_of(loop, 1000, lambda step: 0.25, list), unrelated=failure_of(allocate, {framework!r}, 7.9)
        )
    """)
    growth = result["leak"]["growth"]
    assert (growth["is_leak"], growth["holders"][0]["name"]) == (True, "outputs")
    assert growth["bytes_per_step"] == pytest.approx(0.05 * result["eighth"], rel=0.05)
    assert 85 < growth["steps_left"] < 130
    assert not any(result["healthy"])
    assert result["failure"]["cause"] == "leak"
    assert "outputs in train.py" in result["failure"]["summary"]
    assert result["unrelated"]["cause"] != "leak"


def test_the_frameworks_peak_counter_is_read_and_left_alone(gpu, framework):
    result = gpu.run(f"""
        allocate({framework!r}, 1)
        with memkit.watch() as watch:
            for size in (0.1, 2, 0.1):
                allocate({framework!r}, size)
                watch.step()
        tell(
            peak=watch.report().peak_bytes,
            counter=memkit.usage().devices[0].allocators[{framework!r}].peak_bytes,
            eighth=eighth(),
        )
    """)
    assert result["peak"] == result["counter"] == pytest.approx(2 * result["eighth"], rel=0.01)


@pytest.mark.torch
def test_without_a_gpu_the_hosts_memory_is_watched(cpu):
    result = cpu.run("""
        import torch
        outputs = []
        with memkit.watch() as watch:
            for _ in range(20):
                outputs.append(torch.ones(2 << 20))
                watch.step()
        tell(report=watch.report())
    """)
    assert (result["report"]["device"], result["report"]["growth"]["holders"][0]["name"]) == (None, "outputs")


def test_a_long_series_stays_small_and_still_shows_a_slow_leak():
    noise, leaking, healthy = random.Random(0), Series(min), Series(min)
    for step in range(300_000):
        leaking.add(Reading(noise.randrange(10**8) + 1000 * step, step))
        healthy.add(Reading(noise.randrange(10**8) + 1000 * min(step, 50_000), step))
    assert len(leaking.points) <= 1000
    assert trend(leaking.points).bytes_per_step == pytest.approx(1000, rel=0.05)
    assert trend(healthy.points) is None


def test_a_leak_that_starts_late_is_seen():
    assert trend([Reading(max(step - 100, 0) * 1000, step) for step in range(140)]).bytes_per_step == 1000


def test_misuse_is_refused_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match="make its folder"):
        memkit.watch(tmp_path / "missing" / "report.html")
    with pytest.raises(memkit.MemkitError, match="inside the block"):
        memkit.watch().step()


def test_other_errors_pass_through_and_the_report_is_written(tmp_path):
    with pytest.raises(KeyError), memkit.watch(tmp_path / "report.html") as watch:
        raise KeyError
    assert watch.report().diagnosis is None
    assert "Host RAM" in (tmp_path / "report.html").read_text(encoding="utf-8")
