"""The four services that mirror the library's four interfaces."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from google.protobuf.message import Message

from ratelimit._core import LOOK, SHARED_KEY, TAKE, Limit, Mode, Outcome, Verdict, check_key
from ratelimit._engine import NO_OPTIONS, CallOptions, verdicts_of
from ratelimit._runtime import ASYNCIO
from ratelimit._stores import Backend
from ratelimit._wire import read_options, read_time, write_result, write_time
from ratelimit.v1 import (
    keyed_limiter_service_pb2,
    keyed_result_limiter_service_pb2,
    limiter_service_pb2,
    result_limiter_service_pb2,
)
from ratelimit_server._calls import DecisionPlan, Handler, Scope, StoreTask, invalid, methods_of, responding
from ratelimit_server._services.anonymous import block_length


def _shared(_: Any) -> str:
    return SHARED_KEY


def _named(request: Any) -> str:
    return request.key  # type: ignore[no-any-return]


def _every(_: Any) -> None:
    return None


def _allow_options(request: Any, _: Mode) -> CallOptions:
    """`Allow` has no ticket, as its answer would not say when to ask again."""
    tier, request_id = request.tier, request.request_id
    return CallOptions(tier, request_id) if tier or request_id else NO_OPTIONS


def _write_allowed(response: Any, verdict: Verdict, _: Limit) -> None:
    response.allowed, response.degraded = verdict.allowed, verdict.failure is not None


def _write_result(response: Any, verdict: Verdict, limit: Limit) -> None:
    write_result(response.result, verdict, limit)


def _deciding(
    mode: Mode,
    key_of: Callable[[Any], str],
    write: Callable[[Any, Verdict, Limit], None],
    read: Callable[[Any, Mode], CallOptions] = read_options,
) -> Handler:
    def plan(scope: Scope, request: Any) -> DecisionPlan:
        def respond(response: Message, outcomes: Sequence[Outcome]) -> None:
            write(response, verdicts_of(outcomes[0])[0], charge.limit)

        planner, name, options = scope.planner, request.limiter, read(request, mode)
        charge = planner.charge(
            name, key_of(request), request.n if request.HasField("n") else 1, mode, options.tier
        )
        return DecisionPlan((planner.decision((charge,), options),), respond)

    return plan


def _blocking(key_of: Callable[[Any], str]) -> Handler:
    def plan(scope: Scope, request: Any) -> DecisionPlan:
        if not request.HasField("duration"):
            raise invalid("a block needs a duration")
        length = block_length(scope, read_time(request.duration))
        block = scope.planner.block(request.limiter, key_of(request), length)
        return responding(block, lambda response, left: write_time(response.remaining, left))

    return plan


def _lowering(key_of: Callable[[Any], str]) -> Handler:
    def plan(scope: Scope, request: Any) -> DecisionPlan:
        if not request.HasField("remaining"):
            raise invalid("give `remaining`, the most units that may be left")
        lower = scope.planner.lower_remaining(
            request.limiter, key_of(request), request.remaining, request.tier
        )
        return responding(lower, lambda response, left: setattr(response, "remaining", left))

    return plan


def _resetting(key_of: Callable[[Any], str | None]) -> Handler:
    def plan(scope: Scope, request: Any) -> StoreTask:
        limiter = scope.planner.limiter(request.limiter)
        key = None if (named := key_of(request)) is None else check_key(named)
        if not (key and limiter.reset_role == "use"):  # The shared state is everyone's, so it is no one key.
            scope.require_admin()

        async def reset(_: Message, backend: Backend) -> None:
            await backend.reset(ASYNCIO, limiter.limit, key)

        return reset

    return plan


RPCS: Final = [
    *methods_of(
        limiter_service_pb2.DESCRIPTOR.services_by_name["LimiterService"],
        Allow=_deciding(TAKE, _shared, _write_allowed, _allow_options),
        Reset=_resetting(_shared),
        Block=_blocking(_shared),
        LowerRemaining=_lowering(_shared),
    ),
    *methods_of(
        result_limiter_service_pb2.DESCRIPTOR.services_by_name["ResultLimiterService"],
        Check=_deciding(LOOK, _shared, _write_result),
        Take=_deciding(TAKE, _shared, _write_result),
    ),
    *methods_of(
        keyed_limiter_service_pb2.DESCRIPTOR.services_by_name["KeyedLimiterService"],
        Allow=_deciding(TAKE, _named, _write_allowed, _allow_options),
        Reset=_resetting(_named),
        Block=_blocking(_named),
        LowerRemaining=_lowering(_named),
        ResetAll=_resetting(_every),
    ),
    *methods_of(
        keyed_result_limiter_service_pb2.DESCRIPTOR.services_by_name["KeyedResultLimiterService"],
        Check=_deciding(LOOK, _named, _write_result),
        Take=_deciding(TAKE, _named, _write_result),
    ),
]
