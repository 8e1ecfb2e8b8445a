"""Memory that belongs to an earlier error or an earlier trial."""

import pytest


def left(diagnosis):
    return {one["name"]: (one["left_by"], one["bytes"]) for one in diagnosis["holders"] if one["left_by"]}


def test_a_kept_error_is_named_and_release_empties_it(gpu, framework):
    result = gpu.run(f"""
        shared = allocate({framework!r}, 0.5)
        def train(size, data=shared):
            first = allocate({framework!r}, size)
            return allocate({framework!r}, size)
        try:
            train(4)
        except Exception as error:
            tell(first=memkit.diagnose(error), retried=failure_of(train, 1.7))
            last_error = error
        tell(kept=failure_of(train, 1.7))
        hidden = (lambda error: lambda: error)(last_error)
        del last_error
        tell(hidden=failure_of(train, 1.7), freed=memkit.release().freed_bytes)
        tell(after=failure_of(train, 1.7), eighth=eighth())
    """)
    four = ("error", pytest.approx(4 * result["eighth"], rel=0.01))
    assert left(result["first"]) == {}
    assert left(result["retried"]) == {"error": four}
    assert left(result["kept"]) == {"last_error": four}
    assert left(result["hidden"]) == {"an earlier error": four}
    assert result["freed"] >= 3.99 * result["eighth"]
    assert result["after"] is None


@pytest.mark.torch
def test_a_sweeps_earlier_models_are_told_from_the_one_in_use(gpu):
    result = gpu.run("""
        import torch
        def build():
            return torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False, device=0) for _ in range(5)))
        def trial(rows):
            model = build()
            results.append({"model": model, "rows": rows})
            model(torch.empty(rows, 1000, device=0))
        results, teacher = [], build()
        tell(first=failure_of(trial, 10**6))
        results.clear()
        for _ in range(3):
            trial(8)
        tell(fourth=failure_of(trial, 10**6))
    """)
    assert left(result["first"]) == {}
    assert left(result["fourth"]) == {"results": ("model", 3 * 20_000_000)}
    weights = {one["name"] for one in result["fourth"]["holders"] if one["category"] == "parameters"}
    assert weights == {"model", "teacher"}


@pytest.mark.tensorflow
def test_keras_models_that_are_kept_through_their_histories(gpu):
    result = gpu.run("""
        load("tensorflow")
        import keras, numpy
        def trial(rows):
            model = keras.Sequential([keras.Input([1]), keras.layers.Dense(100_000), keras.layers.Dense(1)])
            model.compile("sgd", "mse", jit_compile=False)
            return model.fit(numpy.ones([rows, 1]), numpy.ones(rows), batch_size=rows, verbose=0)
        histories = [trial(2) for _ in range(2)]
        tell(third=failure_of(trial, 100_000))
    """)
    assert left(result["third"]) == {"histories": ("model", pytest.approx(2 * 1_200_000, rel=0.01))}
