"""Puts a caller's text into a message."""

import re
from urllib.parse import quote, unquote

SHARED_TEXT = "(shared)"
"""Stands where a key would, for a limiter's shared state."""

_MAX_QUOTED = 60
_ESCAPED = "escaped:"
# These would be lost in a shell's quotes or a table, or be taken for an option or for something else.
_NOT_TYPED_BACK = re.compile(rf"""['\\]|  | $|^(?:[- ]|{_ESCAPED}|{re.escape(SHARED_TEXT)}$)""")


def quoted(text: str) -> str:
    """Quote a caller's text for a message, as one short line and without any password of a URL."""
    scheme, separator, _ = text.partition("://")
    shown = (scheme + separator)[:_MAX_QUOTED]
    return repr(shown if shown == text else shown + "...")


def key_text(key: str) -> str:
    """A key as it can be shown on one line and typed back. Most keys stay as they are."""
    if key.isprintable() and not _NOT_TYPED_BACK.search(key):
        return key
    return _ESCAPED + quote(key, safe="/:@,=+", errors="surrogatepass")


def key_from_text(text: str) -> str | None:
    """The reverse of `key_text`, or None for the shared state. Any other text is a key as it stands."""
    if text == SHARED_TEXT:
        return None
    key = unquote(text.removeprefix(_ESCAPED))
    return key if key_text(key) == text else text
