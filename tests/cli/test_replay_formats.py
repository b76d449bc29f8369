"""The logs that `ratelimit replay` reads, and those that it refuses."""

import gzip
import json
import subprocess

import pytest

from tests.support.cli import assert_fails, run
from tests.support.server import COMMAND

AT = 1_741_078_800
TIME = "[04/Mar/2025:09:00:00 +0000]"
LINE = f'192.0.2.1 - - {TIME} "POST /login HTTP/1.1" 200 5\n'
CONFIG = """
limiters: {a: 1/hour}
sites:
  login: {rules: [{limiter: a, path: /login, methods: [POST]}]}
  keyed: {rules: [{limiter: a, key: "header:X-API-Key"}]}
"""


@pytest.fixture
def replay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "limits.yaml").write_text(CONFIG)

    def replay(log, *arguments, site=None):
        (tmp_path / "log").write_bytes(log if isinstance(log, bytes) else log.encode())
        limits = ("--config", "limits.yaml", "--site", site) if site else ("--limit", "1/hour")
        return run("replay", "log", *limits, *arguments, "--json")

    return replay


def assert_second_is_denied(outcome, key="192.0.2.1", at=AT):
    assert outcome.exit_code == 0, outcome.stderr
    report = json.loads(outcome.stdout)
    assert (report["requests"], report["denied"], report["skipped"]) == (2, 1, 0)
    assert (report["most_denied"][0]["key"], report["first_at"]) == (key, at)


@pytest.mark.parametrize(
    "line",
    [
        LINE,
        LINE.replace("\n", ' "http://a/" "b c" "-" rt=0.1\r\n'),
        LINE.replace("- -", "ident frank"),
        LINE.replace("- -", "- frank [the] user"),
        LINE.replace("09:00:00 +0000", "01:30:00 -0730"),
        LINE.replace(" HTTP/1.1", ""),
        LINE.replace("/login", '/login?q="a b"'),
        "example.org:443 " + LINE,
        "198.51.100.1, " + LINE,
        pytest.param("\0" * 600_000 + LINE, id="truncated in use"),
        '{"time_local": "04/Mar/2025:09:00:00 +0000", "ip": "192.0.2.1", "request": "POST /login"}\n',
        '{"ts": 1741078800.0, "request": {"remote_ip": "192.0.2.1", "method": "POST", "uri": "/login?a"}}\n',
        '{"@timestamp": "2025-03-04T09:00:00Z", "client.ip": "192.0.2.1", "verb": "POST", "URL": "/login"}\n',
    ],
)
def test_a_line_is_read(line, replay):
    assert_second_is_denied(replay(line * 2))
    assert_second_is_denied(replay(line * 2, site="login"))


@pytest.mark.parametrize("sent", [b"", b"-", rb"\x16\x03\x01", b"GET /\xff\xfe\0 HTTP/1.0", rb"GET /\"\\"])
def test_an_odd_request_still_counts(sent, replay):
    log = LINE.encode().replace(b"POST /login HTTP/1.1", sent) * 2
    assert_second_is_denied(replay(log))
    assert_second_is_denied(replay(log, site="keyed"))


@pytest.mark.parametrize(
    "log",
    [
        "time,ip,method,path\n{0},{1},POST,/login\n{0},{1},POST,/login",
        "\ufeffTime;Client IP;Request\r\n{0};{1};POST /login\r\n;;\r\n\r\n{0};{1};POST /login\r\n",
        'Requests, by day\n\nip\ttime\trequest\n{1}\t{0}\tPOST /login\n"{1}"\t"{0}"\t"POST /login"\n',
        'ua,time,ip,request\n"a,\n\nb",{0},{1},POST /login\nua,time,ip,request\nc"d,{0},{1},POST /login\n',
        "time,ip,request\r{0},{1},POST /login\r{0},{1},POST /login\r",
        "date,time,c-ip,cs-method,cs-uri-stem\n" + "2025-03-04,09:00:00,{1},POST,/login\n" * 2,
    ],
)
def test_csv_is_read(log, replay):
    assert_second_is_denied(replay(log.format("2025-03-04 09:00:00", "192.0.2.1"), site="login"))


