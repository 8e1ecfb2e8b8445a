import keras
import tensorflow as tf

import memkit

model = keras.Sequential([keras.Input([16]), keras.layers.Dense(4)])
optimizer = keras.optimizers.Adam()


def loss_function(piece):
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(piece["targets"], model(piece["inputs"]))
    return tf.reduce_sum(losses * piece["mask"]) / tf.reduce_sum(piece["mask"])


batch = {"inputs": tf.random.normal([64, 16]), "targets": tf.zeros([64], "int32"), "mask": tf.ones([64])}
step = memkit.accumulate(model, loss_function, weight=lambda piece: tf.reduce_sum(piece["mask"]))
loss, gradients = step(batch)
optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
print(loss)
