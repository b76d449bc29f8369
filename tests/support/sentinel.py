"""A real primary and its replica, watched by a real Sentinel."""

from contextlib import ExitStack

from tests.support.polling import eventually
from tests.support.redis import RedisServer, redis_binary

MASTER = "limits"


class _Sentinel(RedisServer):
    _READY = "+monitor"

    def __init__(self, settings, **options):
        super().__init__(**options)
        self._settings = settings

    def _command(self, directory):
        file = directory / "sentinel.conf"
        file.write_text("".join(f"sentinel {setting}\n" for setting in self._settings))
        return [redis_binary(), str(file), "--sentinel", *self._arguments]


class SentinelGroup:
    """The Sentinel fails over once the primary has been silent for `down_after` seconds."""

    def __init__(self, down_after=600, tls=None, password=None, sentinel_password=None):
        self.primary = RedisServer(tls=tls, password=password)
        follow = ("--replicaof", "127.0.0.1", str(self.primary.port), "--masterauth", password or "")
        self.replica = RedisServer(*follow, tls=tls, password=password)
        settings = [
            f"monitor {MASTER} 127.0.0.1 {self.primary.port} 1",
            f"down-after-milliseconds {MASTER} {round(down_after * 1000)}",
            *([f"auth-pass {MASTER} {password}"] if password else []),
        ]
        self.sentinel = _Sentinel(settings, tls=tls, password=sentinel_password)
        self.url = f"redis+sentinel://{self.sentinel.address}/{MASTER}"

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.primary)
            stack.enter_context(self.replica).await_copy_of(self.primary)
            # A Sentinel looks for replicas as it starts, and then only every ten seconds.
            stack.enter_context(self.sentinel)
            self._running = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    def await_failover_readiness(self):
        def knows_the_replica():
            replicas = self.sentinel.client.sentinel_slaves(MASTER)
            return replicas and replicas[0]["master-link-status"] == "ok"

        eventually(knows_the_replica, "the Sentinel to find the replica", pause=0.01)

    def await_failover(self):
        def named_port():
            return self.sentinel.client.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", MASTER)[1]

        eventually(lambda: int(named_port()) == self.replica.port, "the failover", pause=0.01)
