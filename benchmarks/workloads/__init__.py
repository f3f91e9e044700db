"""What several benchmarks run on TensorFlow.

`inputs` makes a padded batch and an output table, `losses` has our loss and its baselines, and
`traced` turns them into steps to time.
"""
