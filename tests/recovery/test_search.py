import pytest
from hypothesis import given
from hypothesis import strategies as st

import memkit
from memkit.recovery.estimate import Estimator, Peak


def fitting(most, tried):
    def trial(size):
        tried.append(size)
        bytearray(1 << 60 if size > most else 0)

    return trial


@pytest.mark.parametrize("most", [1, 5, 37, 3000])
@pytest.mark.parametrize("margin", [0, 0.2])
def test_without_figures_it_bisects_and_returns_a_size_that_ran(most, margin):
    tried = []
    size = memkit.find_batch_size(fitting(most, tried), margin=margin)
    assert size in tried
    assert int(most * (1 - margin) * 0.97) <= size <= max(most * (1 - margin), 1)


def test_a_maximum_that_fits_is_returned(capsys):
    tried = []
    assert memkit.find_batch_size(fitting(500, tried), start=16, maximum=100) == 100 == max(tried)
    assert "a batch of 100 fits" in capsys.readouterr().err


def test_a_batch_of_one_is_the_last_resort():
    tried = []
    assert (memkit.find_batch_size(fitting(4, tried), margin=0), min(tried)) == (4, 2)


def test_a_trial_that_does_not_grow_is_pointed_out():
    with pytest.warns(memkit.MemkitWarning, match="maximum="):
        memkit.find_batch_size(lambda size: b"data"[:size])


def test_errors_that_no_size_cures_are_raised():
    with pytest.raises(MemoryError) as caught:
        memkit.find_batch_size(fitting(0, []))
    assert "Even a batch of 1" in caught.value.__notes__[0]
    with pytest.raises(ZeroDivisionError):
        memkit.find_batch_size(lambda size: size / 0)


@pytest.mark.parametrize(
    "arguments", [{"start": 0}, {"maximum": 1.5}, {"margin": 1}, {"margin": float("nan")}, {"start": True}]
)
def test_bad_arguments_run_nothing(arguments):
    tried = []
    with pytest.raises(ValueError, match="must be"):
        memkit.find_batch_size(fitting(9, tried), **arguments)
    assert tried == []


@given(st.integers(1, 10**5), st.floats(0, 0.7), st.floats(0.3, 1), st.sampled_from([1, 2]), st.booleans())
def test_the_estimate_converges_however_the_peaks_mislead(most, resting, usable, power, recomputes):
    capacity, estimator, size, trials = 10**12, Estimator(1 << 31), 8, 0
    base = int(capacity * usable * resting)
    while size is not None:
        trials += 1
        if size > most:
            estimator.failed(size, 1.0)
        else:
            peak = max(base * 1.25, base + (capacity * usable - base) * (size / most) ** power)
            estimator.ran[size] = Peak(int(peak), capacity, base, recomputes)
        size = estimator.next_size()
    assert (0.9 if recomputes else 0.95) * most - 1 <= estimator.best <= most
    assert trials <= 20


def test_the_search_comes_near_the_true_maximum_in_few_trials(simulated, framework):
    result = simulated(8192).run(f"""
        from benchmarks import models
        trial, outcomes = models.TRIALS[{framework!r}]["conv"](), []
        size = memkit.find_batch_size(models.counted(trial, outcomes), margin=0)
        tell(
            outcomes=outcomes,
            too_large=failure_of(trial, int(size / {0.95 if framework == "torch" else 0.9}) + 1) is not None,
        )
        os._exit(0)
    """)
    assert len(result["outcomes"]) <= 9
    assert result["outcomes"].count(False) <= 3
    assert result["too_large"]


@pytest.mark.torch
def test_optimizer_state_that_does_not_fit_ends_the_search_with_the_real_error(simulated):
    result = simulated(4096).run("""
        import torch
        model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, device="cuda") for _ in range(5)))
        optimizer = torch.optim.AdamW(model.parameters())
        def trial(rows):
            model(torch.empty(rows, 8192, device="cuda")).sum().backward()
            optimizer.step()
        tell(diagnosis=failure_of(memkit.find_batch_size, trial))
    """)
    assert result["diagnosis"]["remedies"][0]["id"] == "lighter_optimizer"


@pytest.mark.tensorflow
def test_a_keras_model_survives_several_failures_under_xla(simulated):
    result = simulated(4096).run("""
        tf = load("tensorflow")
        import keras
        model = keras.Sequential([keras.Input([64]), keras.layers.Dense(8192, "relu"), keras.layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=True)
        def trial(rows):
            model.train_on_batch(tf.ones([rows, 64]), tf.ones([rows, 1]))
        trial(8)
        size = memkit.find_batch_size(trial, start=400_000, maximum=400_000)
        trial(size)
        tell(live=memkit.usage().devices[0].allocators["tensorflow"].allocated_bytes, weights=4 * model.count_params())
    """)
    assert result.stderr.count("does not fit") >= 2
    assert 3 * result["weights"] <= result["live"] < 5 * result["weights"]


@pytest.mark.tensorflow
def test_a_step_that_only_just_fits_after_a_failure_does_not_lose_xlas_buffer(simulated):
    result = simulated(4096).run("""
        from benchmarks import models
        trial = models.TRIALS["tensorflow"]["conv"]()
        trial(8)
        memkit.find_batch_size(trial, start=300, maximum=300, margin=0.5)
        tell(size=memkit.find_batch_size(trial, start=264, maximum=264), after=failure_of(trial, 264))
        os._exit(0)
    """)
    assert (result["size"], result["after"]) == (264, None)


@pytest.mark.torch
def test_a_failed_trial_that_keeps_its_tensors_is_pointed_out(gpu):
    result = gpu.run("""
        kept = []
        def trial(rows):
            kept[:] = [allocate("torch", rows / 100)]
            allocate("torch", rows / 100 if rows < 300 else 9)
            kept.clear()
        with warned() as texts:
            memkit.find_batch_size(trial)
        tell(texts=texts)
    """)
    assert "The failed trial left" in result["texts"][0]
