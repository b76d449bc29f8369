"""YAML whose values keep their spelling and their line, so that a mistake can be pointed at.

The file is composed into nodes and never constructed: `no`, `404` and `12:30` stay the text that was
typed, and the reader of each key decides what the text means.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml

from ratelimit._base import ConfigError, problem_of, quoted

MAX_FILE_BYTES = 4 * 1024 * 1024
MAX_DEPTH = 64
MAX_VALUES = 500_000
"""Keys and values in a file, where an alias counts as all that it stands for."""

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {None, "!", *(_TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq"))}
_RESOLVE: Callable[..., str] = yaml.resolver.Resolver().resolve
# The parser refuses a tab on an otherwise blank line, which is a mistake that nobody can see.
_BLANK_LINE = re.compile(rb"^[ \t]+(?=\r?$)", re.MULTILINE)

_T = TypeVar("_T")


class _Representer(yaml.representer.SafeRepresenter):
    def represent_data(self, data: Any) -> yaml.Node:
        return self.represent_dict(data) if isinstance(data, Mapping) else super().represent_data(data)


def _refuse(mistake: ConfigError) -> None:
    raise mistake


@dataclass(frozen=True)
class Value:
    """A piece of configuration, with the place that it came from."""

    node: yaml.Node
    source: str
    """The file, flag or variable."""
    line: int | None = None
    path: str = ""
    """The keys that lead here, such as `limiters.api.burst`."""

    @classmethod
    def from_text(cls, source: str, text: str) -> Value:
        """Wrap the text of a flag or a variable, so that it is checked like a value from a file."""
        return cls(yaml.ScalarNode(_TAG + "str", text), source)

    @classmethod
    def from_data(cls, source: str, data: Mapping[str, Any]) -> Value:
        """Wrap Python data, so that it is checked like a value from a file."""
        try:
            return cls(_Representer(sort_keys=False).represent_data(data), source)
        except yaml.representer.RepresenterError as error:
            kind = type(error.args[-1]).__name__
            raise ConfigError(
                f"{source}: holds a {kind}; use only text, numbers, lists and mappings"
            ) from None

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode)

    @property
    def is_empty(self) -> bool:
        return self.is_scalar and self.node.tag == _TAG + "null"

    def error(self, problem: str) -> ConfigError:
        place = self.source if self.line is None else f"{self.source}:{self.line}"
        return ConfigError(": ".join(part for part in (place, self.path, problem) if part))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report a ValueError, such as one of the library's, as a mistake in this value."""
        try:
            yield
        except ValueError as error:
            raise self.error(problem_of(error)) from None

    def text(self) -> str:
        if not self.is_scalar:
            raise self.error("expected one value, not a list or keys; put quotes around text with [ or {")
        text: str = self.node.value.strip()
        if self.is_empty or not text:
            raise self.error("the value is missing; give one, or leave the setting out")
        return text

    def parsed(self, parse: Callable[[str], _T]) -> _T:
        with self.blamed():
            return parse(self.text())

    def choice(self, choices: Collection[str]) -> str:
        """One of `choices`, in any letter case, with hyphens or spaces for underscores."""
        text = self.text()
        chosen = re.sub(r"[\s-]+", "_", text.lower())
        if chosen not in choices:
            raise self.error(f"unknown value {quoted(text)}; {suggestion(chosen, choices)}")
        return chosen

    def entries(self, on_repeat: Callable[[ConfigError], None] = _refuse) -> dict[str, Value]:
        """A mapping with keys of the writer's choosing. Its own keys beat those merged in with `<<`."""
        if self.is_empty:
            return {}
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error("expected `key: value` lines, with a space after each colon and no leading `-`")
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key_node, node in self.node.value:
            key = self._inner(key_node, self.path)
            if not key.is_scalar:
                raise key.error("a key must be text; put quotes around text with [ or {")
            if key_node.tag == _TAG + "merge":
                for base in self._bases(node):
                    merged = base.entries(on_repeat) | merged
                continue
            name: str = key_node.value
            if name in own:
                on_repeat(key.error(f"{quoted(name)} is repeated (first on line {own[name].line}); keep one"))
            own[name] = self._entry(key_node, node)
        return merged | own

    def occurrences(self, name: str) -> list[Value]:
        """Return every value that the mapping gives this key.

        The last one wins, and is the one in `entries`.
        """
        merged: list[Value] = []
        own = []
        for key_node, node in self.node.value if isinstance(self.node, yaml.MappingNode) else ():
            if key_node.tag == _TAG + "merge":
                for base in self._bases(node):
                    merged = base.occurrences(name) + merged
            elif key_node.value == name:
                own.append(self._entry(key_node, node))
        return merged + own

    def _bases(self, node: yaml.Node) -> list[Value]:
        """Return the mappings that `<<` merges in. Earlier ones override later ones."""
        return [
            self._inner(base, self.path)
            for base in (node.value if isinstance(node, yaml.SequenceNode) else [node])
        ]

    def _entry(self, key_node: yaml.Node, node: yaml.Node) -> Value:
        name: str = key_node.value
        step = name if re.fullmatch(r"[\w-]{1,60}", name) else quoted(name)
        # A value is reported at its key: a nested mapping starts lower, and an alias's node elsewhere.
        return Value(node, self.source, _line_of(key_node), f"{self.path}.{step}" if self.path else step)

    def path_on_disk(self) -> Path:
        """A relative path starts at its file's folder.

        Links stay unresolved, as they may be swapped.
        """
        return self.beside(self.text())

    def beside(self, path: str) -> Path:
        return Path(path) if self.line is None else Path(self.source).parent / path

    def items(self) -> list[Value]:
        if self.is_empty:
            return []
        if not isinstance(self.node, yaml.SequenceNode):
            raise self.error("expected a list; start each item with `- `, or write them inside [ ]")
        return [self._inner(node, self.path) for node in self.node.value]

    def at_line_one(self) -> Value:
        """Point at the first line, for a mistake in a file that may have no value at all."""
        return replace(self, line=self.line or 1)

    def fields(self, known: Collection[str]) -> dict[str, Value]:
        """A mapping that may hold only the keys `known`."""
        fields = self.entries()
        for name, value in fields.items():
            if name in known:
                continue
            if value.is_empty and name[:1].isdigit():
                raise value.error("inside { }, a comma ends a value; write numbers such as 1000 or 0.5")
            raise value.error(f"unknown key; {suggestion(name.lower(), known)}")
        return fields

    def _inner(self, node: yaml.Node, path: str) -> Value:
        return Value(node, self.source, _line_of(node), path)


