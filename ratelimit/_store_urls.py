"""Opens the store that a URL names. Each store's driver is imported only when it is used."""

from typing import Any, Final

from ratelimit._stores import Store

SQLITE_SCHEME: Final = "sqlite:///"


def open_url(url: str, **options: Any) -> Store:
    scheme = url.partition(":")[0].lower() if isinstance(url, str) else ""
    if scheme.startswith(("sqlite", "postgres")):
        from ratelimit.sql import PostgresStore, SQLiteStore

        return (SQLiteStore if scheme.startswith("sqlite") else PostgresStore)(url, **options)
    from ratelimit.redis import RedisStore

    return RedisStore(url, **options)
