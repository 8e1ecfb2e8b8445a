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


@pytest.mark.torch
def test_optimizer_steps_are_counted_once_a_turn_until_the_user_marks_some(gpu):
    result = gpu.run("""
        import torch
        weights = [torch.ones(1, device=0, requires_grad=True) for _ in range(2)]
        optimizers = [torch.optim.SGD([weight], lr=0.1) for weight in weights]
        def loop(turns, marks_every=None):
            outputs = []
            with memkit.watch() as watch:
                for turn in range(1, turns + 1):
                    outputs.append(allocate("torch", 0.013))
                    for optimizer in optimizers:
                        optimizer.step()
                    if marks_every and turn % marks_every == 0:
                        watch.step()
            return watch.report()
        tell(counted=loop(30), marked=loop(30, marks_every=3), eighth=eighth())
    """)
    for report, steps in ((result["counted"], 30), (result["marked"], 10)):
        assert (report["steps"], report["growth"]["holders"][0]["name"]) == (steps, "outputs")
        assert report["growth"]["bytes_per_step"] == pytest.approx(0.39 * result["eighth"] / steps, rel=0.06)
        assert [sample["step"] for sample in report["timeline"]] == sorted(one["step"] for one in report["timeline"])


@pytest.mark.tensorflow
def test_a_leak_in_a_keras_callback_is_judged_without_marks(gpu):
    result = gpu.run("""
        load("tensorflow")
        import keras, numpy
        class Keeper(keras.callbacks.Callback):
            kept = []
            def on_train_batch_begin(self, batch, logs=None):
                self.kept.append(allocate("tensorflow", 0.01))
        model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        with memkit.watch() as watch:
            model.fit(numpy.ones([40, 4]), numpy.ones(40), batch_size=2, callbacks=[Keeper()], verbose=0)
        tell(report=watch.report())
    """)
    growth = result["report"]["growth"]
    assert (result["report"]["steps"], growth["is_leak"], growth["holders"][0]["name"]) == (20, True, "Keeper.kept")


@pytest.mark.torch
def test_tracking_judges_a_leak_but_not_one_that_has_been_freed(gpu):
    result = gpu.run("""
        import torch
        from memkit.inspection.growth import track_steps
        track_steps()
        optimizer, outputs = torch.optim.SGD([torch.ones(1, device=0, requires_grad=True)], lr=0.1), []
        def train():
            while True:
                outputs.append(allocate("torch", 0.21))
                optimizer.step()
        tell(leak=failure_of(train))
        outputs.clear()
        tell(later=failure_of(lambda: [allocate("torch", 0.001), allocate("torch", 7.9)]))
    """)
    assert (result["leak"]["cause"], "held by outputs" in result["leak"]["summary"]) == ("leak", True)
    assert "grew" not in str(result["later"])


@pytest.mark.torch
def test_an_outer_watch_keeps_an_inner_ones_verdict(gpu):
    result = gpu.run("""
        outer, outputs = memkit.watch(), []
        def train():
            with outer, memkit.watch() as inner:
                while True:
                    outputs.append(allocate("torch", 0.21))
                    inner.step()
        tell(after=failure_of(train).cause, outer=outer.report().diagnosis.cause)
    """)
    assert (result["after"], result["outer"]) == ("leak", "leak")


@pytest.mark.torch
def test_a_pool_above_its_cap_is_reported_once(gpu):
    result = gpu.run("""
        kept = allocate("torch", 2)
        with warned():
            memkit.limit(0.125)
        with warned() as warnings, memkit.watch() as watch:
            pass
        tell(warnings=warnings, text=str(watch.report()), page=watch.report().to_html())
    """)
    (warning,) = result["warnings"]
    assert "above its cap" in warning
    assert warning in result["text"]
    assert warning in result["page"]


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
