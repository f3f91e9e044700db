"""Sampling reports and NaN checks.

`report.sampling_report` measures how well a sample stands in for the full softmax, and `advice`
puts that in words. `finite.check_finite` says where a NaN arose, with the help of `faults`.
"""
