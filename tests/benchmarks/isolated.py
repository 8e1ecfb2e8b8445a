"""Twenty Keras trials under ``isolated``, five of which run out of memory, and what they leave on the card."""

from benchmarks.timing import judged, machine

_TRIALS = """
        @memkit.isolated
        def trial(rows):
            load("tensorflow")
            import keras, numpy
            model = keras.Sequential([keras.Input([1000, 4]), keras.layers.Dense(4000, "relu"), keras.layers.Dense(8)])
            model.compile("adam", "mse")
            model.fit(numpy.ones([rows, 1000, 4]), numpy.ones([rows, 1000, 8]), batch_size=rows, verbose=0)
            return "ran"
        outcomes, left = [], []
        for number in range(int(sys.argv[1])):
            try:
                outcomes.append(trial(2 if number % int(sys.argv[2]) else eighth() // 2_000_000 * 2))
            except Exception as error:
                outcomes.append(type(error).__name__ if memkit.diagnose(error).holders else "no holders")
            left.append(held())
        tell(outcomes=outcomes, held=left)
        if sys.argv[3:]:
            tell(taken=fill("torch", piece=0.01), then=held())
"""


def trials(gpu, *, count, fails_every, then_fill=False):
    return gpu.run(_TRIALS, count, fails_every, *(["fill"] if then_fill else []))


def measure():
    with machine(8192) as gpu:
        result = trials(gpu, count=20, fails_every=4, then_fill=True)
    assert (result["outcomes"].count("ran"), result["outcomes"].count("ResourceExhaustedError")) == (15, 5)
    yield judged("isolated: most left on the card after a trial", max(result["held"]), at_most=0, unit=" GiB")
    yield judged("isolated: part of the card that PyTorch then holds", 100 * result["then"] / 8, at_least=99, unit="%")
