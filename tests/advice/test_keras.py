"""Keras jobs that run out of memory, and finish with the first remedy."""

import pytest
from pasting import assert_cured, diagnosed, example, ids, run_job
from rig import assert_shown, skip_on

import memkit

pytestmark = pytest.mark.tensorflow

IMAGES = "keras.Input([68, 68, 3]), Conv2D(256, 3), Conv2D(256, 3), GlobalMaxPooling2D(), Dense(1)"


def job(layers, *lines, scope="contextlib.nullcontext()"):
    return "\n".join(
        [
            "import contextlib, keras, numpy as np",
            "from keras.layers import Conv2D, Dense, Embedding, Flatten, GlobalMaxPooling2D",
            f"with {scope}:",
            f"    model = keras.Sequential([{layers}])",
            "    model.compile(optimizer='adam', loss='mse', jit_compile=False)",
            "def rows(count): return np.zeros([count, *model.input_shape[1:]], 'f'), np.zeros([count, 1], 'f')",
            *lines,
        ]
    )


def test_a_step_under_xla_and_the_manual(simulated):
    machine, source = simulated(8192), example("denoiser.py")
    result = diagnosed(machine, source, "activations", "denoiser.py")
    assert_cured(machine, source, result["diagnosis"])
    skip_on("tensorflow", "2.16", "has other figures than the manual's")
    assert_shown("keras.md", result["shown"])


def test_the_batch_of_validation(simulated):
    machine = simulated(2000)
    source = job(IMAGES, "model.fit(*rows(10), batch_size=5, validation_data=rows(500), validation_batch_size=500)")
    diagnosis = diagnosed(machine, source, "activations")["diagnosis"]
    assert list(diagnosis["remedies"][0]["arguments"]["fit"]) == ["validation_batch_size"]
    assert_cured(machine, source, diagnosis)


def test_the_batch_of_predict_is_blamed_and_not_its_input(simulated):
    machine, source = simulated(2000), job(IMAGES, "model.predict(rows(500)[0], batch_size=500)")
    diagnosis = diagnosed(machine, source, "activations")["diagnosis"]
    assert "drop_holder" not in ids(diagnosis)
    assert_cured(machine, source, diagnosis)


def test_a_copy_that_fails_as_predict_maps_its_tensors_is_not_blamed_on_the_data_set():
    log = """Traceback (most recent call last):
  File "job.py", line 8, in <module>
    model.predict(x, batch_size=8)
  File "/venv/lib/python3.11/site-packages/optree/ops.py", line 798, in tree_map
    return treespec.unflatten(map(func, *flat_args))
tensorflow.python.framework.errors_impl.InternalError: Failed copying input tensor from \
/job:localhost/replica:0/task:0/device:CPU:0 to /job:localhost/replica:0/task:0/device:GPU:0 in order to run \
_EagerConst: Dst tensor is not initialized."""
    assert memkit.diagnose(log).situation is None


def test_the_outputs_of_predict(simulated):
    machine, layers, data = simulated(1100), "keras.Input([100]), Embedding(9, 8), Dense(5000)", "x = rows(200)[0]"
    diagnosis = diagnosed(machine, job(layers, data, "model.predict(x, batch_size=8)"), "gathered_outputs")["diagnosis"]
    assert ids(diagnosis) == ["reduce_outputs"]
    assert not run_job(machine, job(layers, data, diagnosis["remedies"][0]["code"]))


@pytest.mark.parametrize(("units", "situation"), [(512, "weights"), (300, "optimizer_state")])
def test_flatten_into_a_huge_dense_layer(simulated, units, situation):
    skip_on("tensorflow", "2.16", "works out a shape on the card here, and the simulator computes nothing")
    layers = f"keras.Input([224, 224, 3]), Conv2D(32, 3), Flatten(), Dense({units}, name='fc1'), Dense(1)"
    machine, source = simulated(8192), job(layers, "model.fit(*rows(8))")
    result = diagnosed(machine, source, situation)
    diagnosis = result["diagnosis"]
    assert ("fc1" in diagnosis["remedies"][0]["text"], f"[1577088, {units}]" in result["shown"]) == (True, True)
    assert sum(holder["bytes"] for holder in diagnosis["holders"]) < 8 << 30
    assert not run_job(machine, source.replace("Flatten(),", diagnosis["remedies"][0]["code"] + "\n,"))


def test_a_mirrored_strategy_gets_a_smaller_batch(simulated):
    machine, strategy = simulated(2000, 2000), "__import__('tensorflow').distribute"
    scope = f"{strategy}.MirroredStrategy(cross_device_ops={strategy}.ReductionToOneDevice()).scope()"
    # Whole batches only: the size of a partial one is computed on the card, and the simulator computes nothing.
    data = "dataset = __import__('tensorflow').data.Dataset.from_tensor_slices(rows(1)).repeat()"
    source = job(IMAGES, data, "model.fit(dataset.batch(400, True).prefetch(1), steps_per_epoch=2)", scope=scope)
    code = diagnosed(machine, source, "activations")["diagnosis"]["remedies"][0]["code"]
    rows = code.removeprefix("dataset = dataset.rebatch(").removesuffix(")")
    assert not run_job(machine, source.replace("batch(400", f"batch({rows}"))


