"""A second source of configuration runs beside the files, and one table holds every listener."""

import dataclasses
import json
import re
import subprocess
import sys
import urllib.request

import pytest

from tests.support.internals import LISTENERS, Settings
from tests.support.polling import PATIENCE, eventually

# Each change to the file stream.yaml stands for one message, which replaces all Envoy rules.
PROGRAM = """
import asyncio, pathlib, sys
from dataclasses import replace
from ratelimit_server._config import load_settings
from ratelimit_server._envoy.config.rule_files import load_rules
from ratelimit_server._envoy.config.settings import EnvoySettings
from ratelimit_server._process import running

class Stream:
    name, domains, seen = "stream", {}, ""

    def updated(self, settings):
        return replace(settings, envoy=EnvoySettings(domains=self.domains))

    async def start(self, *, quiet): ...
    def request_reload(self): ...
    def poll(self, forced=False): ...

    async def follow(self, report):
        path = pathlib.Path("stream.yaml")
        while True:
            if (text := path.read_text()) != self.seen:
                self.seen, self.domains = text, load_rules(path, []).domains if text else {}
                report(True)
            await asyncio.sleep(0.02)

files = running._sources_of
running._sources_of = lambda *arguments: [*files(*arguments), Stream()]
settings = load_settings(pathlib.Path("limits.yaml"), environ={})
running.serve(replace(settings, envoy_debug_listen="127.0.0.1:0"))
"""
RULES = "domain: edge\ndescriptors: [{key: user, rate_limit: {unit: hour, requests_per_unit: 7}}]"


def test_every_address_setting_has_a_listener():
    everything = {field.name: "127.0.0.1:0" for field in dataclasses.fields(Settings)}
    assert list(Settings(**everything).addresses) == list(LISTENERS)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_stream_replaces_the_envoy_rules_while_the_main_file_reloads(tmp_path, workers, redis_server):
    def write(name, text):
        (tmp_path / "new").write_text(text)
        (tmp_path / "new").replace(tmp_path / name)

    def configure(limiter):
        addresses = {"listen": "127.0.0.1:0", "http_listen": "127.0.0.1:0"}
        store = {"store": redis_server.url, "workers": workers}
        write("limits.yaml", json.dumps({**addresses, **store, "limiters": {limiter: "5/hour"}}))

    def pages(address, path):
        """Several connections, so that each worker is likely to answer one."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(8):
            with opener.open(f"http://{address}{path}", timeout=PATIENCE) as response:
                yield response.read().decode()

    configure("before")
    write("stream.yaml", "")
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            _, http, debug = (re.match(r"listening on (\S+)", process.stdout.readline())[1] for _ in range(3))

            def has_rule():
                return {"edge.user" in page for page in pages(debug, "/rlconfig")}

            assert has_rule() == {False}
            write("stream.yaml", RULES)
            eventually(lambda: has_rule() == {True})
            configure("after")
            eventually(lambda: all('limiter="after"' in page for page in pages(http, "/metrics")))
            assert has_rule() == {True}
            write("stream.yaml", "")
            eventually(lambda: has_rule() == {False})
        finally:
            process.terminate()
    assert process.returncode == 0
