"""The parts of `recommend.py`: its files, what it holds out of them, and its network."""
