"""Which keys someone may mean by a text."""

import re
from ipaddress import IPv6Address, IPv6Network
from typing import Final
from urllib.parse import unquote

from ratelimit._base import key_from_text
from ratelimit._core import build_key

_HEADER_LINE: Final = re.compile(r"([\w-]+): +(.+)", re.ASCII)
_USUAL_HEADER: Final = "x-api-key"


class Search:
    def __init__(self, text: str) -> None:
        key = key_from_text(text)
        built = _built_from(key) if key else []
        self.whole_keys = [key or "", *built]
        """What the text names, if it is more than a part. The shared state is the empty key."""
        # A part that was copied from an escaped key is still percent-encoded.
        patterns = [re.escape(part.casefold()) for part in (key or text, unquote(text))]
        # Not in the middle of a word, or `::/64` would be found at the end of every other network.
        patterns += (rf"(?<!\w){re.escape(one.casefold())}" for one in built)
        if key:
            patterns += (
                re.escape(_in_combination(one).casefold())
                for one in (key, *built, build_key(_USUAL_HEADER, key))
                if _in_combination(one) != one
            )
        else:
            patterns.append(r"\A\Z")
        self._pattern = re.compile("|".join(dict.fromkeys(patterns)))

    def finds(self, key: str) -> bool:
        return self._pattern.search(key.casefold()) is not None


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
    return build_key(key, "-").rpartition("\x1f")[0] or key
