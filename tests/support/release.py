"""The release and the checkout, each run in processes of its own."""

import compileall
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks._release import CHECKOUT, NoReleaseError, unpack, variables_for
from tests.support.polling import PATIENCE, eventually
from tests.support.server import clean_environment


class Version:
    def __init__(self, tree):
        self.tree = tree
        self._environment = clean_environment() | variables_for(tree)

    def python(self, *arguments, given=None, **variables):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=self._environment | variables,
            input=json.dumps(given),
            capture_output=True,
            text=True,
            timeout=3 * PATIENCE,
            check=False,
        )

    def answer(self, *arguments, given=None):
        """What a Python program prints, in JSON. It can read `given` from its input, in JSON too."""
        done = self.python(*arguments, given=given)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    @contextmanager
    def serving(self, *arguments, **variables):
        """Starts `ratelimit serve`. Yields a function that waits for it, and gives its addresses by kind."""
        command = sys.executable, "-m", "ratelimit_server", "serve", "--listen", "127.0.0.1:0", *arguments
        with (
            tempfile.NamedTemporaryFile() as log,
            subprocess.Popen(command, env=self._environment | variables, stdout=log, stderr=log) as process,
        ):

            def addresses():
                said = Path(log.name).read_text()
                assert process.poll() is None, said
                listening = re.findall(r"^listening on (\S+) \((.*)\)$", said, re.MULTILINE)
                return "\nstore: " in said and {kind: address for address, kind in listening}

            try:
                yield lambda: eventually(addresses, "the server to start", pause=0.01)
            finally:
                process.kill()


def checkout():
    return Version(CHECKOUT)


def release(directory):
    try:
        version = Version(unpack(directory))
    except NoReleaseError as error:
        _do_without(str(error))
    compileall.compile_dir(directory, quiet=1)
    loaded = version.python("-c", "import ratelimit.v1.result_pb2 as stub; print(stub.__file__)")
    if "VersionError" in loaded.stderr:
        _do_without(f"the release's stubs cannot load on this protobuf: {loaded.stderr.splitlines()[-1]}")
    assert Path(loaded.stdout.strip()).is_relative_to(directory), loaded.stdout + loaded.stderr
    return version


def _do_without(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
