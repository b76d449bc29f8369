"""A background task that crashes is logged, counted and restarted."""

import httpx

from ratelimit import MemoryStore
from tests.support.polling import eventually
from tests.support.server import InProcessServer


class FaultyStore(MemoryStore):
    sweeps = 0

    def _sweep(self):
        self.sweeps += 1
        if self.sweeps in (1, 3):
            raise RuntimeError("a fault of ours")
        return super()._sweep()


def test_a_task_that_crashes_at_the_start_or_later_goes_on(caplog):
    store = FaultyStore()
    with InProcessServer(store, http_listen="127.0.0.1:0") as server:
        eventually(lambda: store.sweeps > 4, "sweeps after the crashes")
        page = httpx.get(f"http://{server.addresses['http_listen']}/metrics").text
    assert 'ratelimit_task_crashes_total{task="sweep"} 2' in page
    assert 'ratelimit_task_crashes_total{task="overrides"} 0' in page
    assert caplog.text.count("the background task 'sweep' crashed") == 2
    assert "RuntimeError: a fault of ours" in caplog.text
