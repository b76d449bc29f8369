"""Carries out a call, whichever listener it came through."""

from collections.abc import Sequence
from typing import Final

from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from ratelimit._charges import Group, Outcome
from ratelimit._errors import StoreError
from ratelimit._runtime import ASYNCIO
from ratelimit._store import Store
from ratelimit_server._access import Caller, Token, find_token
from ratelimit_server._config import Settings
from ratelimit_server._method import CallError, Decision, Errand, Method, Scope, unavailable
from ratelimit_server._tls import bears_name

MAX_WAITING: Final = 10_000
"""Decisions that may wait for the store. Past that, their limiters' failure policies answer at once."""

_OVERLOADED: Final = f"the server is overloaded: {MAX_WAITING:,} calls are waiting for its store"

MAX_MESSAGE_BYTES: Final = 4 * 1024 * 1024
MAX_STREAMS: Final = 1024
"""Calls at once on one connection."""


def decoded(method: Method, payload: bytes) -> Message:
    try:
        return method.request.FromString(payload)
    except DecodeError:
        problem = f"not a valid {method.request.__name__}; text fields must be UTF-8"
        raise CallError(StatusCode.INVALID_ARGUMENT, problem) from None


class Dispatcher:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._waiting = 0
        self._mutual_tls, self._client_name = settings.tls_client_ca is not None, settings.tls_client_san
        self.apply(settings)

    @property
    def settings(self) -> Settings:
        return self._settings

    def apply(self, settings: Settings) -> None:
        self._settings = settings
        self._tokenless = {local: Scope(settings, Token(b"", admin=local)) for local in (False, True)}

    def scope(self, caller: Caller) -> Scope:
        """Authenticate a call, which a listener does before it parses the request."""
        if self._mutual_tls:
            self._check_certificate(caller.certificate)
        if not (tokens := self._settings.tokens):
            return self._tokenless[caller.local]
        if token := find_token(tokens, caller.authorization):
            return Scope(self._settings, token)
        problem = "the token is not known" if caller.authorization else "send `authorization: Bearer TOKEN`"
        raise CallError(StatusCode.UNAUTHENTICATED, problem)

    def _check_certificate(self, names: Sequence[str] | None) -> None:
        if names is None:
            raise CallError(StatusCode.UNAUTHENTICATED, "this server needs a client certificate")
        if self._client_name and not bears_name(names, self._client_name):
            raise CallError(StatusCode.UNAUTHENTICATED, "the client's certificate lacks the required name")

    async def call(self, method: Method, scope: Scope, request: Message) -> Message:
        plan = method.plan(scope, request, method.response())
        if isinstance(plan, Decision):
            return plan.respond(await self.decide(plan.groups) if plan.groups else ())
        return await self.run(plan)

    async def decide(self, groups: Sequence[Group]) -> list[Outcome]:
        """The groups of one call, or of many."""
        if self._waiting >= MAX_WAITING:
            outcomes = [self._store._fall_back(group, StoreError(_OVERLOADED)) for group in groups]
        else:
            self._waiting += len(groups)
            try:
                outcomes = await self._store._decide(ASYNCIO, groups)
            finally:
                self._waiting -= len(groups)
        for group, outcome in zip(groups, outcomes, strict=True):
            self._account(group, outcome)
        return outcomes

    async def run(self, errand: Errand) -> Message:
        if self._waiting >= MAX_WAITING:
            raise unavailable(StoreError(_OVERLOADED))
        self._waiting += 1
        try:
            return await errand(self._store)
        except StoreError as error:
            raise unavailable(error) from error
        finally:
            self._waiting -= 1

    def _account(self, group: Group, outcome: Outcome) -> None:
        for index, charge in enumerate(group.charges):
            if charge.limit.shadow and not outcome.verdicts[index][0]:
                _, limit, left, _, reset, failure = outcome.verdicts[index]
                outcome.verdicts[index] = (
                    True,
                    limit,
                    left,
                    0,
                    reset,
                    failure and failure._replace(closed=False),
                )
