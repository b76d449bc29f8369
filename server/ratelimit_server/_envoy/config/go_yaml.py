"""Reads YAML values as envoyproxy/ratelimit's parser does, which is not always as ours would."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Final

import yaml

from ratelimit._base import ConfigError, quoted
from ratelimit._config import Value

_TRUE: Final = re.compile(r"y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON")
_FALSE: Final = re.compile(r"n|N|no|No|NO|false|False|FALSE|off|Off|OFF")
_INTEGER: Final = re.compile(
    r"[-+]?(0[xX][0-9a-fA-F]{1,32}|0[bB][01]{1,64}|0[oO]?[0-7]{0,32}|[1-9][0-9]{0,32})"
)
_FLOAT: Final = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


class _Representer(yaml.representer.SafeRepresenter):
    def represent_data(self, data: Any) -> yaml.Node:
        if isinstance(data, str):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)


def from_json(source: str, data: Mapping[str, Any]) -> Value:
    """Wrap data that has types already. Its text counts as quoted, so that "no" and "5" stay text."""
    return Value(_Representer(sort_keys=False).represent_data(data), source)


def _typed(value: Value) -> bool | int | float | str | None:
    spelling: str = value.node.value
    if value.is_empty:
        return None
    if isinstance(value.node, yaml.ScalarNode) and value.node.style:  # Quoted.
        return spelling
    if _TRUE.fullmatch(spelling) or _FALSE.fullmatch(spelling):
        return bool(_TRUE.fullmatch(spelling))
    digits = spelling if spelling.startswith("_") else spelling.replace("_", "")
    if _INTEGER.fullmatch(digits):
        return int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)
    return float(digits) if _FLOAT.fullmatch(digits) and math.isfinite(float(digits)) else spelling


def text(value: Value | None) -> str:
    """Return the value exactly as it is spelt, or an empty string for null."""
    if value is None or value.is_empty:
        return ""
    if not value.is_scalar:
        raise value.error("expected one value, not a list or keys; put quotes around text with [ or {")
    return str(value.node.value)


def flag(value: Value | None) -> bool:
    if value is None or value.is_empty:
        return False
    spelling = text(value)
    if not isinstance(typed := _typed(value), bool):
        raise value.error(f"{quoted(spelling)} is not a switch; write true or false, without quotes")
    return typed


def uint32(value: Value | None) -> int:
    if value is None or value.is_empty:
        return 0
    spelling = text(value)
    if type(typed := _typed(value)) is not int or not 0 <= typed < 2**32:
        raise value.error(f"{quoted(spelling)} is not a count; write 0 to 4294967295, without quotes")
    return typed


def layers(mapping: Value, name: str) -> list[Value]:
    """The mappings that make up one key's value. Each adds to those before it, and a null clears them."""
    found: list[Value] = []
    for value in mapping.occurrences(name):
        found = [*found, value] if isinstance(value.node, yaml.MappingNode) else []
    return found


def plain_data(value: Value, on_repeat: Callable[[ConfigError], None]) -> Any:
    """Return the value as the plain data that JSON would hold."""
    if value.is_scalar:
        return _typed(value)
    if isinstance(value.node, yaml.SequenceNode):
        return [plain_data(item, on_repeat) for item in value.items()]
    return {name: plain_data(inner, on_repeat) for name, inner in value.entries(on_repeat).items()}