@pytest.mark.torch
@pytest.mark.cold
def test_on_pytorch(simulated):
    machine, source = simulated(2000), job(IMAGES, "model.fit(*rows(240), batch_size=240)")
    machine.environment["KERAS_BACKEND"] = "torch"
    diagnosis = diagnosed(machine, source, "activations")["diagnosis"]
    assert "learning_rate=0.0," not in diagnosis["remedies"][0]["code"]  # which is what the simulated card holds
    assert_cured(machine, source, diagnosis)


def test_a_session_is_told_its_feeds_rows(simulated):
    source = """
        import numpy, tensorflow.compat.v1 as tf
        tf.disable_eager_execution()
        batch_size = 64
        x = tf.placeholder("float32", [None, 256, 256, 1])
        tf.Session().run(tf.reduce_max(tf.tile(x, [1, 1, 1, 128])), {x: numpy.zeros([batch_size, 256, 256, 1])})
    """
    machine = simulated(2000)
    diagnosis = run_job(machine, source)["diagnosis"]
    assert diagnosis["failure"]["libraries"] == ["tf.compat.v1"]
    assert not run_job(machine, source.replace("batch_size = 64", diagnosis["remedies"][0]["code"]))


def test_a_loop_under_a_mixed_policy_is_not_told_to_use_16_bits(simulated):
    result = simulated(1024).run("""
        load("tensorflow")
        import keras
        for policy in ("float32", "mixed_float16"):
            keras.mixed_precision.set_global_policy(policy)
            diagnosis = failure_of(lambda: [allocate("tensorflow", 2) for _ in range(4)])
            tell(ids=[remedy.id for remedy in diagnosis.remedies])
    """)
    assert ["mixed_precision" in one["ids"] for one in result.told] == [True, False]


def test_a_data_set_that_comes_in_batches_is_batched_anew(simulated):
    data = "dataset = __import__('tensorflow').data.Dataset.from_tensor_slices(rows(400)).batch(200)"
    machine, source = simulated(2000), job(IMAGES, data, "model.fit(dataset)")
    line = diagnosed(machine, source, "activations")["diagnosis"]["remedies"][0]["code"].splitlines()[0]
    assert ".rebatch(" in line
    assert not run_job(machine, job(IMAGES, data, line, "model.fit(dataset)"))


def test_a_model_with_two_optimizers_gets_its_own_compile(simulated):
    skip_on("tensorflow", "2.16", "cannot accumulate under XLA")
    source = """
        import keras, numpy as np, tensorflow as tf
        class Rivals(keras.Model):
            def __init__(self):
                super().__init__()
                convolutions = lambda: [keras.layers.Conv2D(256, 3, activation="gelu") for _ in range(2)]
                self.nets = [keras.Sequential([keras.Input([68, 68, 3]), *convolutions()]) for _ in range(2)]
            def compile(self, first, second):
                getattr(super(), "compile")(jit_compile=True)  # so that nothing is pasted here
                self.first, self.second = first, second
            def train_step(self, x):
                for net, optimizer in zip(self.nets, (self.first, self.second)):
                    with tf.GradientTape() as tape:
                        loss = tf.reduce_mean(net(x) ** 2)
                    optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
                return {"loss": loss}
        model = Rivals()
        model.compile(first=keras.optimizers.Adam(0.01), second=keras.optimizers.SGD())
        model.fit(np.zeros([1024, 68, 68, 3], "f"), batch_size=512)
    """
    machine = simulated(4096)
    diagnosis = run_job(machine, source)["diagnosis"]
    keywords = diagnosis["remedies"][0]["arguments"]["compile"]
    assert [source.partition("(")[0] for source in keywords.values()] == [
        "keras.optimizers.Adam",
        "keras.optimizers.SGD",
    ]
    assert_cured(machine, source, diagnosis)


def test_a_model_that_is_called_on_all_rows_is_told_to_predict(simulated):
    machine, data = simulated(2000), "x = rows(500)[0]"
    first = run_job(machine, job(IMAGES, data, "model(x)"))["diagnosis"]["remedies"][0]
    assert first["code"] == "outputs = model.predict(x, batch_size=32)"
    assert not run_job(machine, job(IMAGES, data, first["code"]))


def test_recomputing_cures_a_loop_of_ones_own_and_keeps_its_gradients(simulated, cpu):
    skip_on("tensorflow", "2.16", "comes with a Keras that may lack remat")
    source = """
        import keras, tensorflow as tf
        def gradients(rows, remedy):
            keras.utils.set_random_seed(0)
            blocks = []
            for _ in range(8):
                scope = dict(keras=keras, block=keras.Sequential([keras.layers.Dense(256, "gelu") for _ in range(4)]))
                exec(remedy, scope)
                blocks.append(scope["block"])
            model = keras.Sequential([keras.Input([256]), *blocks])
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(tf.ones([rows, 256]), training=True))
            return tape.gradient(loss, model.trainable_weights)
        {}
    """
    machine = simulated(3000)
    diagnosis = run_job(machine, source.format("gradients(16384, '')"))["diagnosis"]
    assert (diagnosis["failure"]["phase"], "model.fit" in str(diagnosis["remedies"])) == ("train", False)
    code = next(remedy["code"] for remedy in diagnosis["remedies"] if remedy["id"] == "checkpointing")
    assert not run_job(machine, source.format(f"gradients(16384, {code!r})"))
    same = f"[tf.debugging.assert_equal(*two) for two in zip(gradients(4, ''), gradients(4, {code!r}), strict=True)]"
    assert not run_job(cpu, source.format(same))
