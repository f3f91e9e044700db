"""The parts of `translate.py`: its text, its two networks, and the search."""