@pytest.mark.parametrize(
    "time",
    [
        "1741078800.25",
        "1741078800250",
        "1741078800250000000",
        "2025-03-04T10:00:00.250000000+01:00",
        "2025/03/04 09:00:00.25 UTC",
        "04/Mar/2025:09:00:00.250",
        "04/Mar/2025:10:00:00.250 +01:00",
    ],
)
def test_a_time_is_read(time, replay):
    assert_second_is_denied(replay("time,ip\n" + f"{time},192.0.2.1\n" * 2), at=AT + 0.25)


@pytest.mark.parametrize("time", ["04/03/2025 09:00", "2025-03-04", "20250304090000", "45720.375", "nan"])
def test_a_time_that_could_be_misread_is_not_guessed(time, replay):
    assert_fails(replay(f"time,ip\n{time},192.0.2.1\n"), 2, f"line 2: the time '{time}' is in no known form")


def test_fields_and_the_form_of_times_can_be_named(replay):
    names = ["time=at", "address=who.is", "header:X-API-Key=k", "path=p"]
    options = ["--time-format", "%d/%m/%Y %H:%M", *(f"--field={name}" for name in names)]
    record = {"at": "04/03/2025 09:00", "ip": "a", "who": {"is": "192.0.2.1"}, "k": ["acme"], "p": "/"}
    for log in (
        f"{json.dumps(record)}\n" * 2,
        "at,ip,who.is,k,p\n" + "04/03/2025 09:00,a,192.0.2.1,acme,/\n" * 2,
    ):
        assert_second_is_denied(replay(log, *options))
        assert_second_is_denied(
            replay(log, *options, site="keyed"),
            "escaped:x-api-key%1F%1E%1E15c4561a479ac9d2368e46e0ae8cf2211df64b5961ed6aa805da2fc73301768b",
        )


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_or_standard_input_may_be_gzipped(pack, replay):
    log = pack(LINE.encode()) * 2
    assert_second_is_denied(from_file := replay(log))
    command = [COMMAND, "replay", "-", "--limit", "1/hour", "--json"]
    assert (
        subprocess.run(command, input=log, capture_output=True, check=True).stdout == from_file.stdout_bytes
    )


def test_unreadable_lines_are_counted_and_the_first_are_shown(replay):
    bad = [LINE[20:], LINE[:50] + "\n", LINE.replace("04/Mar", "31/Feb"), "x" * 10**6 + "\n", "?\n" * 6]
    report = json.loads(replay("".join([bad[0], LINE, "\n", *bad[1:], LINE * 9])).stdout)
    assert (report["requests"], report["skipped"]) == (10, 10)
    assert [one["line"] for one in report["first_skipped"]] == [1, 4, 5, 6, 7]
    assert report["first_skipped"][3]["text"] == "x" * 100


def test_a_broken_record_spoils_only_itself(replay):
    row, record = f'{AT},192.0.2.1,"a"\n', f'{{"ts": {AT}, "ip": "192.0.2.1"}}\n'
    for log in (
        f"ts,ip,ua\n{row}{AT}\n{row}{AT},,a\n{AT},192.0.2.1,a,b\n{row}",
        f'{record}{record[:9]}\n{record}{"[" * 10**5}\n{{"ts": {{}}}}\n{record}',
    ):
        report = json.loads(replay(log).stdout)
        assert (report["requests"], report["skipped"]) == (3, 3)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("Mar  4 09:00:00 host sshd[1]: Accepted, at last\n", "log: in no known format"),
        (bytes(range(256)) * 9, "log: in no known format"),
        (LINE.encode("utf-16"), "in UTF-8"),
        ("time,who\n1,2\n", "name one of 'time', 'who' with --field address=NAME"),
        ('{"a": {"b": 1}}\n', "name one of 'a.b' with --field time=NAME"),
        (gzip.compress(LINE.encode(), mtime=0)[:-9], "log: Compressed file ended"),
        (f"time,ip\r\n{AT},192.0.2.1\r\n".encode("utf-16"), "in UTF-8"),
    ],
    ids=range(7),
)
def test_a_file_that_cannot_be_read_is_an_error(log, cause, replay):
    assert_fails(replay(log), 2, cause)


