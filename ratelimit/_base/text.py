"""Puts a caller's text into a message."""

_MAX_QUOTED = 60


def quoted(text: str) -> str:
    """Someone's text, fit for a message: one short line, without the part of a URL that holds a password."""
    scheme, separator, _ = text.partition("://")
    shown = (scheme + separator)[:_MAX_QUOTED]
    return repr(shown if shown == text else shown + "...")
