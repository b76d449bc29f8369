"""Each language's conformance driver; clients/conformance/README.md has their protocol."""

import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

import ratelimit
import ratelimit_client
from ratelimit_client import Client
from tests.support.polling import PATIENCE

CLIENTS = Path(__file__).parent.parent.parent / "clients"
TOOLCHAINS = {"python": (), "go": ("go",), "typescript": ("node", "npm"), "java": ("java", "mvn")}

_ERRORS = {
    ratelimit_client.UnknownLimiterError: "unknown_limiter",
    ratelimit_client.AccessDeniedError: "access_denied",
    ratelimit.InvalidNError: "invalid_n",
    ratelimit.ExceedsLimitError: "exceeds_limit",
    ratelimit.WaitTimeoutError: "wait_timeout",
    ratelimit.WaitCancelledError: "cancelled",
    ratelimit.StoreError: "store",
    ValueError: "invalid_request",
}


def lacking(language):
    return [tool for tool in TOOLCHAINS[language] if not shutil.which(tool)]


def require(language):
    """CI may leave out no language."""
    if tools := lacking(language):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"left out {language}: no {' or '.join(tools)}"
        )


def command_of(language, target):
    """A client's Makefile builds a program and prints the command that runs it."""
    make = ["make", "--silent", "--no-print-directory", "-C", CLIENTS / language, target]
    return ["sh", "-c", "exec " + subprocess.check_output(make, text=True).splitlines()[-1]]


class Program:
    def __init__(self, language):
        command, pipe = command_of(language, "driver"), subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, encoding="utf-8", cwd=CLIENTS / language
        )

    def ask(self, step):
        print(json.dumps(step), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        try:
            self._process.communicate(timeout=PATIENCE)
        finally:
            self._process.kill()
        assert self._process.returncode == 0


class Python:
    def __init__(self):
        self._clients, self._reports = {}, []

    def ask(self, step):
        self._reports.clear()
        try:
            result = self._call(self._client(step), step)
        except tuple(_ERRORS) as error:
            return {"error": next(name for kind, name in _ERRORS.items() if isinstance(error, kind))}
        if step["call"] == "allow":
            return {"allowed": result}
        answer = {**result._fields(), "reported": len(self._reports)}
        if step["call"] == "take_all":
            answer |= {
                "results": [one.remaining for one in result.results],
                "denied_by": list(result.denied_by),
            }
        return answer

    def _client(self, step):
        address, token, fail, timeout = place = tuple(
            map(step.get, ("address", "token", "fail", "call_timeout_ms"))
        )
        if place not in self._clients:
            self._clients[place] = Client(
                address, token=token, fail=fail, timeout=timeout / 1000, on_error=self._reports.append
            )
        return self._clients[place]

    def _call(self, client, step):
        options = {name: step[name] for name in ("n", "tier", "request_id") if name in step}
        if step["call"] == "take_all":
            return client.take_all([tuple(charge.values()) for charge in step["charges"]], **options)
        if "timeout_ms" in step:
            options["timeout"] = step["timeout_ms"] / 1000
        if "cancel_after_ms" in step:
            options["cancel"] = threading.Event()
            threading.Timer(step["cancel_after_ms"] / 1000, options["cancel"].set).start()
        if "key" in step:
            return getattr(client.keyed(step["limiter"]), step["call"])(step["key"], **options)
        return getattr(client.limiter(step["limiter"]), step["call"])(**options)

    def close(self):
        for client in self._clients.values():
            client.close()


def start(language):
    return Python() if language == "python" else Program(language)
