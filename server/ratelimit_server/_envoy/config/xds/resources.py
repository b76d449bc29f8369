"""Turns the resources of a response into rules, by the code that reads rule files."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Final

from google.protobuf import any_pb2
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError, Message

from ratelimit._base import ConfigError, quoted
from ratelimit._config import Value
from ratelimit_server._config.giving_way import giving_way
from ratelimit_server._envoy.config.go_yaml import from_json
from ratelimit_server._envoy.config.rule_reader import RuleReader
from ratelimit_server._envoy.config.rules import Level
from ratelimit_server._envoy.config.xds.discovery_pb2 import RateLimitConfig

TYPE_URL: Final = "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig"


@giving_way()
def read_resources(resources: Iterable[any_pb2.Any], *, merge: bool) -> tuple[dict[str, Level], list[str]]:
    """Return the domains and the warnings, or raise ConfigError."""
    # They come in any order, but all replicas must try a merged domain's wildcards in the same one.
    configs = sorted(map(_unpacked, resources), key=lambda config: config.name)
    reader = RuleReader(limiters=())
    return reader.domains(map(_document, configs), "resource", merge=merge), reader.warnings


def _unpacked(resource: any_pb2.Any) -> RateLimitConfig:
    if resource.type_url.rpartition("/")[2] != TYPE_URL.rpartition("/")[2]:
        raise ConfigError(f"a resource has the type {quoted(resource.type_url)}, and not RateLimitConfig")
    try:
        return RateLimitConfig.FromString(resource.value)
    except DecodeError as error:
        raise ConfigError(f"a resource is not a valid RateLimitConfig: {error}") from None


def _document(config: RateLimitConfig) -> tuple[Value, Iterable[Value]]:
    """Rules are converted one by one, because nothing interrupts the freeing of a whole domain's values."""
    source = f"resource {quoted(config.name)}"
    rules = enumerate(config.descriptors)
    return from_json(source, {"domain": config.domain}), (
        replace(_value_of(source, rule), path=f"descriptors[{at}]") for at, rule in rules
    )


def _value_of(source: str, rule: Message) -> Value:
    try:
        # Defaults are written out, because a limit of 0 is not a limit that was forgotten.
        data = MessageToDict(
            rule, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )
    except Exception as error:  # Such as NaN in metadata. Its class varies with protobuf's version.
        raise ConfigError(f"{source}: {error}") from None
    return from_json(source, data)
