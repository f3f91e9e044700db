"""Where the ops that are being made will run, and what that device is good at."""

import contextlib
import functools
import pathlib

import tensorflow as tf

_CPU_INFO = pathlib.Path("/proc/cpuinfo")


def current_device() -> str:
    """The device of an op that is made here. In a graph that has not chosen one, it is empty."""
    return tf.identity(0.0).device


def on_device(name: str) -> contextlib.AbstractContextManager[object]:
    """`tf.device`, except that an empty name changes nothing. Eagerly it would choose the CPU."""
    return tf.device(name) if name else contextlib.nullcontext()


def loops_stay_on(name: str) -> contextlib.AbstractContextManager[object]:
    """A scope for a traced loop that must run on the named device alone, if there is a name.

    TensorFlow takes a loop apart, and leaves each of its values where it came from, to be sent
    anew for every iteration. For this executor it keeps the loop whole.
    """
    if not name or tf.executing_eagerly():
        return contextlib.nullcontext()
    return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")


def on_cpu() -> bool:
    """Whether ops run on a CPU. Left to itself, TensorFlow takes a GPU if there is one."""
    kind = tf.DeviceSpec.from_string(current_device()).device_type
    return kind == "CPU" if kind else not tf.config.get_visible_devices("GPU")


def multiplies_bfloat16() -> bool:
    """Whether their device has instructions for it. Otherwise float32 is faster."""
    return cpu_has_bfloat16() if on_cpu() else _gpus_have_bfloat16()


@functools.cache
def cpu_has_bfloat16() -> bool:
    """As far as Linux tells, which is where TensorFlow uses those instructions by default."""
    flags = _CPU_INFO.read_text().split() if _CPU_INFO.exists() else []
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(flags)


def _gpus_have_bfloat16() -> bool:
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return min((x.get("compute_capability", ()) for x in details), default=()) >= (8, 0)
