"""The URLs work wherever one of Redis does."""

import re
import sys
import urllib.request

import flask
import pytest

from ratelimit import ConfigError, EmbeddedClient
from ratelimit.integrations.flask import RouteLimits
from ratelimit_client import Client
from tests.support import server as servers
from tests.support.cli import assert_fails, run
from tests.support.polling import PATIENCE

API = {"limiters": {"api": "5/day"}, "store_timeout": "20s"}


def test_a_file_a_variable_and_a_client_reach_one_count_and_show_no_password(place, tmp_path, monkeypatch):
    url = place.url.replace("app@", "app:hunter2@")
    (config := tmp_path / "limits.yaml").write_text("limiters: {api: 5/day}\nstore_timeout: 20s\n")
    environment = servers.clean_environment() | {"RATELIMIT_STORE": url}
    monkeypatch.setattr(servers, "clean_environment", lambda: environment)
    with (
        servers.ServerProcess("--config", str(config), "--http-listen", "127.0.0.1:0") as server,
        Client(server.address, timeout=PATIENCE) as client,
    ):
        assert client.keyed("api").take("k").remaining == 4
        line = server.process.stdout.readline()
        address = re.match(r"listening on (\S+)", line)[1]
        with urllib.request.urlopen(f"http://{address}/metrics") as response:
            metrics = response.read().decode()
    assert "ratelimit_breaker_open{" in metrics
    assert "hunter2" not in metrics + server.output + server.errors
    config.write_text(f"{config.read_text()}store: {url}\n")
    with EmbeddedClient(config) as from_file, EmbeddedClient(API, store=url) as from_argument:
        assert [one.keyed("api").take("k").remaining for one in (from_file, from_argument)] == [3, 2]


def test_routes_share_a_count(place):
    code = """
        import flask
        from ratelimit.integrations.flask import RouteLimits
        app = flask.Flask("shop")
        app.add_url_rule("/", "home", RouteLimits(app, store=url).limit("3/day")(lambda: "ok"))
        print(*(app.test_client().get("/").status_code for _ in range(2)))
    """
    assert place.together([code]) + place.together([code]) == ["200 200", "200 429"]


def test_a_relative_path_starts_at_its_file_or_else_at_the_working_directory(tmp_path, monkeypatch):
    (folder := tmp_path / "etc").mkdir()
    (folder / "limits.yaml").write_text("limiters: {api: 5/day}\nstore: sqlite:///limits.db")
    monkeypatch.chdir(tmp_path)
    with (
        EmbeddedClient("etc/limits.yaml") as one,
        EmbeddedClient("etc/limits.yaml", store="sqlite:///other.db") as other,
    ):
        monkeypatch.chdir(folder)
        assert [client.keyed("api").take("k").remaining for client in (one, other)] == [4, 4]
    assert set(tmp_path.rglob("*.db")) == {folder / "limits.db", tmp_path / "other.db"}


@pytest.mark.parametrize(
    "url",
    [
        *(f"sqlite:{rest}" for rest in ("//limits.db", "///", "///:memory:", "///a.db?mode=ro", "limits.db")),
        "sqlite+aiosqlite:///limits.db",
        *(
            f"postgresql://app:{password}@127.0.0.1/app"
            for password in ("hunter2/x", "12/hunter2", "x@hunter2", "hunter2%zz")
        ),
        "postgresql://app:hunter2@127.0.0.1:port/app",
        "postgresql://app:hunter2@127.0.0.1/app?pool=3",
        "postgresql+psycopg://app:hunter2@127.0.0.1/app",
    ],
)
def test_a_bad_url_is_refused_at_once_without_its_password(url):
    with pytest.raises(ValueError, match=r"not a (SQLite file|Postgres URL); write") as from_routes:
        RouteLimits(flask.Flask("shop"), store=url)
    with pytest.raises(ConfigError, match="write") as from_client:
        EmbeddedClient(API, store=url)
    assert "hunter2" not in f"{from_routes.value} {from_client.value}"


def test_a_missing_folder_stops_a_server(tmp_path):
    (config := tmp_path / "limits.yaml").write_text("limiters: {api: 5/day}\nstore: sqlite:///no/limits.db")
    assert_fails(
        run("serve", "--config", str(config), "--listen", "127.0.0.1:0"), 2, "No such file or directory"
    )


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "ratelimit._stores.sql.postgres", raising=False)
    with pytest.raises(ConfigError, match="needs the extra `postgres`"):
        EmbeddedClient(API, store="postgresql://127.0.0.1/app")
