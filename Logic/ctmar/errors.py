"""The errors that users are meant to read."""


class MarError(ValueError):
    """The input or a setting cannot be used. The message is one line: the cause, then what to do."""
