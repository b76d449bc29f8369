"""Which keys someone may mean by a text."""

import re
from ipaddress import IPv6Address, IPv6Network
from typing import Final
from urllib.parse import unquote

from ratelimit._base import key_from_text
from ratelimit._core import SEPARATOR, build_key, check_key, credential_digest, is_credential

_HEADER_LINE: Final = re.compile(r"([\w-]+): +(.+)", re.ASCII)
_USUAL_HEADERS: Final = "x-api-key", "authorization"
"""A combined key does not show its header's name, so these are tried."""


class Search:
    def __init__(self, text: str) -> None:
        key = key_from_text(text)
        built = _built_from(key) if key else []
        self._values = (key, f"Bearer {key}") if key else ()
        """What a header may have held."""
        built += (build_key(name, value) for name in _USUAL_HEADERS for value in self._values)
        self.whole_keys = [check_key(key) if key else "", *built]
        """What the text names, if it is more than a part. The shared state is the empty key."""
        # A part that was copied from an escaped key is still percent-encoded.
        parts = [self.whole_keys[0] or text, unquote(text), *map(_in_combination, self.whole_keys)]
        patterns = [re.escape(part.casefold()) for part in parts if part and part not in built]
        # Not in the middle of a word, or `::/64` would be found at the end of every other network.
        patterns += (rf"(?<!\w){re.escape(one.casefold())}" for one in built)
        self._pattern = re.compile("|".join(dict.fromkeys(patterns if key else [*patterns, r"\A\Z"])))

    def finds(self, key: str) -> bool:
        return self._pattern.search(key.casefold()) is not None or any(
            credential_digest(name, value) in key
            for name in filter(is_credential, key.split(SEPARATOR)[:-1])
            for value in self._values
        )


def typed_key(text: str) -> str | None:
    """`key_from_text`, which also takes a credential as its header's line, such as `X-API-Key: VALUE`."""
    header = _HEADER_LINE.fullmatch(text)
    key = _built_from(text)[0] if header and is_credential(header[1]) else key_from_text(text)
    return check_key(key) if key and SEPARATOR in key else key  # A command prints it, so it is sealed here.


def _built_from(text: str) -> list[str]:
    """The key that the middleware and sites make of a header or an IPv6 address, which lacks that text."""
    if header := _HEADER_LINE.fullmatch(text):
        return [build_key(header[1].lower(), header[2])]
    try:
        address = IPv6Address(text)
    except ValueError:
        return []
    return [str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False))]


def _in_combination(key: str) -> str:
    """A key that has parts of its own, as a header's has, is only a digest within a longer one."""
    return build_key(key) if SEPARATOR in key else key
