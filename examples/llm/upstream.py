"""A stand-in for an LLM provider. It shares no code with the limiter that it judges."""

import asyncio
import json
import random
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Final, NamedTuple

REQUESTS_A_MINUTE: Final = 500
TOKENS_A_MINUTE: Final = 200_000
IN_FLIGHT: Final = 8


class Call(NamedTuple):
    at: float
    process: int
    tokens: int
    asked_at: float = 0
    """When its worker began to wait for the budget. Only the report reads it."""


@dataclass
class Account:
    """The three limits, as exact trailing windows. A call counts in full when it arrives."""

    minute: float
    calls: list[Call] = field(default_factory=list)
    in_flight: int = 0
    refusals: int = 0
    peaks: tuple[int, ...] = (0, 0, 0)
    """The most requests and tokens in any minute, and the most calls in flight."""

    def admit(self, call: Call) -> bool:
        window = [one.tokens for one in (*self.calls, call) if one.at > call.at - self.minute]
        usage = requests, tokens, in_flight = len(window), sum(window), self.in_flight + 1
        if requests > REQUESTS_A_MINUTE or tokens > TOKENS_A_MINUTE or in_flight > IN_FLIGHT:
            self.refusals += 1
            return False
        self.calls.append(call)
        self.in_flight = in_flight
        self.peaks = tuple(map(max, self.peaks, usage))
        return True


class Upstream:
    """Answers one line of JSON on each connection."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._arrivals: defaultdict[int, asyncio.Event] = defaultdict(asyncio.Event)

    async def next_call_from(self, process: int) -> None:
        """Returns while that call is still unanswered."""
        self._arrivals[process].clear()
        await self._arrivals[process].wait()

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if line := await reader.readline():
            writer.write(json.dumps({"tokens": await self._complete(**json.loads(line))}).encode())
        writer.close()

    async def _complete(self, process: int, prompt: int, max_tokens: int, asked_at: float) -> int | None:
        tokens = prompt + random.randint(1, max_tokens)
        if not self._account.admit(Call(time.monotonic(), process, tokens, asked_at)):
            return None
        self._arrivals[process].set()
        await asyncio.sleep(random.uniform(0.4, 1.2) * self._account.minute / 60)
        self._account.in_flight -= 1
        return tokens


async def complete(port: int, process: int, prompt: int, max_tokens: int, asked_at: float) -> int | None:
    """The provider's client. Returns the tokens used, or None if the call was refused."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    request = {"process": process, "prompt": prompt, "max_tokens": max_tokens, "asked_at": asked_at}
    writer.write(json.dumps(request).encode() + b"\n")
    tokens: int | None = json.loads(await reader.read())["tokens"]
    writer.close()
    return tokens
