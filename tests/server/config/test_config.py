"""Settings from files, variables and flags, and what a mistake in them says."""

from fractions import Fraction
from pathlib import Path

import pytest

from ratelimit import ConfigError
from tests.support.documented import MAX_DEPTH, MAX_FILE_BYTES
from tests.support.files import ROOT
from tests.support.internals import Settings, load_settings, parse_limit
from tests.support.rules import ALGORITHMS

EXAMPLE = ROOT / "examples" / "limits.yaml"
API = "limiters:\n  api: 1/s\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, *limits, environ=None, **flags):
        path = Path("limits.yaml")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(path, limits, flags, environ or {})

    return load


@pytest.fixture
def mistake(load):
    def mistake(*arguments, **options):
        with pytest.raises(ConfigError) as raised:
            load(*arguments, **options)
        return str(raised.value)

    return mistake


def summary(settings):
    return {name: (each.rule.name, each.text, each.fail) for name, each in settings.limiters.items()}


@pytest.mark.parametrize(
    ("text", "count", "seconds", "shown"),
    [
        ("100/s", 100, 1, "100/second"),
        ("100 / Minute", 100, 60, "100/minute"),
        ("100\N{NO-BREAK SPACE}PER\tMIN", 100, 60, "100/minute"),
        ("5/15m", 5, 900, "5 per 15 minutes"),
        ("5 per 15 minutes", 5, 900, "5 per 15 minutes"),
        ("1_000/hour", 1000, 3600, "1000/hour"),
        ("60 requests per day", 60, 86_400, "60/day"),
        ("10r/s", 10, 1, "10/second"),
        ("010/s", 10, 1, "10/second"),
        ("0.1/s", Fraction(1, 10), 1, "0.1/second"),
        ("3/250MS", 3, 0.25, "3 per 250 milliseconds"),
        ("7/1.5h", 7, 5400, "7 per 1.5 hours"),
        ("1,000,000/month", 10**6, 30 * 86_400, "1000000/month"),
        ("1.000.000/d", 10**6, 86_400, "1000000/day"),
        ("10\N{NARROW NO-BREAK SPACE}000/d", 10_000, 86_400, "10000/day"),
        ("10'000/d", 10_000, 86_400, "10000/day"),
        ("1,000.5/s", Fraction(2001, 2), 1, "1000.5/second"),
        ("1.2340/s", Fraction(1234, 1000), 1, "1.2340/second"),
        ("10k/day", 10_000, 86_400, "10000/day"),
        ("1.5M tokens a day", 1_500_000, 86_400, "1500000/day"),
        ("2 million daily", 2_000_000, 86_400, "2000000/day"),
        ("1e6/h", 10**6, 3600, "1000000/hour"),
        ("100 rps", 100, 1, "100/second"),
        ("200K TPM", 200_000, 60, "200000/minute"),
        ("500RPM", 500, 60, "500/minute"),
        ("5 messages every 10 s", 5, 10, "5 per 10 seconds"),
        ("5 attempts in 15 minutes", 5, 900, "5 per 15 minutes"),
        ("1/week", 1, 7 * 86_400, "1/week"),
        ("1/mo", 1, 30 * 86_400, "1/month"),
        ("1/Year", 1, 365 * 86_400, "1/year"),
    ],
)
def test_a_limit_reads_as_people_write_it(text, count, seconds, shown):
    rate = parse_limit(text)
    assert (rate.count, rate.period.seconds, str(rate)) == (count, seconds, shown)
    assert parse_limit(shown) == rate


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("100", "such as 100/minute"),
        ("100/M", "write month or minute"),
        ("5/15M", "write month or minute"),
        ("5/15", "a number and a unit"),
        ("1,000/s", "write 1000 for thousands"),
        ("1.000/s", "write 1000 for thousands"),
        ("1,00,0/s", "1_000"),
        ("1,5/s", "0.5"),
        ("1.500k/s", "write 1500 for thousands"),
        ("5m/s", "10k"),
        ("100/day;10/hour", "is 2 limits.*`a: 100/day` and `b: 10/hour`"),
        ("100/day 10/hour", "is 2 limits"),
        ("100/day + 10/hour", "is 2 limits"),
        ("1,000,000/day, 10 per hour and 1 rps", "is 3 limits"),
        ("0/s", "above 0"),
        ("-1/s", "above 0"),
        ("1/0s", "above 0"),
        ("nan/s", "not a limit"),
        ("1/fortnight", "second, minute"),
        ("9" * 5000 + "/s", "too long"),
    ],
    ids=lambda text: text[:20],
)
def test_an_unclear_limit_is_refused_with_its_fix(text, fix):
    with pytest.raises(ValueError, match=fix):
        parse_limit(text)


