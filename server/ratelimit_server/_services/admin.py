"""AdminService: what operators ask."""

from typing import Final

from ratelimit._wire import write_time
from ratelimit.v1 import admin_service_pb2 as admin
from ratelimit_server._method import Decision, Scope, methods_of
from ratelimit_server._settings import LimiterConfig


def _write_rule(message: admin.Rule, limiter: LimiterConfig) -> None:
    rule = limiter.limit.rule
    message.text, message.capacity, message.count = limiter.text, rule.capacity, rule.count
    write_time(message.period, rule.period)


def _list_limiters(scope: Scope, _: object, response: admin.AdminServiceListLimitersResponse) -> Decision:
    scope.require_admin()
    for name, limiter in scope.settings.limiters.items():
        if scope.token.reaches(name):
            limit = limiter.limit
            info = response.limiters.add(
                name=name, algorithm=limit.rule.name, fail=limit.fail, shadow=limit.shadow
            )
            _write_rule(info.rule, limiter)
    return Decision([], lambda _: response)


METHODS: Final = methods_of(admin.DESCRIPTOR.services_by_name["AdminService"], ListLimiters=_list_limiters)