def test_a_site_needs_the_fields_that_its_rules_read(replay):
    assert_second_is_denied(replay("ts,ip\n" + f"{AT},192.0.2.1\n" * 2, site="keyed"))
    assert_fails(replay(f"ts,ip,path\n{AT},192.0.2.1,/login\n", site="login"), 2, "--field method=NAME")
    assert_fails(replay(f"ts,ip\n{AT},192.0.2.1\n", site="login"), 2, "--field path=NAME")


def test_objects_that_share_a_line_are_not_lost_in_silence(replay):
    record = f'{{"ts": {AT}, "ip": "192.0.2.1"}}'
    report = json.loads(replay(f"{record}\n{record}{record}\n{record} \n").stdout)
    assert (report["requests"], report["skipped"]) == (2, 1)


def test_a_time_format_that_repeats_a_directive_is_an_error(replay):
    assert_fails(replay(LINE, "--time-format", "%d %d"), 2, "does not fit '%d %d'")


def test_a_log_is_not_read_twice_under_two_names(replay):
    assert_fails(replay(LINE, "./log"), 2, "given twice")


def test_the_logs_of_many_servers_are_merged_in_order(replay, tmp_path):
    names = [f"server{n}" for n in range(100)]
    for name in names:
        (tmp_path / name).write_text("ts,ip\n" + "".join(f"{AT + n},{name}\n" for n in range(1000)))
    report = json.loads(run("replay", *names, "--limit", "1/second", "--json").stdout)
    assert (report["requests"], report["denied"], report["late"]) == (100_000, 0, 0)


def test_the_end_of_daylight_saving_is_no_step_back(replay):
    times = "01:30:00 -0400", "01:10:00 -0500", "01:30:00 -0500"
    log = "".join(LINE.replace(TIME, f"[02/Nov/2025:{time}]") for time in times)
    (denied,) = json.loads(replay(log).stdout)["most_denied"]
    assert (denied["denied"], denied["first_denied_at"]) == (1, 1_762_063_800)


def test_an_empty_log_has_no_requests(replay):
    report = json.loads(replay("\n", "--suggest", "--html", "page.html").stdout)
    assert (report["requests"], report["keys"], report["suggestions"]) == (0, 0, [])


ISO = "2025-03-04T09:00:00.000Z"
PROXIED = LINE.replace("192.0.2.1", "10.0.0.5")
CADDY = {
    "ts": AT,
    "logger": "http.log.access.log0",
    "msg": "handled request",
    "request": {"remote_ip": "203.0.113.9", "client_ip": "192.0.2.1", "method": "POST", "uri": "/login"},
}
TRAEFIK = {"ClientAddr": "203.0.113.9:1", "ClientHost": "192.0.2.1", "StartUTC": ISO}
GATEWAY = {"start_time": ISO, "downstream_remote_address": "192.0.2.1:1", "method": "POST"}
ENVOY = f'[{ISO}] "POST /login HTTP/2" 200 - 0 5 3 2 "192.0.2.1" "a b" "id" "example.org" "10.0.0.9:80"'
BALANCER = (
    f'{ISO} lb 192.0.2.1:4000 10.0.0.9:80 0.0 0.1 0.0 200 200 9 5 "POST http://a:80/login HTTP/1.1" "b" - -'
)
HAPROXY = (
    "192.0.2.1:4000 [04/Mar/2025:09:00:00.000] in app/a 0/0/1/2/3 200 5 - - ---- 1/1/0/0/0 0/0 "
    '{a b|c} "POST /login HTTP/1.1"'
)
WRAPPERS = {
    "bare": lambda text: text,
    "docker": lambda text: json.dumps({"log": text + "\n", "stream": "stdout", "time": ISO}),
    "node": lambda text: f"{ISO} stdout P {text[:9]}\n{ISO} stdout F {text[9:]}",
    "kubectl": lambda text: f"[pod/web-1/app] {ISO} {text}",
    "compose": lambda text: f"web-1  | {text}",
    "syslog": lambda text: f"Mar  4 09:00:00 host app[7]: {text}",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "lines",
    [
        *([line] * 2 for line in (LINE.strip(), ENVOY, BALANCER, f"h2 {BALANCER}", HAPROXY)),
        [json.dumps(one) for one in (CADDY, CADDY | {"logger": "http.log.error"}, {"msg": "up"}, CADDY)],
        [json.dumps(TRAEFIK | {"RequestMethod": "POST", "RequestPath": "/login"})] * 2,
        [json.dumps(GATEWAY | {"x-envoy-origin-path": "/login"})] * 2,
        [
            "#Version: 1.0",
            "#Fields: date time c-ip cs-method cs-uri-stem",
            "2025-03-04\t09:00:00\t192.0.2.1\tPOST\t/login",
            "#Fields: date time s-ip cs-method cs-uri-stem c-ip",
            "2025-03-04 09:00:00 10.0.0.9 POST /login 192.0.2.1",
        ],
    ],
    ids=["common", "envoy", "elb", "alb", "haproxy", "caddy", "traefik", "envoy gateway", "w3c"],
)
def test_each_format_is_read_in_each_wrapper(lines, wrapper, replay):
    log = "\n".join(map(WRAPPERS[wrapper], lines))
    assert_second_is_denied(replay(log))
    assert_second_is_denied(replay(log, site="login"))


