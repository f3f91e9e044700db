import gc
import importlib.util
import os

# The tests compile hundreds of tiny XLA programs and run each once.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import pytest
import tensorflow as tf

from sampled_seq_loss.base import devices

# KerasHub needs another Keras, so `make test` runs these in an environment of their own.
collect_ignore = [] if importlib.util.find_spec("keras_hub") else ["tests/hub"]

# Two devices, for the tests with replicas. This must come before TensorFlow starts.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)

# Tracing makes many objects, and each collection would walk all of TensorFlow's.
gc.freeze()
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def cpu_without_bfloat16(monkeypatch: pytest.MonkeyPatch) -> None:
    """So that every machine runs the same code. `test_bfloat16.py` tests the other way."""
    monkeypatch.setattr(devices, "cpu_has_bfloat16", lambda: False)
