"""How the benchmarks take their figures.

`timing` lets contenders take turns, and `peak_memory` watches the process. Neither imports a
framework. `on_tensorflow` runs and prints a list of comparisons on TensorFlow's devices.
"""
