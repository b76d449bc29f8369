"""A real go-control-plane server, built from xds_server/, and a rate-limit server that follows it."""

import json
import os
import re
import subprocess
import tempfile
import threading
import time
from functools import cache
from pathlib import Path

from tests.support.drivers import require
from tests.support.envoy import LOOPBACK, CallFailedError, grpc_caller
from tests.support.internals import RateLimitRequest
from tests.support.polling import PATIENCE, eventually
from tests.support.server import COMMAND

NODE = "envoy-ratelimit"
QUICK_RETRIES = dict.fromkeys(
    ("CONFIG_GRPC_XDS_SERVER_CONNECT_RETRY_INTERVAL", "XDS_CLIENT_BACKOFF_INITIAL_INTERVAL"), "100ms"
)

TYPE_URL = "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig"


@cache
def _program():
    """With `-n`, Go builds the program into its cache, and prints where it is."""
    require("go")
    source = Path(__file__).with_name("xds_server")
    return subprocess.check_output(["go", "tool", "-n", "xds_server"], cwd=source, text=True).strip()


def config(count, domain="shop", key="user", **policy):
    """A RateLimitConfig with one rule. Its unit is a year, so that no window ends within a test."""
    rule = {"key": key, "rate_limit": {"unit": "YEAR", "requests_per_unit": count, **policy}}
    return {"name": domain, "domain": domain, "descriptors": [rule]}


class ControlPlane:
    """`requests` holds all that it has been sent. With `pair` and `ca`, it demands mutual TLS 1.3."""

    def __init__(self, port=0, **tls):
        flags = [f"-{name}={value}" for name, value in {"port": port, "node": NODE, **tls}.items()]
        self._command = [_program(), *flags]
        self.requests = []

    def __enter__(self):
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True)
        self.address = self._process.stdout.readline().strip()
        self.port = int(self.address.rpartition(":")[2])
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.kill()
            self._reader.join()

    def _read(self):
        for line in self._process.stdout:
            self.requests.append(json.loads(line) | {"at": time.monotonic()})

    def offer(self, version, *configs):
        resources = [{"@type": TYPE_URL, **one} for one in configs]
        print(json.dumps({"version_info": version, "resources": resources}), file=self._process.stdin)
        self._process.stdin.flush()

    def acks(self, version):
        return [one for one in self.requests if one["version"] == version and not one["error"]]

    def nacks(self):
        return [one for one in self.requests if one["error"]]

    def push(self, version, *configs, streams=1):
        """Return once that many streams have acknowledged the snapshot."""
        self.offer(version, *configs)
        eventually(lambda: len(self.acks(version)) >= streams, f"the ACK of version {version}")


def variables_for(address):
    return {
        **LOOPBACK,
        **QUICK_RETRIES,
        "USE_STATSD": "false",
        "RATELIMIT_STORE": "memory",
        "RATELIMIT_STORE_TIMEOUT": "20s",
        "CONFIG_TYPE": "GRPC_XDS_SOTW",
        "CONFIG_GRPC_XDS_SERVER_URL": address,
        "CONFIG_GRPC_XDS_NODE_ID": NODE,
    }


class Follower:
    """A server process with these variables alone. It must end cleanly, and without a traceback."""

    def __init__(self, variables, command=(COMMAND, "serve", "--envoy-env")):
        self._variables, self._command = variables, command

    def __enter__(self):
        self._output = tempfile.TemporaryFile()
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": self._output}
        self.process = subprocess.Popen(self._command, env=self._variables, **streams)
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            with self._output:
                print(output := self.output)
        assert self.process.returncode == 0
        assert "Traceback" not in output

    @property
    def output(self):
        return os.pread(self._output.fileno(), 1 << 20, 0).decode()

    def says(self, pattern):
        def said():
            assert self.process.poll() is None, self.output
            return re.search(pattern, self.output)

        return eventually(said, f"the server to say {pattern!r}", pause=0.005)

    def address_of(self, label):
        return self.says(rf"listening on (\S+) \([^)]*{label}")[1]

    @property
    def address(self):
        return self.address_of("gRPC")

    def ask(self, key="user", domain="shop"):
        """Return the limit and what is left of it, or the name of the status with which the call failed."""
        request = RateLimitRequest(domain=domain, descriptors=[{"entries": [{"key": key, "value": "ann"}]}])
        with grpc_caller(self.address) as ask:
            try:
                (status,) = ask(request).statuses
            except CallFailedError as error:
                return str(error).partition(":")[0]
        if not status.HasField("current_limit"):
            return "no limit"
        return status.current_limit.requests_per_unit, status.limit_remaining
