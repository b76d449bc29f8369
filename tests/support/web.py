"""Requests to ASGI and WSGI apps, and what their responses say."""

import asyncio
import math
import time


async def call_asgi(app, scope, incoming=None):
    sent = []

    async def send(message):
        sent.append(message)

    await app(scope, (incoming or asyncio.Queue()).get, send)
    return sent


class FromNow:
    """Equals a header that names the time `wait` seconds after any moment since this was made, rounded up."""

    __hash__ = None

    def __init__(self, wait):
        self._wait, self._since = wait, time.time()

    def __eq__(self, header):
        return self._since <= int(header) - self._wait <= math.ceil(time.time())


def quota(response):
    names = "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset", "retry-after"
    return tuple(response.headers.get(name) for name in names)