@pytest.mark.parametrize(
    "line",
    [
        PROXIED.replace("\n", ' "-" "a" "198.51.100.1, 192.0.2.1"\n'),
        LINE.replace("\n", ' "-" "a" "198.51.100.1"\n'),
        "192.0.2.1 " + PROXIED,
        "192.0.2.1, " + PROXIED,
        "192.0.2.1, 10.0.0.4 " + PROXIED,
        "- " + LINE,
        PROXIED.replace("\n", ' 0.1 "-" "a" rt=2 "192.0.2.1"\n'),
        f'{{"ts": {AT}, "remote_addr": "192.0.2.1", "client_ip": "-"}}\n',
        "203.0.113.9:80 " + LINE,
        f'{{"ts": {AT}, "remote_addr": "10.0.0.5", "http_x_forwarded_for": "192.0.2.1"}}\n',
    ],
)
def test_the_key_is_the_client_behind_a_private_proxy(line, replay):
    assert_second_is_denied(replay(line * 2))


def test_a_public_proxy_or_a_field_of_a_text_log_can_be_named(replay):
    log = LINE.replace("\n", ' "-" "a" "198.51.100.1"\n') * 2
    for option in "--trusted-proxy=192.0.2.0/24", "--field=address=http_x_forwarded_for":
        assert_second_is_denied(replay(log, option), "198.51.100.1")


@pytest.mark.parametrize(
    "layout",
    [
        (
            """'$host ($status) [$time_local] $http_x_forwarded_for '\n"""
            """  '$remote_addr "$request_method $uri$args"';"""
        ),
        r"%v (%>s) %t %{X-Forwarded-For}i %h \"%m %U%q\"",
    ],
)
def test_a_format_can_be_given_as_its_server_spells_it(layout, replay):
    log = f'example.org (200) {TIME} 192.0.2.1, 10.0.0.4 10.0.0.5 "POST /login?a"\n' * 2
    assert_second_is_denied(replay(log, "--log-format", layout))
    assert_second_is_denied(replay(log, "--log-format", layout, site="login"), "10.0.0.5")


def test_a_log_that_is_mostly_skipped_is_an_error(replay):
    assert_fails(replay(LINE + "?\n" * 2), 2, "2 of 3 lines cannot be read; line 2")
    assert_fails(replay(ENVOY.replace("192.0.2.1", "-")), 2, "no address")


def test_each_line_that_an_open_quote_swallows_is_counted(replay):
    row = f"{AT},192.0.2.1,a\n"
    report = json.loads(replay(f'ts,ip,ua\n{row * 3}{AT},192.0.2.1,"a\n{row * 2}').stdout)
    assert (report["requests"], report["skipped"], report["first_skipped"][0]["line"]) == (3, 3, 5)


def caddy(peer, client, forwarded=None):
    headers = {"X-Forwarded-For": [forwarded]} if forwarded else {}
    request = CADDY["request"] | {"remote_ip": peer, "client_ip": client, "headers": headers}
    return json.dumps(CADDY | {"request": request}) + "\n"


