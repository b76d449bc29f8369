"""Puts a caller's text into a message."""

_MAX_QUOTED = 60


def quoted(text: str) -> str:
    """Quote a caller's text for a message, as one short line and without any password of a URL."""
    scheme, separator, _ = text.partition("://")
    shown = (scheme + separator)[:_MAX_QUOTED]
    return repr(shown if shown == text else shown + "...")
