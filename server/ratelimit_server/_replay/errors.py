"""What can go wrong with a log."""


class ReplayError(Exception):
    """The replay cannot go on. The message says why, and what to do."""


class UnreadableError(ValueError):
    """One line cannot be used, for the reason given. The others still can."""
