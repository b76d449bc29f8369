"""Why the server will not run. Each message is written to be shown to an operator as it is."""

_MAX_QUOTED = 60


class ConfigError(Exception):
    """A mistake in a file, a flag or a variable. The message says where it is and how to fix it."""


class StartError(Exception):
    """The settings are sound, but the server could not start with them, as on a taken port."""


def quoted(text: str) -> str:
    """Someone's text, fit for a message: one short line, without the part of a URL that holds a password."""
    scheme, separator, _ = text.partition("://")
    shown = (scheme + separator)[:_MAX_QUOTED]
    return repr(shown if shown == text else shown + "...")
