"""The parts of `gpu.py`.

`cases` has the shapes and inputs, and `programs` the losses. A `runtime` runs them; there is one
each for TensorFlow, JAX and PyTorch. A `checked_program` compares its results with the float64
`reference` before it is timed.

A GPU host may have JAX alone, so only `programs` and `tensorflow_runtime` may import TensorFlow or
the library.
"""
