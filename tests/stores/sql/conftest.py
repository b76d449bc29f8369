import sqlite3
import subprocess
import sys
import textwrap
from contextlib import ExitStack, closing

import pytest

from ratelimit import EmbeddedClient
from tests.support.backends import sql_store
from tests.support.rules import unique_name
from tests.support.stores import Stores

_PREAMBLE = """
import os, sys
from ratelimit import *
from ratelimit.sql import *
url, prefix = sys.argv[1:]
errors = []
kind = SQLiteStore if url.startswith("sqlite") else PostgresStore
store = kind(url, prefix=prefix, timeout=20, on_error=errors.append)
def bucket(size, name="api", **options):
    return KeyedTokenBucket(1, size, per=3000, store=store, name=name, **{"fail": "closed", **options})
"""


class Place(Stores):
    """An empty database, and the stores, clients and processes that one test opens on it."""

    def __init__(self, url, loop, clock, prefix):
        super().__init__(loop, clock, prefix)
        self.url, self.prefix, self.stack = url, prefix, ExitStack()

    def open(self, url=None, **options):
        self._opened.append(sql_store(url or self.url, **{**self._options, **options}))
        return self._opened[-1]

    def client(self, limiters, **options):
        return self.stack.enter_context(EmbeddedClient({"limiters": limiters}, store=self.open(**options)))

    def spawn(self, code, url=None):
        """A process that runs `code` after the preamble, on the real clock."""
        command = [sys.executable, "-c", _PREAMBLE + textwrap.dedent(code), url or self.url, self.prefix]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def together(self, codes, url=None):
        """Start each code at the same moment in a process of its own, and return what each printed."""
        processes = [self.spawn("print(flush=True); input()\n" + textwrap.dedent(c), url) for c in codes]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
        outputs = [process.communicate(timeout=60)[0].strip() for process in processes]
        assert [process.returncode for process in processes] == [0] * len(processes)
        return outputs

    def count(self, rows):
        return self.query(f"SELECT count(*) FROM {rows}")[0][0]

    def __exit__(self, *_):
        self.stack.close()
        super().__exit__()


class File(Place):
    def __init__(self, path, *more):
        super().__init__(f"sqlite:///{path}", *more)
        self.path = path

    def connect(self):
        return closing(sqlite3.connect(self.path, isolation_level=None))

    def query(self, sql):
        with self.connect() as connection:
            return connection.execute(sql).fetchall()

    def locked(self):
        """Hold up every decision until the result is closed."""
        stack = ExitStack()
        stack.enter_context(self.connect()).execute("BEGIN IMMEDIATE")
        return stack


class Schema(Place):
    """A schema is far quicker to make than a database."""

    def __init__(self, server, *more):
        self.server, self.name = server, unique_name()
        server.query(f"CREATE SCHEMA {self.name}")
        super().__init__(f"{server.url}?options=-csearch_path%3D{self.name}", *more)

    def connect(self):
        import psycopg

        return psycopg.connect(self.url, autocommit=True)

    def query(self, sql):
        return self.server.query(sql, self.url)

    def locked(self):
        stack = ExitStack()
        stack.enter_context(self.connect()).execute("BEGIN; LOCK ratelimit_states")
        return stack


@pytest.fixture
def file(tmp_path, loop, clock, prefix):
    with File(tmp_path / "limits.db", loop, clock, prefix) as place:
        yield place


@pytest.fixture
def schema(postgres, loop, clock, prefix):
    with Schema(postgres, loop, clock, prefix) as place:
        yield place


@pytest.fixture(params=["sqlite", "postgres"])
def place(request):
    return request.getfixturevalue("file" if request.param == "sqlite" else "schema")


@pytest.fixture
def eager_sweeps(monkeypatch):
    monkeypatch.setattr("ratelimit._stores.sql.database._SWEEP_INTERVAL", 0)
