"""Where the ops that are being made will run."""

import tensorflow as tf


def current_device() -> str:
    """The device of an op that is made here. In a graph that has not chosen one, it is empty."""
    return tf.identity(0.0).device


def on_cpu() -> bool:
    """Whether that is a CPU. Left to itself, TensorFlow takes a GPU if there is one."""
    kind = tf.DeviceSpec.from_string(current_device()).device_type
    return kind == "CPU" if kind else not tf.config.get_visible_devices("GPU")
