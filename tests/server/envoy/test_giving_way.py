"""A reload leaves the interpreter to calls: no long step in it is beyond interruption."""

import gc
import sys
import weakref

import pytest
from google.protobuf import any_pb2

from ratelimit import ConfigError
from ratelimit_server._config import FileSource
from ratelimit_server._envoy.config.rule_reader import RuleReader
from tests.support.files import write
from tests.support.internals import RateLimitConfig, load_settings, read_resources
from tests.support.xds import TYPE_URL


def interpreter():
    return sys.getswitchinterval(), gc.isenabled()


def read(*keys):
    config = RateLimitConfig(domain="d", descriptors=[{"key": key} for key in keys])
    read_resources([any_pb2.Any(type_url=TYPE_URL, value=config.SerializeToString())], merge=False)


@pytest.fixture
def steps(monkeypatch):
    """For each rule that is read: the interpreter's state, and how many rules' values are alive."""
    seen, alive, original = [], weakref.WeakSet(), RuleReader._rule

    def rule(self, value):
        alive.add(value.node)
        seen.append((*interpreter(), len(alive)))
        return original(self, value)

    monkeypatch.setattr(RuleReader, "_rule", rule)
    return seen


def test_an_xds_update_takes_short_turns_and_holds_one_rule_at_a_time(steps):
    before = interpreter()
    read(*map(str, range(50)))
    assert len(steps) == 50
    assert all(turn < 0.001 and not collecting and alive == 1 for turn, collecting, alive in steps)
    with pytest.raises(ConfigError):
        read("twice", "twice")
    assert interpreter() == before


def test_a_reload_of_files_takes_short_turns_and_frees_one_rule_at_a_time(steps, tmp_path):
    rules = write(tmp_path / "rules.yaml", "domain: d\ndescriptors: [{key: a}, {key: b}, {key: c}]")
    source = FileSource(load_settings(flags={"envoy_config": str(rules)}, environ={}))
    steps.clear()
    assert source.poll(forced=True)
    assert [(turn < 0.001, collecting, alive) for turn, collecting, alive in steps] == [(True, False, 1)] * 3
