"""A real redis-server on a free loopback port."""

import os
import shutil
import subprocess
import tempfile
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


class RedisServer:
    """Keeps its port across `stop` and `start`, and saves nothing, so it restarts empty."""

    def __init__(self, *arguments):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(
            "127.0.0.1", self.port, socket_timeout=PATIENCE, retry=Retry(NoBackoff(), 0)
        )
        self._arguments = arguments
        self._process = None

    def start(self):
        binary = redis_binary()
        self._directory = tempfile.TemporaryDirectory(prefix="redis-")
        self._log = Path(self._directory.name, "redis.log")
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [binary, *options, *self._arguments],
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

    def keys(self, prefix):
        return sorted(self.client.scan_iter(f"*{prefix}*", count=10_000))

    def _is_ready(self):
        # The log proves that this process holds the port, which a PING would not.
        exited = self._process.poll() is not None
        log = self._log.read_text()
        if exited:
            raise RuntimeError(f"redis-server exited:\n{log}")
        return "Ready to accept connections" in log

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