def test_the_example_shows_every_algorithm_from_memory():
    settings = load_settings(EXAMPLE, environ={})
    assert settings.store == "memory"
    assert {each.rule.name for each in settings.limiters.values()} == {*ALGORITHMS, "concurrency"}


def test_every_key_reaches_the_settings(load):
    settings = load(
        "store: redis://localhost:6379/2\nstore_timeout: 50ms\nstore_prefix: shop\nmax_keys: 5_000\n"
        "listen: '[::1]:0'\nlimiters:\n"
        "  api: {limit: 100/minute, burst: 200, algorithm: leaky_bucket, fail: local, local_share: 0.25}\n"
    )
    assert settings == Settings(
        settings.limiters, "redis://localhost:6379/2", 0.05, "shop", 5000, "[::1]:0", "fast"
    )
    assert summary(settings) == {"api": ("leaky_bucket", "100/minute, burst 200", "local")}
    assert settings.limiters["api"].local_share == 0.25


def test_the_shorthand_is_a_token_bucket_that_fails_open(load):
    settings = load(API)
    assert summary(settings) == {"api": ("token_bucket", "1/second", "open")}
    assert settings == Settings(settings.limiters, transport="fast")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", " \t\n").replace(": ", ":\t").rstrip(),
        lambda text: f"---\n{text}---\n",
        lambda text: text.replace("sliding_window", "Sliding-Window").replace("closed", "CLOSED"),
    ],
    ids=["windows", "powershell", "tabs-between-words", "document-markers", "letter-case"],
)
def test_a_file_means_the_same_however_it_was_saved(load, save):
    text = EXAMPLE.read_text()
    assert summary(load(save(text))) == summary(load(text))


def test_a_name_keeps_its_spelling(load):
    names = ["404", "no", "007", "1.10", "null", "12:30", "2026-01-01", "API", "api", "größe"]
    assert list(load("limiters:\n" + "".join(f"  {name}: 1/s\n" for name in names)).limiters) == names


def test_a_limiter_can_extend_another_through_an_anchor(load):
    settings = load("limiters:\n  a: &a {limit: 1/s, fail: closed}\n  b: {limit: 2/s, <<: *a}\n  c: *a\n")
    assert summary(settings)["b"] == ("token_bucket", "2/second", "closed")
    assert summary(settings)["c"] == summary(settings)["a"]


@pytest.mark.parametrize(
    ("content", "line", "fix"),
    [
        ("store: memory\nlimiter:\n  api: 1/s\n", 2, "did you mean 'limiters'?"),
        (API + "zzz: 1\n", 3, "use one of: limiters, tokens, store"),
        (API + "  api: 2/s\n", 3, "repeated (first on line 2)"),
        (API + API, 3, "repeated (first on line 1)"),
        (API + "  b:\n    limit: 1/s\n    brust: 2\n", 5, "did you mean 'burst'?"),
        (API + "  b:\n    Limit: 1/s\n", 4, "did you mean 'limit'?"),
        (API + "  b:\n    limit: 1/s\n    algorithm: token_buckett\n", 5, "did you mean 'token_bucket'?"),
        (API + "  b:\n    limit: 1/s\n    fail: no\n", 5, "open, closed, local"),
        (API + "  b:\n    limit: 1/s\n    burst:\n", 5, "missing"),
        (API + "  b:\n    limit: 1/s\n    burst: 2.5\n", 5, "whole number"),
        (API + "  b:\n    limit: 1/s\n    burst: [2]\n", 5, "expected one value"),
        (API + "  b:\n    limit: 1/s\n    burst: 2\n    algorithm: fixed_window\n", 5, "burst"),
        (API + "  b:\n    limit: 1/200y\n    burst: 2\n", 4, "100 years"),
        (API + "  b:\n    limit: 1/2 months\n    algorithm: fixed_window\n", 4, "one month only"),
        (API + "  b:\n    limit: 1/s\n    local_share: 0.5\n", 5, "only with `fail: local`"),
        (API + "  b:\n    limit: 1/s\n    fail: local\n    local_share: 50\n", 6, "at most 1"),
        (API + "  b:\n    burst: 2\n", 3, "limit is missing"),
        (API + "  b:\n  limit: 1/s\n", 3, "indented under the name"),
        (API + "  b: {limit: 1,000/s}\n", 3, "a comma ends a value"),
        (API + "  \N{ZERO WIDTH SPACE}b: 1/s\n", 3, "invisible character"),
        (API + "  [b]: 1/s\n", 3, "a key must be text"),
        (API + "\tb: 1/s\n", 3, "not tabs"),
        (API + "  b: {limit: 1/s\n", 4, "from line 3"),
        (API + "  b: *missing\n", 3, "&missing"),
        (API + "  b: &b {<<: *b}\n", 3, "complete &b"),
        (API + "store_prefix: !env PREFIX\n", 3, "tags are not supported"),
        (API + "---\n" + API, 4, "second document"),
        (API + "store_timeout: 250\n", 3, "such as 250ms"),
        (API + "store_timeout: 250s\n", 3, "at most 60s"),
        (API + "store: redis\n", 3, "redis://localhost:6379/0"),
        (API + "store: http://localhost\n", 3, "redis://"),
        (API + "max_keys: 0\n", 3, "above 0"),
        (API + "listen: 50051\n", 3, "HOST:PORT"),
        (API + "listen: localhost:65536\n", 3, "up to 65535"),
        ("limiters:\n  api:1/s\n", 1, "a space after each colon"),
        ("limiters:\n  - api: 1/s\n", 1, "no leading `-`"),
        (API.encode() + "# größe\n".encode("cp1252"), 3, "save it as UTF-8"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_fix(mistake, content, line, fix):
    message = mistake(content)
    assert message.startswith(f"limits.yaml:{line}: ")
    assert fix in message
    assert "\n" not in message


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.yaml: cannot read the file: No such file"):
        load_settings(tmp_path / "gone.yaml", environ={})


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "limiters:\n", "limiters: {}\n"])
def test_nothing_to_serve_gives_the_shortest_command_that_works(mistake, content):
    assert mistake(content).endswith("ratelimit serve --limit api=100/minute")


def test_a_file_past_a_bound_is_refused(mistake):
    laughs = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
    chain = "a0: &a0 {}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: *a{i}}}\n" for i in range(MAX_DEPTH))
    assert "too large" in mistake(API + "#" * MAX_FILE_BYTES)
    assert "levels deep" in mistake("[" * 100 + "]" * 100)
    assert "levels deep" in mistake("- " * 1_000_000)
    assert "nesting depth" in mistake("[" * 1_000_000)
    assert "levels deep" in mistake(chain)
    assert "what aliases stand for" in mistake(laughs)


