"""Where a server keeps its memory store by default, and what happens if it cannot."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Final

import platformdirs

from ratelimit._base import SECOND, StoreError, quoted
from ratelimit._core import Rule
from ratelimit._stores import Store
from ratelimit_server._config.settings import Settings
from ratelimit_server._envoy.config.rules import Level

_DAY: Final = 86_400 * SECOND
_MOST_NAMED: Final = 5


def default_snapshot(config: Path | None, address: str) -> str | None:
    """Return the file's name. A server on any free port has no address by which a successor could find it."""
    if address.endswith(":0") and not address.startswith("unix:"):
        return None
    # Links are not followed, because a deployment may point one at each new version of the file.
    path = config and os.path.normpath(config.absolute())
    identity = hashlib.sha256(ascii((path, address)).encode()).hexdigest()[:8]
    name = re.sub(r"[^\w.]+", "-", f"{config.stem if config else 'limits'}-{address}", flags=re.ASCII)
    return f"{name[:100]}-{identity}.db"


def _state_directory() -> Path:
    # For a user with no home, platformdirs raises, or in its older releases returns a relative path.
    with suppress(RuntimeError):
        if (directory := platformdirs.user_state_path("ratelimit", appauthor=False)).is_absolute():
            directory.mkdir(0o700, parents=True, exist_ok=True)
            return directory
    raise OSError("this user has no home directory, and XDG_STATE_HOME is not set")


def open_kept(settings: Settings) -> tuple[Settings, Store]:
    """Open the store, and return it with the settings that name its snapshot."""
    if not settings.default_snapshot:
        return settings, settings.open_store()
    from ratelimit._stores.memory.snapshot_file import UnwritableError

    try:
        kept = replace(settings, snapshot=_state_directory() / settings.default_snapshot)
        return kept, kept.open_store()
    except (OSError, UnwritableError) as error:
        if names := _long_limits(settings):
            raise StoreError(
                f"a restart would forget what was used of limits of a day or more ({names}), since no "
                f"snapshot can be kept: {error}. Name a file that can be written with --snapshot FILE, or a "
                "shared store with --store URL, or accept the loss with --snapshot off"
            ) from None
        logging.getLogger("ratelimit").warning(
            "a restart will forget counts, blocks and overrides: %s", error
        )
        return settings, settings.open_store()


def _long_limits(settings: Settings) -> str:
    names = [
        quoted(name)
        for name, limiter in settings.limiters.items()
        if any(_is_long(one.rule) for one in (limiter, *limiter.tiers.values()))
    ]
    domains = settings.envoy.domains if settings.envoy else {}
    names += [f"Envoy domain {quoted(name)}" for name, level in domains.items() if _has_long_rule(level)]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _is_long(rule: Rule) -> bool:
    """A fraction such as 33.33/hour is held as 3333 in 100 hours, so a period counts only in whole days."""
    return rule.refill_time >= _DAY or (rule.period > 0 and rule.period % _DAY == 0)


def _has_long_rule(level: Level) -> bool:
    return any(
        (rule.rate_limit and (unit := rule.rate_limit.unit) and unit.seconds * SECOND >= _DAY)
        or _has_long_rule(rule.children)
        for rule in level.rules
    )
