"""The four services that mirror the library's four interfaces."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from google.protobuf.message import Message

from ratelimit._core import BLOCK, LOOK, SHARED_KEY, TAKE, Charge, Group, Mode, Outcome, Verdict
from ratelimit._runtime import ASYNCIO
from ratelimit._stores import Store
from ratelimit._wire import write_result, write_time
from ratelimit.v1 import (
    keyed_limiter_service_pb2,
    keyed_result_limiter_service_pb2,
    limiter_service_pb2,
    result_limiter_service_pb2,
)
from ratelimit_server._calls import DecisionPlan, Planner, Scope, StoreTask, methods_of
from ratelimit_server._services.reading import answered, carried_out, lone_group, valid_duration, valid_key


def _whole(_: Any) -> str:
    return SHARED_KEY


def _named(request: Any) -> str:
    return valid_key(request.key)


def _every(_: Any) -> None:
    return None


def _write_allowed(response: Any, verdict: Verdict) -> None:
    response.allowed, response.degraded = verdict[0], verdict[5] is not None


def _write_result(response: Any, verdict: Verdict) -> None:
    write_result(response.result, verdict)


def _deciding(mode: Mode, key_of: Callable[[Any], str], write: Callable[[Any, Verdict], None]) -> Planner:
    def plan(scope: Scope, request: Any, response: Message) -> DecisionPlan:
        def respond(outcomes: Sequence[Outcome]) -> Message:
            write(response, answered(outcomes[0]).verdicts[0])
            return response

        return DecisionPlan((lone_group(scope, request, key_of(request), mode),), respond)

    return plan


def _blocking(key_of: Callable[[Any], str]) -> Planner:
    def plan(scope: Scope, request: Any, response: Any) -> DecisionPlan:
        def respond(outcomes: Sequence[Outcome]) -> Any:
            write_time(response.remaining, carried_out(outcomes[0]).verdicts[0][3])
            return response

        key, length = key_of(request), valid_duration(request.duration, "a block", 366)
        limit = scope.limit(request.limiter, key)
        return DecisionPlan([Group([Charge(limit, key, length, BLOCK)])], respond)

    return plan


def _resetting(key_of: Callable[[Any], str | None]) -> Planner:
    def plan(scope: Scope, request: Any, response: Message) -> StoreTask:
        limiter, key = scope.limiter(request.limiter), key_of(request)
        if not (key and limiter.reset_role == "use"):  # The shared state is everyone's, so it is no one key.
            scope.require_admin()

        async def reset(store: Store) -> Message:
            if error := await store._reset(ASYNCIO, limiter.limit, key):
                raise error
            return response

        return reset

    return plan


RPCS: Final = [
    *methods_of(
        limiter_service_pb2.DESCRIPTOR.services_by_name["LimiterService"],
        Allow=_deciding(TAKE, _whole, _write_allowed),
        Reset=_resetting(_whole),
        Block=_blocking(_whole),
    ),
    *methods_of(
        result_limiter_service_pb2.DESCRIPTOR.services_by_name["ResultLimiterService"],
        Check=_deciding(LOOK, _whole, _write_result),
        Take=_deciding(TAKE, _whole, _write_result),
    ),
    *methods_of(
        keyed_limiter_service_pb2.DESCRIPTOR.services_by_name["KeyedLimiterService"],
        Allow=_deciding(TAKE, _named, _write_allowed),
        Reset=_resetting(_named),
        Block=_blocking(_named),
        ResetAll=_resetting(_every),
    ),
    *methods_of(
        keyed_result_limiter_service_pb2.DESCRIPTOR.services_by_name["KeyedResultLimiterService"],
        Check=_deciding(LOOK, _named, _write_result),
        Take=_deciding(TAKE, _named, _write_result),
    ),
]
