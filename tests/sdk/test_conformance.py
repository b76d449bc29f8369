"""clients/conformance/cases.json through every language, against a real server."""

import json
import os
import re
import socket
import subprocess
import threading
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection

import pytest

from ratelimit import MemoryStore
from tests.support import drivers
from tests.support.backends import in_thread, redis_store
from tests.support.internals import ASYNCIO, DENIED, Turn, backend_of, load_settings
from tests.support.network import refusing_address
from tests.support.polling import PATIENCE, eventually
from tests.support.server import InProcessServer

pytestmark = pytest.mark.xdist_group("conformance")

FILE = json.loads((drivers.CLIENTS / "conformance" / "cases.json").read_text(encoding="utf-8"))
EXAMPLE = re.compile(
    r"^## Example\n.*?\]\((.*?)\).*?^```\w+\n(.*?)^```$.*?^```text\n(.*?)^```$", re.DOTALL | re.MULTILINE
)
"""A link to the program, its listing, and what it prints."""
TOKEN = "a-token-for-the-conformance-cases"
LISTENERS = ["listen", "fast_listen"]
each_language = pytest.mark.parametrize("language", drivers.TOOLCHAINS)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    file = tmp_path_factory.mktemp("conformance") / "limits.yaml"
    file.write_text(json.dumps({"limiters": FILE["limiters"], "tokens": [{"env": "TOKEN", "role": "use"}]}))
    return load_settings(file, environ={"TOKEN": TOKEN})


def serving(settings, store):
    server = InProcessServer(store, tokens=settings.tokens, **dict.fromkeys(LISTENERS, "127.0.0.1:0"))
    server.start().serve(settings.limiters)
    return server


@pytest.fixture
def server(settings, clock):
    with ExitStack() as stack:
        stack.callback((server := serving(settings, MemoryStore(clock=clock))).stop)
        yield server


@pytest.fixture(scope="module")
def troubled(settings):
    """For each kind of trouble, the address by listener."""
    with refusing_address() as nowhere, socket.create_server(("127.0.0.1", 0)) as silent:
        storeless = serving(settings, redis_store(f"redis://{nowhere}", on_error=lambda _: None))
        yield {
            "unreachable": dict.fromkeys(LISTENERS, nowhere),
            "silent": dict.fromkeys(LISTENERS, f"127.0.0.1:{silent.getsockname()[1]}"),
            "storeless": storeless.addresses,
        }
        storeless.stop()


@pytest.fixture(scope="module")
def driver_of():
    started = {}
    with ExitStack() as stack:

        def driver_of(language):
            drivers.require(language)
            if language not in started:
                started[language] = stack.enter_context(closing(drivers.start(language)))
            return started[language]

        yield driver_of


def connection(address, **changes):
    fields = {
        "address": address,
        "token": TOKEN,
        "fail": "open",
        "call_timeout_ms": int(PATIENCE * 1000),
        **changes,
    }
    return {name: value for name, value in fields.items() if value is not None}


def rounded(value):
    return round(value, 6) if isinstance(value, float) else value


def denials(server):
    return sum(counts[DENIED] for counts in server.dispatcher.metrics.decisions.values())


def request(site, names, step):
    with closing(HTTPConnection(site, timeout=PATIENCE)) as browser:
        browser.putrequest(step.get("method", "GET"), "/")
        for name, value in step.get("headers", ()):
            browser.putheader(name, value)
        browser.endheaders()
        response = browser.getresponse()
        answer = {name: response.getheader(name) for name in names}
        kind = response.getheader("content-type", "").replace(" ", "").lower()
        return answer | {"status": response.status, "body": response.read().decode(), "content-type": kind}


def present(driver_of):
    return [driver_of(one) for one in drivers.TOOLCHAINS if os.environ.get("CI") or not drivers.lacking(one)]


