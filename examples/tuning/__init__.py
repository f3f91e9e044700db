"""The parts of `fine_tune.py`: its `corpus` as the model's own ids, and the `training`."""
