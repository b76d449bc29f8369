"""A real Postgres, and a real PgBouncer before it, on free loopback ports."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from tests.support.network import free_port
from tests.support.polling import PATIENCE, eventually

# Neither program runs as root. Popen's own `user` makes a full fork, in which grpcio's handlers can hang.
_AS_USER = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if os.geteuid() == 0 else []


def _program(name):
    places = [os.environ["PATH"], *map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"))), "/usr/sbin"]
    if (found := shutil.which(name, path=os.pathsep.join(places))) is None:
        raise RuntimeError(f"{name} was not found: run scripts/ensure-postgres.sh")
    return found


class _Server:
    """It keeps its port and its data across `stop` and `start`."""

    def __init__(self):
        self.port = free_port()
        self.url = f"postgresql://app@127.0.0.1:{self.port}/postgres"
        self._directory = tempfile.TemporaryDirectory(prefix="postgres-")
        self.home, self._process = Path(self._directory.name), None
        if _AS_USER:
            shutil.chown(self.home, 65534, 65534)

    def start(self):
        with (self.home / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*_AS_USER, *self._command()], cwd=self.home, stdout=log, stderr=log
            )
        eventually(self._is_ready, "the database to start")
        return self

    def _is_ready(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"the database exited:\n{(self.home / 'log').read_text()}")
        with suppress(psycopg.OperationalError):
            return self.query("SELECT 1")
        return False

    def query(self, sql, url=None):
        with psycopg.connect(url or self.url, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def stop(self):
        """As a crash would."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait(PATIENCE)
            self._process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop()
        self._directory.cleanup()


class PostgresServer(_Server):
    def __init__(self, **settings):
        super().__init__()
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "fsync": "off"}
        self._settings |= {"port": self.port, "shared_buffers": "16MB", **settings}
        command = [
            _program("initdb"),
            "--no-sync",
            "--username=app",
            "--auth=trust",
            "--encoding=UTF8",
            "data",
        ]
        subprocess.run([*_AS_USER, *command, "--no-locale"], cwd=self.home, check=True, capture_output=True)

    def _command(self):
        return [
            _program("postgres"),
            "-D",
            "data",
            *(f"--{key}={value}" for key, value in self._settings.items()),
        ]

    @contextmanager
    def frozen(self):
        """Its processes stand still: the port accepts connections, and nothing answers."""
        pids = [self._process.pid, *(pid for (pid,) in self.query("SELECT pid FROM pg_stat_activity"))]

        def send(number):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

        send(signal.SIGSTOP)
        try:
            yield
        finally:
            send(signal.SIGCONT)


class PgBouncer(_Server):
    """It pools by transaction, and takes its sessions in turn."""

    def __init__(self, postgres, pool_size=3):
        super().__init__()
        (self.home / "users").write_text('"app" ""\n')
        (self.home / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {self.port}\nunix_socket_dir =\nauth_type = trust\nauth_file = users\n"
            f"pool_mode = transaction\ndefault_pool_size = {pool_size}\nserver_round_robin = 1\n"
        )

    def _command(self):
        return [_program("pgbouncer"), "ini"]