@pytest.mark.parametrize("upstream", ["10.1.1.1:8080", "10.1.1.1:80, 10.1.1.2:80", "[fd00::1]:80"])
def test_an_upstream_is_not_taken_for_the_client(upstream, replay):
    assert_second_is_denied(replay(PROXIED.replace("\n", f' "-" "a" "{upstream}"\n') * 2), "10.0.0.5")


@pytest.mark.parametrize("end", ['"-" "a" {}', '"-" "a" "example.org" "{}"', "{}", '"{}"', '"-" "a" {} 0.1'])
@pytest.mark.parametrize(("sent", "key"), [("a, 192.0.2.1", "192.0.2.1"), ("2001:db8::1", "2001:db8::/64")])
def test_a_forwarded_address_is_found_at_the_end_of_a_line(end, sent, key, replay):
    assert_second_is_denied(replay(PROXIED.replace("\n", f" {end.format(sent)}\n") * 2), key)


def test_a_named_or_resolved_address_is_used_as_given(replay):
    named = "--field=address=remote_addr"
    for line in (
        PROXIED.replace("\n", ' "-" "a" "192.0.2.1"\n'),
        f'{{"ts": {AT}, "remote_addr": "10.0.0.5", "http_x_forwarded_for": "192.0.2.1"}}\n',
    ):
        assert_second_is_denied(replay(line * 2, named), "10.0.0.5")
        assert_second_is_denied(
            replay(line * 2, named, "--field=header:X-Forwarded-For=http_x_forwarded_for")
        )
    assert_second_is_denied(replay(caddy("10.0.0.1", "10.0.0.5", "192.0.2.1, 10.0.0.5") * 2), "10.0.0.5")


def test_the_fields_of_a_combined_log_have_the_names_of_nginx(replay):
    listed = (
        "there are 'server_name', 'remote_addr', 'time_local', 'request', 'status', 'http_referer', 'http_"
    )
    assert_fails(replay(LINE, "--field=address=who"), 2, listed)


def test_a_header_that_caddy_logs_late_is_read(replay):
    log = caddy("10.0.0.5", "10.0.0.5") * 1000 + caddy("10.0.0.5", "10.0.0.5", "192.0.2.1")
    assert json.loads(replay(log).stdout)["keys"] == 2


def test_a_key_that_may_be_a_proxy_is_pointed_out(replay):
    def warnings(log, *options):
        return json.loads(replay(log, *options).stdout)["warnings"]

    cdn = "".join(LINE.replace("\n", f' "-" "a" "198.51.100.{n}"\n') for n in range(4))
    for log, key in (cdn, "192.0.2.1"), (PROXIED * 2 + LINE, "10.0.0.5"):
        (warning,) = warnings(log)
        assert all(word in warning for word in (key, "--trusted-proxy", "--log-format"))
    assert warnings(cdn, "--trusted-proxy=192.0.2.1") == warnings(LINE * 4) == warnings(PROXIED + LINE) == []


@pytest.mark.parametrize(
    ("layout", "sent"),
    [
        ('$remote_addr [$time_local] "$request_method $scheme://$host$request_uri"', "http://a.org"),
        ('$remote_addr [$time_local] "$request_method $host:$server_port$request_uri"', "a.org:80"),
        ('%h %t "%m %v%U"', "a.org"),
        (r'"%h %t \"%r\""', ""),
        (r'"%h %t \"%r\"" short', ""),
    ],
)
def test_a_format_may_join_a_url_or_keep_its_outer_quotes(layout, sent, replay):
    log = f'192.0.2.1 {TIME} "POST {sent}/login?next=http://b:1/"\n' * 2
    assert_second_is_denied(replay(log, "--log-format", layout, site="login"))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_messages_of_nginx_are_no_faults(wrapper, replay):
    lines = [
        "/docker-entrypoint.sh: Configuration complete; ready for start up",
        *["2025/03/04 09:00:00 [notice] 1#1: start worker process 30"] * 20,
        *[LINE.strip()] * 2,
    ]
    assert_second_is_denied(replay("\n".join(map(WRAPPERS[wrapper], lines))))