@each_language
@pytest.mark.parametrize("listener", LISTENERS)
def test_the_cases(language, listener, driver_of, server, troubled, clock):
    driver = driver_of(language)
    for case in FILE["cases"]:
        client = dict(case.get("client", {}))
        address = troubled.get(client.pop("server", None), server.addresses)[listener]
        site = None
        for number, step in enumerate(case["steps"]):
            if step.get("unless") == language:
                continue
            if step["call"] == "advance":
                clock.advance(step["seconds"])
                continue
            sent = {name: value for name, value in step.items() if name not in ("expect", "then_advance")}
            if "repeat" in step:
                sent["parts"] = [part * step["repeat"] for part in step["parts"]]
            before = denials(server)
            ask = partial(request, site, step["expect"]) if step["call"] == "request" else driver.ask
            answering = in_thread(ask, connection(address, **client) | sent)
            if "then_advance" in step:
                eventually(lambda before=before: denials(server) > before, "a denial")
                clock.advance(step["then_advance"])
            answer = answering.result(PATIENCE)
            site = answer.get("address", site)
            seen = {
                name: rounded(value) for name, value in answer.items() if name in {*step["expect"], "error"}
            }
            assert seen == step["expect"], f"{case['name']}, step {number}"
        for limiter in server._limiters.values():
            server.loop.call(backend_of(server.store).reset, ASYNCIO, limiter.limit, None)


@pytest.mark.parametrize("listener", LISTENERS)
def test_all_languages_drain_one_key_together_and_admit_exactly_the_limit(listener, driver_of, server):
    everyone = present(driver_of)
    take = connection(server.addresses[listener], fail="closed") | {
        "call": "take",
        "limiter": "crowd",
    }
    rounds = threading.Barrier(len(everyone), timeout=PATIENCE)

    def drain(driver):
        answers = []
        for _ in range(210 // len(everyone)):
            rounds.wait()
            answers.append(driver.ask(take | {"key": "all"}))
        return answers

    answers = [job.result(3 * PATIENCE) for job in [in_thread(drain, driver) for driver in everyone]]
    assert all(own[0]["allowed"] and not own[-1]["allowed"] for own in answers)
    assert not any(answer["degraded"] for own in answers for answer in own)
    assert sorted(answer["remaining"] for own in answers for answer in own if answer["allowed"]) == list(
        range(200)
    )


@pytest.mark.parametrize("first", range(len(drivers.TOOLCHAINS)))
def test_all_languages_wait_in_one_line(first, driver_of, server, clock, monkeypatch):
    """Each language in turn comes last with a higher priority, and so goes first. The rest go by arrival."""
    everyone, tickets, begin = present(driver_of), set(), Turn.__init__
    everyone = everyone[first:] + everyone[:first]

    def noting(turn, table, ticket, *rest):
        begin(turn, table, ticket, *rest)
        tickets.add(ticket.id)

    monkeypatch.setattr(Turn, "__init__", noting)
    step = connection(server.addresses["listen"]) | {"limiter": "quick", "key": "line"}
    assert everyone[0].ask(step | {"call": "take"})["allowed"]
    waits = []
    for driver in everyone:
        priority = int(driver is everyone[-1])
        waits.append(
            in_thread(driver.ask, step | {"call": "wait", "priority": priority, "timeout_ms": 20000})
        )
        eventually(lambda: len(tickets) == len(waits), "a ticket")
        clock.advance(0.005)
    waits.insert(0, waits.pop())
    clock.advance(0.025 - 0.005 * len(waits))
    while waits:
        # There is room for one, and whoever took it out of turn would keep it from this one.
        assert waits.pop(0).result(PATIENCE)["allowed"]
        assert not any(wait.done() for wait in waits)
        clock.advance(0.025)


@pytest.mark.parametrize("language", [language for language in drivers.TOOLCHAINS if language != "python"])
def test_the_readmes_example_runs(language, clock):
    drivers.require(language)
    directory = drivers.CLIENTS / language
    link, listing, printed = EXAMPLE.search((directory / "README.md").read_text()).groups()
    assert listing == (directory / link).read_text()
    with InProcessServer(MemoryStore(clock=clock)) as server:
        server.serve(load_settings(drivers.CLIENTS.parent / "examples" / "limits.yaml", environ={}).limiters)
        environment = {**os.environ, "RATELIMIT_SERVER": server.address}
        command = drivers.command_of(language, "example")
        assert subprocess.check_output(command, cwd=directory, env=environment, text=True) == printed
