"""The trainers that run on TensorFlow, for ``protect`` and ``find_batch_size``."""

from memkit_tf.trainers.keras import KerasKind

KINDS = (KerasKind(),)
