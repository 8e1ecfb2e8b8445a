"""TensorFlow jobs on a pretend card."""

import pytest
from rig import MIB

pytestmark = pytest.mark.tensorflow

MODEL = """
        import keras, numpy, tensorflow as tf
        model = keras.Sequential([keras.Input([8]), keras.layers.Dense(1 << 18, use_bias=False), keras.layers.Dense(8)])
        x = numpy.zeros((1024, 8), "float32")
"""


def test_fit_is_stopped_and_its_validation_is_counted(dry_run):
    outcome, _ = dry_run(f"""{MODEL}
        model.compile("adam", "mse", jit_compile=False)
        model.fit(x, x, batch_size=4, epochs=10**6, validation_data=(x, x), validation_batch_size=512, verbose=0)
    """)
    held = {
        kind: sum(one.bytes for one in outcome.peak.holders if one.category == kind)
        for kind in ("parameters", "optimizer")
    }
    assert held == pytest.approx({"parameters": 16 * MIB, "optimizer": 32 * MIB}, rel=0.01)
    assert (outcome.doubt, outcome.peak.where) == (None, "evaluation")
    assert outcome.peak.needed_bytes > outcome.peak.allocated_bytes > 512 * MIB
    assert "not been compared" in outcome.notes[0]


def test_a_loop_of_ones_own_is_stopped(dry_run):
    outcome, _ = dry_run(f"""{MODEL}
        optimizer = keras.optimizers.SGD()
        @tf.function
        def step(batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(batch))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        while True:
            step(x[:64])
    """)
    assert outcome.peak.allocated_bytes > 80 * MIB
    assert "Not reached: evaluation" in outcome.notes[-1]


@pytest.mark.cold
def test_a_recurrent_layer_has_a_stand_in_when_keras_is_imported_first(dry_run):
    outcome, _ = dry_run("""
        import keras, numpy
        model = keras.Sequential([keras.Input([10, 8]), keras.layers.LSTM(256)])
        model.compile("sgd", "mse")
        model.fit(numpy.zeros((1024, 10, 8)), numpy.zeros((1024, 256)), batch_size=1024, epochs=10**6, verbose=0)
    """)
    assert outcome.doubt is None
    assert outcome.peak.allocated_bytes > 10 * 4 * MIB  # the four gates at each position
    assert any("Recurrent" in note for note in outcome.notes)


def test_a_size_that_depends_on_values_is_not_guessed(dry_run):
    outcome, told = dry_run("""
        import tensorflow as tf
        rows = tf.data.Dataset.from_tensors([1, 0, 2]).map(lambda row: tf.boolean_mask(row, row > 0))
        tell(on_the_host=next(rows.as_numpy_iterator()).tolist())
        scores = tf.random.normal([100])
        tf.boolean_mask(scores, scores > 0)
    """)
    assert told["on_the_host"] == [1, 2]
    assert "depends on values" in outcome.doubt
