"""Keras's ``fit``, ``evaluate`` and ``predict``, on any of its backends."""

from memkit_tf.libraries.keras import remedies, workload


class KerasBackend:
    name = "keras"
    module = None  # it comes with TensorFlow, and is no framework of its own
    contract = 1

    recognise = staticmethod(workload.recognise)
    advise = staticmethod(remedies.advise)


backend = KerasBackend()
