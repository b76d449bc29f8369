"""A real redis-server on a free loopback port."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.network import free_port
from tests.support.polling import PATIENCE, eventually

BINARY_VARIABLE = "RATELIMIT_TEST_REDIS_SERVER"


def redis_binary():
    wanted = os.environ.get(BINARY_VARIABLE) or "redis-server"
    found = shutil.which(wanted)
    if found is None:
        raise RuntimeError(f"{wanted} was not found: install Redis, or set {BINARY_VARIABLE}")
    return found


def _listening(port, tls):
    if tls is None:
        return ["--port", str(port)]
    return [
        *("--port", "0", "--tls-port", str(port), "--tls-auth-clients", "no"),
        *("--tls-cert-file", tls.cert_file, "--tls-key-file", tls.key_file),
        *("--tls-ca-cert-file", tls.ca_file, "--tls-replication", "yes", "--tls-cluster", "yes"),
    ]


class RedisServer:
    """Keeps its port across `stop` and `start`, and saves nothing, so it restarts empty."""

    _READY = "Ready to accept connections"

    def __init__(self, *arguments, port=None, tls=None, password=None):
        """With `tls`, a PrivateCA, it speaks only TLS. `password` is the default user's."""
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.address}/0"
        self.client = redis.Redis(
            "127.0.0.1",
            self.port,
            password=password,
            socket_timeout=PATIENCE,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            **({"ssl": True, "ssl_ca_certs": tls.ca_file} if tls else {}),
        )
        self._arguments = ["--bind", "127.0.0.1", *_listening(self.port, tls), *arguments]
        if password:
            self._arguments += ["--requirepass", password]
        self._process = None

    def _command(self, directory):
        return [redis_binary(), "--save", "", "--repl-diskless-sync-delay", "0", *self._arguments]

    def start(self):
        self._directory = tempfile.TemporaryDirectory(prefix="redis-")
        self._log = Path(self._directory.name, "redis.log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                self._command(self._log.parent),
                cwd=self._directory.name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        try:
            eventually(self._is_ready, "redis-server to start")
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        if self._process is None:
            return
        self.client.connection_pool.disconnect()
        self._process.kill()
        self._process.wait(PATIENCE)
        self._process = None
        self._directory.cleanup()

    def restart(self):
        self.stop()
        self.start()

    @contextmanager
    def frozen(self):
        """The process stands still: its port accepts connections, and nothing answers."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def is_primary(self):
        return self.client.info("replication")["role"] == "master"

    def await_copy_of(self, primary):
        """Return once this replica holds all that `primary` has written so far."""
        written = primary.client.info("replication")["master_repl_offset"]

        def caught_up():
            own = self.client.info("replication")
            return own.get("master_link_status") == "up" and own["slave_repl_offset"] >= written

        eventually(caught_up, "the replica to catch up")

    def script_calls(self):
        stats = self.client.info("commandstats")
        return sum(stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("eval", "evalsha"))

    def keys(self, prefix):
        """All but the one that every store has, which holds the version of its format."""
        return sorted(
            key for key in self.client.scan_iter(f"*{prefix}*", count=10_000) if b":@format:" not in key
        )

    def _is_ready(self):
        # The log proves that this process holds the port, which a PING would not.
        exited = self._process.poll() is not None
        log = self._log.read_text()
        if exited:
            raise RuntimeError(f"redis-server exited:\n{log}")
        return self._READY in log

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
