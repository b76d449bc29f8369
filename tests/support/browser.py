"""A real Chromium, which reaches nothing but loopback, and a site of another origin for it to visit."""

import os
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.polling import PATIENCE

REBOUND = "rebound.test"
"""A site's name that its owner has pointed at loopback."""

_NAMES = f"MAP {REBOUND} 127.0.0.1, MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_FLAGS = ["--disable-gpu", "--disable-quic", "--no-proxy-server", f"--host-resolver-rules={_NAMES}"]


@contextmanager
def chromium():
    """Playwright holds this thread's event loop meanwhile, so no async test can run."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program, args=_FLAGS) as browser:
        yield browser


class _EmptyPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(b"<!doctype html><body>Another site")

    def log_message(self, *_):
        pass


@contextmanager
def other_site():
    """Gives the loopback port of a site with no policy of its own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _EmptyPage) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
