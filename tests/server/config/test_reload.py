"""Reloading: the rules of it by polling a FileSource by hand, and the whole of it in real processes."""

import os
import signal
from pathlib import Path

import pytest

from ratelimit_client import Client
from tests.support.files import write
from tests.support.internals import FileSource, load_settings
from tests.support.listeners import TAKE, listening
from tests.support.polling import PATIENCE, eventually
from tests.support.processes import workers_of
from tests.support.server import ServerProcess
from tests.support.workers import reach_every_worker, take


def limits(burst, more=""):
    return f"limiters: {{api: {{limit: 1/day, burst: {burst}}}}}\n{more}"


def rules(count):
    return f"domain: d\ndescriptors: [{{key: k, rate_limit: {{unit: day, requests_per_unit: {count}}}}}]"


def point(link, target):
    link.with_name("..link").symlink_to(target)
    link.with_name("..link").replace(link)


class Watched:
    def __init__(self, config=None, environ=None, **arguments):
        self._first = load_settings(config, environ=environ or {}, **arguments)
        self.source = FileSource(self._first)

    @property
    def settings(self):
        return self.source.updated(self._first)

    @property
    def burst(self):
        return int(self.settings.limiters["api"].text.rpartition(" ")[2])

    @property
    def envoy_limit(self):
        return self.settings.envoy.domains["d"].match([("k", "")])[0].rate_limit.count

    def admits(self, token):
        with listening(self.settings) as server:
            return server.status("http", TAKE, {"limiter": "api", "key": "ann"}, token) == "OK"

    def attempts(self):
        polls = [self.source.poll() for _ in range(50)]
        return [outcome for outcome in polls if outcome is not None]


@pytest.fixture
def config(tmp_path):
    return write(tmp_path / "limits.yaml", limits(5))


def test_untouched_files_reload_only_when_forced(config):
    watched = Watched(config)
    assert watched.attempts() == []
    assert watched.source.poll(forced=True) is True


def test_a_file_named_by_a_variable_is_watched(config):
    watched = Watched(environ={"RATELIMIT_CONFIG": str(config)})
    write(config, limits(7))
    assert (watched.attempts(), watched.burst) == ([True], 7)


def test_a_change_while_the_server_starts_is_not_missed(config):
    settings = load_settings(config, environ={})
    write(config, limits(7))
    assert FileSource(settings).updated(settings).limiters["api"].text.endswith("burst 7")


def test_a_file_is_not_read_while_it_grows(config):
    watched = Watched(config)
    for text in ("limiters:\n  api:\n    limit: 1000/day\n", "    burst: 7\n"):
        with config.open("w" if text.startswith("limiters") else "a") as file:
            file.write(text)
        assert (watched.source.poll(), watched.burst) == (None, 5)
    assert (watched.attempts(), watched.burst) == ([True], 7)


def test_a_config_map_swap_loads_once(tmp_path):
    for version in (1, 2):
        write(tmp_path / f"..{version}" / "rules.yaml", rules(version))
    point(tmp_path / "..data", "..1")
    point(tmp_path / "rules.yaml", "..data/rules.yaml")
    watched = Watched(flags={"envoy_config": str(tmp_path)})
    point(tmp_path / "..data", "..2")
    assert (watched.attempts(), watched.envoy_limit) == ([True], 2)
    (tmp_path / "..1" / "rules.yaml").unlink()
    assert watched.attempts() == []


def test_a_swapped_runtime_root_loads_once(tmp_path):
    for version in (1, 2):
        write(tmp_path / str(version) / "config" / "rules.yaml", rules(version))
    point(root := tmp_path / "current", "1")
    watched = Watched(environ={"RUNTIME_ROOT": str(root)}, flags={"store": "memory"}, envoy_env=True)
    point(root, "2")
    assert (watched.attempts(), watched.envoy_limit) == ([True], 2)


def test_rule_files_can_come_and_go(tmp_path):
    write(tmp_path / "d.yaml", rules(1))
    watched = Watched(flags={"envoy_config": str(tmp_path)})
    added = write(tmp_path / "team" / "e.yaml", "domain: e")
    assert (watched.attempts(), set(watched.settings.envoy.domains)) == ([True], {"d", "e"})
    added.unlink()
    assert (watched.attempts(), set(watched.settings.envoy.domains)) == ([True], {"d"})


