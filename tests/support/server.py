"""The real server, inside the test process or as `ratelimit serve`."""

import json
import os
import re
import select
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tests.support.internals import Limit, Server, Settings, backend_of, build_rule, load_settings
from tests.support.loop import LoopThread
from tests.support.polling import PATIENCE

COMMAND = str(Path(sys.executable).with_name("ratelimit"))


def settings_of(limiters, envoy_rules=None):
    """Load limits.yaml, whose `limiters` are YAML or a dict, and rules.yaml if there are Envoy rules."""
    with tempfile.TemporaryDirectory() as directory:
        config, rules = Path(directory, "limits.yaml"), Path(directory, "rules.yaml")
        text = limiters if isinstance(limiters, str) else json.dumps(limiters)
        config.write_text("limiters:\n" + textwrap.indent(text, "  "))
        rules.write_text(envoy_rules or "")
        return load_settings(config, flags={"envoy_config": envoy_rules and str(rules)}, environ={})


class FaultyName(str):
    """A limiter's name. Once it has a `fault`, the next search for it raises that, as a bug would."""

    __slots__ = ("fault",)
    __hash__ = str.__hash__

    def __eq__(self, other):
        fault, self.fault = getattr(self, "fault", None), None
        if fault:
            raise fault
        return str.__eq__(self, other)


class InProcessServer:
    """Serves `store` from a background loop. `settings` go to the server's Settings."""

    def __init__(self, store, listen="127.0.0.1:0", **settings):
        self.store = store
        self._settings = {"listen": listen, **settings}
        self._limiters = {}
        self._server = None

    def start(self):
        self.loop = LoopThread()
        try:
            server = self.loop.call(Server, self._current_settings(), self.store)
            self.loop.call(server.start)
        except BaseException:
            self.loop.close()
            raise
        self._server, self.addresses = server, server.addresses
        self.address = self._settings["listen"] = server.address
        return self

    def stop(self):
        """Stop serving. A later `start` listens on the same address."""
        if self._server is None:
            return
        self.loop.call(self._server.stop)
        self.loop.call(self.store.aclose)
        self.loop.close()
        self._server = None

    @property
    def dispatcher(self):
        return self._server._dispatcher

    @property
    def fast_connections(self):
        return self._server._listeners[1]._connections

    @property
    def fast_queue(self):
        """The decisions that wait to leave for the store."""
        return self.dispatcher._queue._waiting

    def samples(self):
        """The server's metrics, by name and labels."""
        return self.loop.call(dict, self.dispatcher.metrics.samples(backend_of(self.store)))

    def begin_stop(self):
        self.loop.call(self._server.begin_stop)

    def define(self, name, rule, fail="open"):
        """Serve `rule` as `name`, in place of any rule of that name."""
        limit = Limit(name, build_rule(*rule), fail=fail)
        self._limiters[name] = limit
        if self._server is not None:
            self.loop.call(self._server.apply, self._current_settings())

    def serve(self, limiters, **settings):
        """Serve these limiters alone from the next call on, with `settings` changed."""
        self._limiters = dict(limiters)
        self._settings |= settings
        self.loop.call(self._server.apply, self._current_settings())

    def fail_next_call(self, name, fault):
        """The next call on the limiter `name` raises `fault` inside the server."""
        faulty = FaultyName(name)
        self.serve({faulty if key == name else key: limit for key, limit in self._limiters.items()})
        faulty.fault = fault

    def forget_limiters(self):
        """Leave the limiters defined so far out of the next `define`."""
        self._limiters.clear()

    def _current_settings(self):
        return Settings(limiters=dict(self._limiters), **self._settings)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


def clean_environment():
    """This process's environment, without a developer's own settings for the command."""
    # Those for statsd would make a server send to a port that no test has opened.
    own = ("RATELIMIT_", "STATSD_", "STATS_FLUSH_INTERVAL", "USE_STATSD", "USE_DOG_STATSD", "EXTRA_TAGS")
    return {name: text for name, text in os.environ.items() if not name.startswith(own)}


class ServerProcess:
    """`ratelimit serve ARGUMENTS`, running for the length of a `with` block."""

    def __init__(self, *arguments, listen="127.0.0.1:0"):
        self.command = [COMMAND, "serve", *arguments, "--listen", listen]

    def __enter__(self):
        self._stderr = tempfile.TemporaryFile("w+")
        self.process = subprocess.Popen(
            self.command,
            env=clean_environment() | {"USE_STATSD": "false"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            text=True,
        )
        spoke, _, _ = select.select([self.process.stdout], [], [], PATIENCE)
        line = self.process.stdout.readline() if spoke else ""
        listening = re.match(r"listening on (\S+) \(gRPC\)", line)
        if listening is None:
            self.__exit__()
            raise RuntimeError(f"the server did not start: {line!r}\n{self.errors}")
        self.address = listening[1]
        return self

    def __exit__(self, *_):
        """Stop the server, and keep the rest of what it printed in `output` and `errors`."""
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            with self.process.stdout, self._stderr:
                self.output = self.process.stdout.read()
                self._stderr.seek(0)
                self.errors = self._stderr.read()
