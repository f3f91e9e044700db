"""Reads the files of formats 1 and 2, those of 0.1.0 and 0.2.0, into today's classes.

Files find a class by its registered name, and those have not changed. A config key that a file
lacks has a default in the class. What needs more than that is here, and registers itself in
`base/upgrades.py`.
"""

from sampled_seq_loss.saved import heads, trainers

__all__ = ["heads", "trainers"]
