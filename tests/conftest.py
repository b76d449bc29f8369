import pytest

import ratelimit
from tests.support.redis import RedisServer
from tests.support.rules import START, unique_name


@pytest.fixture(scope="session")
def redis_server():
    """A Redis that all tests share. A test that stops or reconfigures Redis starts its own."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def prefix():
    """A Redis key prefix that no other test uses."""
    return unique_name()


@pytest.fixture
def clock():
    return ratelimit.ManualClock(START)
