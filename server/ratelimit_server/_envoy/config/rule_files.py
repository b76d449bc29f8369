"""Finds and loads envoyproxy/ratelimit's rule files."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from ratelimit._base import ConfigError
from ratelimit._config import MAX_FILE_BYTES, read_yaml
from ratelimit_server._envoy.config.go_yaml import text
from ratelimit_server._envoy.config.rule_reader import RuleReader
from ratelimit_server._envoy.config.rules import Level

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
    reader = RuleReader(limiters)
    files = _rule_files(path, ignore_dot_files, merge_domains, reader.warnings) if path.is_dir() else [path]
    neighbours = _neighbours(path, files, ignore_dot_files, reader.warnings) if with_neighbours else []
    documents = (read_yaml(file, on_later_document=reader.warn) for file in files + neighbours)
    domains = reader.domains(((top, ()) for top in documents), "file", merge=merge_domains)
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
