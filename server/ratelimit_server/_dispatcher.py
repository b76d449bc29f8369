"""Carries out a call, whichever listener it came through."""

from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from ratelimit._errors import StoreError
from ratelimit._runtime import ASYNCIO
from ratelimit._store import Store
from ratelimit_server._config import Settings
from ratelimit_server._method import CallError, Decision, Method, Scope, unavailable


def decoded(method: Method, payload: bytes) -> Message:
    try:
        return method.request.FromString(payload)
    except DecodeError:
        problem = f"not a valid {method.request.__name__}; text fields must be UTF-8"
        raise CallError(StatusCode.INVALID_ARGUMENT, problem) from None


class Dispatcher:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self.apply(settings)

    def apply(self, settings: Settings) -> None:
        self._scope = Scope(settings)

    async def call(self, method: Method, request: Message) -> Message:
        plan = method.plan(self._scope, request, method.response())
        if isinstance(plan, Decision):
            return plan.respond(await self._store._decide(ASYNCIO, plan.groups) if plan.groups else ())
        try:
            return await plan(self._store)
        except StoreError as error:
            raise unavailable(error) from error
