"""The one exception that stands for a user's mistake."""


class UsageError(ValueError):
    """Bad input. The message names the file, row or setting, and is shown without a traceback."""
