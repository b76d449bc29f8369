"""Real gunicorn and uvicorn processes on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection

from tests.support.files import ROOT
from tests.support.network import free_port
from tests.support.polling import PATIENCE, eventually


class WebServer:
    """`factory` is the `module:function` that makes the app."""

    def __init__(self, program, factory, *flags):
        self.port = free_port()
        own = {
            # A sync worker would close the connection by which a test reaches it again.
            "gunicorn": [f"{factory}()", f"--bind=127.0.0.1:{self.port}", "--threads=2", "--keep-alive=60"],
            "uvicorn": [factory, "--factory", f"--port={self.port}", "--timeout-keep-alive=60"],
        }
        self._command = [sys.executable, "-m", program, *own[program], *flags]

    @contextmanager
    def running(self, directory, **variables):
        places = dict.fromkeys(("TMPDIR", "HOME", "XDG_RUNTIME_DIR"), str(directory))
        with tempfile.TemporaryFile("w+") as log, ExitStack() as self._connections:
            self.process = subprocess.Popen(
                self._command,
                cwd=ROOT,
                env=os.environ | places | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                eventually(lambda: self.process.poll() is not None or self.is_listening(), pause=0.05)
                yield self
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()
                log.seek(0)
                self.log = log.read()
                print(self.log)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def connect(self):
        return self._connections.enter_context(closing(HTTPConnection("127.0.0.1", self.port, PATIENCE)))


def get(connection, path):
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read().decode()
