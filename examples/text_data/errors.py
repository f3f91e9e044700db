"""The error that the examples show to their user."""


class InputError(Exception):
    """A fault in the user's files or flags, to be shown without a traceback."""