@pytest.mark.parametrize(
    "line",
    [
        "store: http://:hunter2@localhost",
        "store: redis://:hunter2@localhost:port",
        "store: redis://user:hunter2/x@localhost",
        "store: user:hunter2@localhost",
        "store: 'redis://:hunter2@localhost",
        "  store: redis://:hunter2@localhost",
        "listen: redis://:hunter2@localhost",
    ],
)
def test_a_mistake_does_not_show_the_password(mistake, line):
    assert "hunter2" not in mistake(f"{API}{line}\n")


def test_printed_settings_do_not_show_the_password(load):
    assert "hunter2" not in repr(load(API, store="redis://:hunter2@localhost"))


def test_flags_beat_variables_which_beat_the_file(load):
    file = "listen: file:1\nmax_keys: 1\nstore_prefix: file\nlimiters: {a: 1/s, b: 1/s, c: 1/s}"
    environ = {
        "RATELIMIT_LISTEN": "variable:2",
        "RATELIMIT_MAX_KEYS": "2",
        "RATELIMIT_STORE_PREFIX": "",
        "RATELIMIT_LIMIT": "b=2/s; c=2/s;",
    }
    settings = load(file, "c = 3/s", environ=environ, listen="unix:flag.sock", store=None)
    assert (settings.listen, settings.max_keys, settings.store_prefix) == ("unix:flag.sock", 2, "file")
    assert [each.text for each in settings.limiters.values()] == ["1/second", "2/second", "3/second"]


def test_a_variable_names_the_file_unless_a_flag_does(load):
    environ = {"RATELIMIT_CONFIG": str(EXAMPLE)}
    assert "login" in load_settings(environ=environ).limiters
    assert list(load(API, environ=environ).limiters) == ["api"]


def test_a_mistake_in_a_flag_or_a_variable_names_it(mistake):
    assert mistake(API, listen="nowhere").startswith("--listen: ")
    assert mistake(API, environ={"RATELIMIT_MAX_KEYS": "many"}).startswith("RATELIMIT_MAX_KEYS: ")
    assert mistake(API, "b=fast").startswith("--limit 'b': 'fast' is not a limit")
    assert mistake(API, "b=1/s", "b=2/s").startswith("--limit: 'b' is repeated")
    for text in ("1/s", "=1/s", "a=1/s,b=2/s"):
        assert "NAME=LIMIT" in mistake(API, text)


@pytest.mark.parametrize(
    "line", ["max_keys: 10000000000000", "store_timeout: 0.0001ms", "limiters: {api: 5/0.5ms}"]
)
def test_a_value_that_a_store_would_refuse_is_refused_with_its_line(mistake, line):
    assert mistake(line, "other=1/s").startswith("limits.yaml:1: ")


def test_two_limits_for_one_name_in_the_variable_are_called_two():
    with pytest.raises(ConfigError, match=r"'api'.* is 2 limits"):
        load_settings(environ={"RATELIMIT_LIMIT": "api=100/day;10/hour;404=1/s"})