def test_a_token_file_may_arrive_late_and_rotate(config):
    watched = Watched(config)
    write(config, limits(5, "tokens: [{file: token, role: use}]"))
    assert watched.attempts() == [False]
    for secret in ("first", "second"):
        write(config.with_name("token"), secret)
        assert watched.attempts() == [True]
        assert watched.admits(secret)
    assert not watched.admits("first")


@pytest.mark.parametrize("text", ["", "limiters: {api: {limit: 1/", "limiters: {api: lots}", None])
def test_a_broken_file_leaves_the_old_rules_with_one_log_line(config, caplog, text):
    watched = Watched(config, limits=["other=1/s"])
    config.unlink() if text is None else write(config, text)
    assert (watched.attempts(), watched.burst) == ([False], 5)
    [line] = caplog.messages
    assert str(config) in line
    write(config, limits(7))
    assert (watched.attempts(), watched.burst) == ([True], 7)


@pytest.mark.parametrize("text", ["", "domain: d\n", "domain: d\ndescriptors:\n", None])
def test_an_emptied_rule_file_opens_no_limit(tmp_path, text):
    file = write(tmp_path / "rules.yaml", rules(3))
    watched = Watched(flags={"envoy_config": str(tmp_path)})
    file.unlink() if text is None else write(file, text)
    assert (watched.attempts(), watched.envoy_limit) == ([False], 3)


def test_a_file_cut_off_before_its_tokens_does_not_open_the_server(config):
    watched = Watched(write(config, limits(5, "tokens: [{env: T, role: use}]")), {"T": "secret"})
    write(config, limits(5))
    assert watched.attempts() == [False]
    assert watched.admits("secret")


def test_settings_that_need_a_restart_stay_and_are_named(config, caplog):
    watched = Watched(config)
    write(config, limits(7, "store: redis://:hunter2@127.0.0.1:1\nlisten: 127.0.0.1:2"))
    assert (watched.attempts(), watched.burst, watched.settings.store) == ([True], 7, "memory")
    assert "these settings change only at a restart: store, listen" in caplog.messages
    assert "hunter2" not in caplog.text


def test_a_server_reloads_on_change_and_keeps_usage(config):
    window = "limiters: {{api: {{limit: {}/day, algorithm: sliding_window}}}}".format
    write(config, window(5))
    with ServerProcess("--config", str(config)) as server, Client(server.address, timeout=PATIENCE) as client:
        api = client.keyed("api")
        assert api.take("ann", n=3).remaining == 2
        write(config, window(9))

        def reloaded():
            result = api.take("other")
            assert not result.degraded
            return result.limit == 9

        eventually(reloaded)
        assert api.take("ann").remaining == 5
    assert server.errors.count("reloaded the configuration") == 1


def test_sighup_reaches_every_worker_and_a_replacement_gets_the_last_sound_rules(
    config, redis_server, prefix
):
    shared = f"store: {redis_server.url}\nstore_prefix: {prefix}\nstore_timeout: 20s\nlog_level: debug"
    write(config, limits(5, shared))
    with ServerProcess("--config", str(config), "--workers", "2") as server:

        def logged(text):
            return Path(f"/proc/{server.process.pid}/fd/2").read_text().count(text)

        def hang_up(expected):
            before = logged(expected)
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda: logged(expected) >= before + 3, "the supervisor and both workers")

        def all_serve(limit):
            return all(take(channel).limit == limit for channel in reach_every_worker(server))

        hang_up("reloaded")  # No file has changed, so only the signal can cause this.
        write(config, limits(7, shared))
        eventually(lambda: logged("INFO reloaded") == 2 and all_serve(7))
        write(config, "limiters: [")
        hang_up("reload failed")
        os.kill(victim := min(workers_of(server)), signal.SIGKILL)
        eventually(lambda: len(workers_of(server) - {victim}) == 2, "a replacement")
        assert all_serve(7)
        write(config, limits(9, shared))
        eventually(lambda: all_serve(9))
    assert server.process.returncode == 0
