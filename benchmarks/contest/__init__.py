"""The parts of `quality.py`, which trains one model in several ways.

A `run` trains the `transformer` on a `task` with one of the `methods`. `results` prints and plots
the runs. The data and the flags come from the examples, so `examples/` must be on the path.
"""
