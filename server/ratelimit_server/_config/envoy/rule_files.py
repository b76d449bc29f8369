"""Loads envoyproxy/ratelimit's rule files. It accepts what that service does, and warns of clear mistakes."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import yaml

from ratelimit._base import ConfigError, quoted
from ratelimit._config import MAX_FILE_BYTES, Value, read_yaml, suggestion
from ratelimit_server._config.envoy.go_yaml import flag, layers, plain_data, text, uint32
from ratelimit_server._config.envoy.rules import UNITS, DescriptorRule, Level, RateLimit

_FLAGS: Final = "shadow_mode", "quota_mode", "share_threshold", "detailed_metric", "value_to_metric"
_LIMITER_FLAGS: Final = "refunds", "debt"
_FILE_KEYS: Final = "domain", "descriptors"
_LIMIT_KEYS: Final = "unit", "requests_per_unit", "unlimited", "name", "replaces"
_RULE_KEYS: Final = "key", "value", "descriptors", "rate_limit", "metadata", *_FLAGS
# That service ignores a known key at the wrong level, so files that work there may have such keys.
_ITS_KEYS: Final = frozenset({*_FILE_KEYS, *_LIMIT_KEYS, *_RULE_KEYS})

_UNIT_BY_NAME: Final = {unit.name: unit for unit in UNITS}
_NOTE: Final = re.compile(r"(?i:readme.*|.*\.(md|txt|rst))(?<!\.yaml)(?<!\.yml)")
_BACKUP: Final = re.compile(r"#.*#|.*(~|\.(bak|old|orig|rej|sw[po]))", re.IGNORECASE)
_DOMAIN_LINE: Final = re.compile(r"^domain:[ \t]*(\S*)", re.MULTILINE)


@dataclass(frozen=True)
class RuleFiles:
    domains: dict[str, Level]
    warnings: list[str]
    neighbours: list[Path]
    """The files beside the directory that were loaded."""


def load_rules(
    path: Path,
    limiters: Collection[str],
    *,
    merge_domains: bool = False,
    ignore_dot_files: bool = True,
    with_neighbours: bool = False,
) -> RuleFiles:
    """Load a file or a directory, all or nothing. `limiters` are the names that a rule may use."""
    reader = _Reader(limiters)
    siblings: dict[str, list[Value]] = {}
    homes: dict[str, Path] = {}
    files = _rule_files(path, ignore_dot_files, merge_domains, reader.warnings) if path.is_dir() else [path]
    neighbours = _neighbours(path, files, ignore_dot_files, reader.warnings) if with_neighbours else []
    for file in files + neighbours:
        top = read_yaml(file, on_later_document=reader.warn)
        fields = reader.fields(top, _FILE_KEYS)
        if not (domain := text(fields.get("domain"))):
            raise fields.get("domain", top.at_line_one()).error("the domain is missing; add `domain: NAME`")
        if homes.setdefault(domain, file) != file and not merge_domains:
            raise fields["domain"].error(f"{quoted(domain)} is in {homes[domain]} too; keep it in one file")
        siblings.setdefault(domain, []).extend(_items(fields.get("descriptors")))
    domains = {}
    for domain, rules in siblings.items():
        domains[domain] = reader.level(rules)
        reader.end_domain()
    return RuleFiles(domains, list(dict.fromkeys(reader.warnings)), neighbours)


def _rule_files(directory: Path, ignore_dot_files: bool, merging: bool, warnings: list[str]) -> list[Path]:
    """A file named like a note or a backup counts too, if it has a domain that it may add to."""
    files = list(_files(directory, ignore_dot_files, warnings))
    backups = [file for file in files if _BACKUP.fullmatch(file.name)]
    notes = [file for file in files if _NOTE.fullmatch(file.name) and file not in backups]
    strays = notes + backups  # The order keeps a backup from taking a domain away from its original.
    taken = {_domain(file) for file in files if file not in strays} if strays else set()
    for file in strays:
        if (domain := _domain(file)) and (domain not in taken or (merging and file in notes)):
            taken.add(domain)
            warnings.append(f"{file}:1: named like a note or a backup, but loaded, as it has a domain")
        else:
            warnings.append(f"{file}:1: skipped, because it looks like a note or a backup")
            files.remove(file)
    return files


def _neighbours(
    directory: Path, files: list[Path], ignore_dot_files: bool, warnings: list[str]
) -> list[Path]:
    """That service picks files by the prefix `config.`, so it loads `config.yaml` beside `config/` too."""
    found: list[Path] = []
    for path in sorted(directory.parent.glob(f"{glob.escape(directory.name)}.*")):
        found += _files(path, ignore_dot_files, warnings) if path.is_dir() else [path]
    taken, loaded = set(map(_domain, files)) if found else set(), []
    for file in found:
        if not (domain := _domain(file)):
            continue
        if domain in taken:
            warnings.append(f"{file}:1: skipped, because another file has its domain")
        else:
            taken.add(domain)
            loaded.append(file)
            warnings.append(f"{file}:1: loaded, though it lies beside {directory}; move it inside")
    return loaded


def _domain(file: Path) -> str:
    """Return the file's domain, or "" if it is no rule file.

    A faulty one has a domain, so it gets refused.
    """
    with suppress(ConfigError):
        return text(read_yaml(file, lambda _: None).entries(lambda _: None).get("domain"))
    with suppress(OSError), file.open(encoding="utf-8-sig", errors="replace") as stream:
        # What follows a Markdown fence is an example.
        if line := _DOMAIN_LINE.search(stream.read(MAX_FILE_BYTES).partition("```")[0]):
            return line[1].strip("'\"") or file.name
    return ""


def _files(directory: Path, ignore_dot_files: bool, warnings: list[str]) -> Iterator[Path]:
    def unlisted(error: OSError) -> None:
        if Path(error.filename) == directory:
            raise ConfigError(f"{directory}: cannot read the directory: {error.strerror}")
        warnings.append(f"{error.filename}: skipped, because it cannot be read")

    # A ConfigMap keeps its real files in a "..TIMESTAMP" directory, and links to them from the top.
    hidden = "." if ignore_dot_files else ".."
    for parent, directories, names in os.walk(directory, onerror=unlisted):
        directories[:] = sorted(name for name in directories if not name.startswith(hidden))
        for file in (Path(parent, name) for name in sorted(names) if not name.startswith(hidden)):
            if not (file.is_file() and os.access(file, os.R_OK)):
                warnings.append(f"{file}: skipped, because it cannot be read")
            else:
                yield file


def _items(value: Value | None) -> list[Value]:
    return value.items() if value else []


@dataclass
class _Reader:
    limiters: Collection[str]
    warnings: list[str] = field(default_factory=list)
    _names: set[str] = field(default_factory=set)
    _replaced: dict[str, Value] = field(default_factory=dict)

    def warn(self, slip: ConfigError) -> None:
        self.warnings.append(str(slip))

    def fields(self, value: Value, known: Collection[str]) -> dict[str, Value]:
        fields = value.entries(on_repeat=self.warn)
        for name, inner in fields.items():
            if name not in known and name in ("limiter", *_LIMITER_FLAGS):
                raise inner.error("belongs on a rule, beside its `key`; check its indentation")
            if name not in known and name not in _ITS_KEYS:
                raise inner.error(f"unknown key; {suggestion(name.lower(), known)}")
            if name not in known:
                self.warn(inner.error("has no effect at this level; check its indentation"))
                self._check_keys_below(name, inner)
        return fields

    def _check_keys_below(self, name: str, value: Value) -> None:
        """That service refuses an unknown key even where a known one would have no effect."""
        if name == "metadata" or value.is_scalar:
            return
        if isinstance(value.node, yaml.SequenceNode):
            for item in value.items():
                self._check_keys_below(name, item)
        else:
            for key, inner in self.fields(value, sorted(_ITS_KEYS)).items():
                self._check_keys_below(key, inner)

    def end_domain(self) -> None:
        for name in sorted(self._replaced.keys() - self._names):
            self.warn(self._replaced[name].error(f"no limit of this domain is named {quoted(name)}"))
        self._names, self._replaced = set(), {}

    def level(self, values: list[Value]) -> Level:
        rules: dict[tuple[str, str], DescriptorRule] = {}
        for value in values:
            rule = self._rule(value)
            if rules.setdefault((rule.key, rule.value), rule) is not rule:
                raise value.error("an earlier rule at this level has the same key and value; keep one")
        return Level(list(rules.values()))

    def _rule(self, value: Value) -> DescriptorRule:
        fields = self.fields(value, (*_RULE_KEYS, "limiter", *_LIMITER_FLAGS))
        key, pattern = text(fields.get("key")), text(fields.get("value"))
        if not key:
            raise value.error("the rule has no key; add `key: NAME`")
        flags = {name: flag(fields.get(name)) for name in (*_FLAGS, *_LIMITER_FLAGS)}
        if flags["share_threshold"] and "*" not in key + pattern:
            raise fields["share_threshold"].error("needs a value with a * on the same rule")
        for name in ("rate_limit", "metadata"):
            if name in fields:
                fields[name].entries(on_repeat=self.warn)  # This raises unless it is a mapping.
        rate_limit = self._rate_limit(limits) if (limits := layers(value, "rate_limit")) else None
        metadata: dict[str, object] = {}
        for layer in layers(value, "metadata"):
            metadata |= plain_data(layer, self.warn)
        return DescriptorRule(
            key,
            pattern,
            rate_limit,
            self._limiter(fields, rate_limit),
            metadata=metadata,
            children=self.level(_items(fields.get("descriptors"))),
            **flags,
        )

    def _limiter(self, fields: dict[str, Value], rate_limit: RateLimit | None) -> str | None:
        if (value := fields.get("limiter")) is None:
            for name in fields.keys() & _LIMITER_FLAGS:
                raise fields[name].error("applies only beside `limiter: NAME`; add that, or remove this key")
            return None
        if rate_limit:
            raise value.error("a rule has either `limiter` or `rate_limit`; remove one")
        if (name := value.text()) not in self.limiters:
            hint = suggestion(name, self.limiters) if self.limiters else "define it in the main configuration"
            raise value.error(f"no rate limiter is named {quoted(name)}; {hint}")
        self._names.add(name)
        return name

    def _rate_limit(self, values: list[Value]) -> RateLimit:
        fields: dict[str, Value] = {}
        for value in values:
            own = self.fields(value, _LIMIT_KEYS)
            fields |= own
            if flag(fields.get("unlimited")) and "unit" in fields:  # They contradict, so the later one wins.
                fields = own
        name, unit = text(fields.get("name")), _UNIT_BY_NAME.get(text(fields.get("unit")).lower())
        if (unlimited := flag(fields.get("unlimited"))) and unit:
            raise fields["unit"].error("an unlimited rule has no unit; remove one of the two")
        if not (unlimited or unit):
            raise fields.get("unit", value).error(f"the unit must be one of: {', '.join(_UNIT_BY_NAME)}")
        count = fields.get("requests_per_unit")
        if unit and (count is None or count.is_empty):
            self.warn(value.error("has no requests_per_unit, so it denies every request"))
        replaces = []
        for item in _items(fields.get("replaces")):
            other = text(self.fields(item, ["name"]).get("name"))
            if not other or other == name:
                raise item.error("must name another limit, as in `- name: OTHER`")
            replaces.append(other)
            self._replaced[other] = item
        self._names.add(name)
        return RateLimit(uint32(count), unit, name, tuple(replaces))