def _line_of(node: yaml.Node) -> int | None:
    """Return the node's line, or None if it did not come from a file."""
    return node.start_mark.line + 1 if node.start_mark else None


Reader = Callable[[Value], Any]


def parsed_by(parse: Callable[[str], object]) -> Reader:
    return lambda value: value.parsed(parse)


def one_of(*choices: str) -> Reader:
    return lambda value: value.choice(choices)


def read_switch(value: Value) -> bool:
    return value.choice(("true", "false", "yes", "no", "on", "off")) in ("true", "yes", "on")


def read_fields(fields: Mapping[str, Value], readers: Mapping[str, Reader]) -> dict[str, Any]:
    return {key: readers[key](value) for key, value in fields.items()}


def read_yaml(path: Path, on_later_document: Callable[[ConfigError], None] = _refuse) -> Value:
    """The file's first document. The parser takes UTF-8, and UTF-16 with a byte order mark."""
    documents = _documents(path)
    first = next(documents, Value(yaml.ScalarNode(_TAG + "null", ""), str(path)))
    try:
        for later in documents:
            if not later.is_empty:
                raise later.error("a second document starts here; remove the `---` above it")
    except ConfigError as slip:
        on_later_document(slip)
    return first


def _documents(path: Path) -> Iterator[Value]:
    data = _BLANK_LINE.sub(b"", _read_bytes(path))
    try:
        for node in _compose(path, data):
            yield Value(node, str(path), node.start_mark.line + 1)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}:{_explain(error)}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{path}:{line}: not readable text ({error.reason}); save it as UTF-8") from None


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the file: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: the file is too large; keep it within {MAX_FILE_BYTES:,} bytes")
    return data


@dataclass
class _Extent:
    """A node, and how much it comes to with its aliases written out."""

    node: yaml.Node
    values: int = 1
    depth: int = 0


def _compose(path: Path, data: bytes) -> Iterator[yaml.Node]:
    """Compose each document. PyYAML's own composer has no size limits, and refuses a redefined anchor."""

    def refusal(event: yaml.Event, problem: str) -> ConfigError:
        return ConfigError(f"{path}:{event.start_mark.line + 1 if event.start_mark else 1}: {problem}")

    anchors: dict[str | None, _Extent] = {}
    unclosed: list[tuple[str | None, _Extent]] = []
    total = 0
    for event in yaml.parse(data, yaml.CSafeLoader):
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise refusal(event, f"*{event.anchor} needs a complete &{event.anchor} above it")
            anchor, extent = None, anchors[event.anchor]
            total += extent.values
        elif isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent):
            if event.tag not in _PLAIN_TAGS:
                raise refusal(event, "tags are not supported; remove it, or quote text that starts with !")
            anchor, extent = event.anchor, _Extent(_node(event))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, extent = unclosed.pop()
            if isinstance(node := extent.node, yaml.MappingNode):
                node.value = list(zip(node.value[::2], node.value[1::2], strict=True))
        else:
            continue

        if total > MAX_VALUES:
            raise refusal(event, f"over {MAX_VALUES:,} values, counting what aliases stand for; use fewer")
        if len(unclosed) + extent.depth > MAX_DEPTH:
            raise refusal(event, f"nested over {MAX_DEPTH} levels deep; flatten it")
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((anchor, extent))
            continue
        anchors[anchor] = extent
        if not unclosed:
            yield extent.node
            continue
        _, parent = unclosed[-1]
        parent.node.value.append(extent.node)
        parent.values += extent.values
        parent.depth = max(parent.depth, extent.depth + 1)


def _node(event: yaml.ScalarEvent | yaml.CollectionStartEvent) -> yaml.Node:
    mark: Any = event.start_mark  # The stubs leave the C parser's marks out of nodes.
    if isinstance(event, yaml.ScalarEvent):
        tag = event.tag or _RESOLVE(yaml.ScalarNode, event.value, event.implicit)
        # A tag outranks quotes: `!!str 5` is as good as quoted, and `!!int '5'` as good as plain.
        style = event.style if event.tag in (None, "!") else '"' if event.tag == _TAG + "str" else None
        return yaml.ScalarNode(tag, event.value, mark, style=style)
    if isinstance(event, yaml.MappingStartEvent):
        return yaml.MappingNode(_TAG + "map", [], mark)
    return yaml.SequenceNode(_TAG + "seq", [], mark)


def _explain(error: yaml.MarkedYAMLError) -> str:
    """The line and the problem, without the parser's excerpt of the file, which could show a password."""
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    return (
        f"{line}: not valid YAML: {error.problem}{context}; indent with spaces and not tabs, put a plain "
        "space after each colon, close each bracket, and put quotes around a value that starts with a symbol"
    )


def suggestion(text: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(text, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(known)}"
