"""A background task that crashes is logged, counted and restarted."""

from itertools import chain, repeat
from unittest import mock

import httpx

from ratelimit import MemoryStore
from tests.support.internals import backend_of
from tests.support.polling import eventually
from tests.support.server import InProcessServer


def test_a_task_that_crashes_at_the_start_or_later_goes_on(caplog):
    store, fault = MemoryStore(), RuntimeError("a fault of ours")
    sweep = backend_of(store).sweep = mock.Mock(side_effect=chain([fault, False, fault], repeat(False)))
    with InProcessServer(store, http_listen="127.0.0.1:0") as server:
        eventually(lambda: sweep.call_count > 4, "sweeps after the crashes")
        page = httpx.get(f"http://{server.addresses['http_listen']}/metrics").text
    assert 'ratelimit_task_crashes_total{task="sweep"} 2' in page
    assert 'ratelimit_task_crashes_total{task="overrides"} 0' in page
    assert caplog.text.count("the background task 'sweep' crashed") == 2
    assert "RuntimeError: a fault of ours" in caplog.text
