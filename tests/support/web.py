"""Requests to ASGI and WSGI apps, and what their responses say."""

import asyncio


async def call_asgi(app, scope, incoming=None):
    sent = []

    async def send(message):
        sent.append(message)

    await app(scope, (incoming or asyncio.Queue()).get, send)
    return sent


def quota(response):
    names = "x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset", "retry-after"
    return tuple(response.headers.get(name) for name in names)
