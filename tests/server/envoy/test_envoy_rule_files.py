"""Rule files load as envoyproxy/ratelimit loads them, and slips get a warning."""

import pytest

from ratelimit import ConfigError
from tests.support.internals import load_rules

HEAD = "domain: edge\ndescriptors:\n"
USER = HEAD + "- {key: user, rate_limit: {unit: day, requests_per_unit: 5}}\n"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "rules.yaml").write_text(text)
        return load_rules(tmp_path, ["api"])

    return load


def only_rule(files):
    (rule,) = files.domains["edge"].rules
    return rule


@pytest.mark.parametrize("spelling", ["007", "no", "On", "0x1F", "1_000", "12:30", "2031-04-05", "1.10"])
def test_a_value_keeps_its_spelling(load, spelling):
    assert only_rule(load(f"{HEAD}- key: k\n  value: {spelling}\n")).value == spelling


@pytest.mark.parametrize(("spelling", "count"), [("1_000", 1000), ("0x10", 16), ("010", 8), ("~", 0)])
def test_a_count_reads_as_in_go(load, spelling, count):
    assert only_rule(load(USER.replace("5", spelling))).rate_limit.count == count


@pytest.mark.parametrize(("spelling", "on"), [("y", True), ("ON", True), ("No", False), ("null", False)])
def test_a_flag_reads_as_in_go(load, spelling, on):
    assert only_rule(load(f"{HEAD}- {{key: k, shadow_mode: {spelling}}}")).shadow_mode is on


@pytest.mark.parametrize(
    "rule",
    [
        "{key: k, rate_limit: {unit: day, requests_per_unit: '5'}}",
        "{key: k, rate_limit: {unit: day, requests_per_unit: 5.0}}",
        "{key: k, rate_limit: {unit: day, requests_per_unit: 4294967296}}",
        "{key: k, rate_limit: {unit: day, unlimited: true}}",
        "{key: k, rate_limit: {unit: day, replaces: [x]}}",
        "{key: k, rate_limit: {unit: day, name: x, replaces: [{name: x}]}}",
        "{key: k, shadow_mode: 'true'}",
        "{key: k, shadow_mode: 1}",
        "{key: k, shadow_mode: ''}",
        "{key: k, shadow_mode: !!str true}",
        "{key: k, metadata: [1]}",
        "{key: k, descriptors: [{key: j}, {key: j, value: ''}]}",
        "{key: k, limiter: apj}",
        "{key: k, limiter: api, rate_limit: {unit: day}}",
        "{key: k, debt: true}",
        "{key: k, rate_limit: {unit: day, descriptors: [{kee: x}]}}",
        "{key: k, replaces: [{rate_limit: {unti: day}}]}",
        "text",
    ],
)
def test_a_mistake_names_its_file_and_line(load, rule):
    with pytest.raises(ConfigError, match=r"rules\.yaml:3: "):
        load(f"{HEAD}- {rule}\n")


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (USER.replace("unit: day", "unit: day, shadow_mode: true"), "no effect"),
        (USER.replace("unit: day", "unit: day, descriptors: [{key: j, metadata: {any: 1}}]"), "no effect"),
        (USER.replace("requests_per_unit: 5", "requests_per_unit: 9, requests_per_unit: 5"), "repeated"),
        (USER + "---\ndomain: other\n", "second document"),
        (USER + "---\nnot: [closed\n", "not valid YAML"),
        (USER.replace("key: user", "key: user, metadata: {a: {b: 1, b: 2}}"), "repeated"),
        (USER.replace("unit: day", "unit: day, replaces: [{name: gone}]"), "'gone'"),
    ],
)
def test_a_slip_that_the_reference_accepts_loads_with_a_warning(load, text, warning):
    files = load(text)
    assert (only_rule(files).rate_limit.count, only_rule(files).shadow_mode) == (5, False)
    assert [warning in line and "rules.yaml:" in line for line in files.warnings] == [True]


def test_anchors_merge_and_metadata_is_typed(load):
    files = load(f"{HEAD}- &a {{key: a, metadata: {{n: 1.5, l: [yes, '2', 3]}}}}\n- {{<<: *a, key: b}}")
    assert files.domains["edge"].match([("b", "any")])[0].metadata == {"n": 1.5, "l": [True, "2", 3]}


@pytest.mark.parametrize("ignore_dot_files", [True, False])
def test_a_config_map_with_a_readme_loads_once(tmp_path, ignore_dot_files):
    (tmp_path / "..2031_01_01").mkdir()
    (tmp_path / "..data").symlink_to("..2031_01_01")
    for name, text in {"rules": USER, "README.md": "Our limits: *see* the wiki"}.items():
        (tmp_path / "..data" / name).write_text(text)
        (tmp_path / name).symlink_to(f"..data/{name}")
    files = load_rules(tmp_path, [], ignore_dot_files=ignore_dot_files)
    assert (only_rule(files).key, len(files.warnings)) == ("user", 1)


def test_merged_domains_join_their_rules_but_may_not_clash(tmp_path):
    (tmp_path / "a.yaml").write_text(USER)
    (tmp_path / "b.yaml").write_text(USER.replace("user", "team"))
    rules = load_rules(tmp_path, [], merge_domains=True).domains["edge"].rules
    assert [rule.key for rule in rules] == ["user", "team"]
    (tmp_path / "c.yaml").write_text(USER)
    with pytest.raises(ConfigError, match=r"c\.yaml:3: "):
        load_rules(tmp_path, [], merge_domains=True)


def test_an_alias_means_the_latest_anchor_of_its_name(load):
    files = load(f"{HEAD}- {{key: &n a}}\n- {{key: &n b}}\n- {{key: c, value: *n}}")
    assert files.domains["edge"].rules[2].value == "b"


def test_only_the_first_document_counts_even_when_it_is_empty(load):
    with pytest.raises(ConfigError, match="domain is missing"):
        load(f"---\n---\n{USER}")


@pytest.mark.parametrize("name", ["rules.yaml~", "a.bak", "limits.md", "limits.txt"])
def test_a_file_named_like_a_backup_counts_only_with_a_domain_of_its_own(load, tmp_path, name):
    (tmp_path / name).write_text(USER.replace("5", "9"))
    files = load(USER)
    assert only_rule(files).rate_limit.count == 5
    assert [f"{name}:1: skipped" in line for line in files.warnings] == [True]
    assert only_rule(load("domain: other")).rate_limit.count == 9


def test_merging_joins_a_file_named_like_a_note_but_not_a_backup(tmp_path):
    for name, key in ("a.yaml", "user"), ("a.txt", "team"), ("a.bak", "old"), ("a.txt~", "team"):
        (tmp_path / name).write_text(USER.replace("user", key))
    rules = load_rules(tmp_path, [], merge_domains=True).domains["edge"].rules
    assert [rule.key for rule in rules] == ["team", "user"]


def test_a_backup_does_not_take_the_domain_of_a_file_named_like_a_note(tmp_path):
    (tmp_path / "rules.bak").write_text(USER.replace("5", "9"))
    (tmp_path / "rules.txt").write_text(USER)
    assert only_rule(load_rules(tmp_path, [])).rate_limit.count == 5


@pytest.mark.parametrize("text", [USER + "- {key: open", "domain: [edge]", "domain:\n  edge\n{"])
def test_a_broken_rule_file_named_like_a_note_is_refused(tmp_path, text):
    (tmp_path / "rules.txt").write_text(text)
    with pytest.raises(ConfigError, match=r"rules\.txt:\d"):
        load_rules(tmp_path, [])


def test_a_broken_backup_and_a_readme_with_an_example_are_skipped(load, tmp_path):
    (tmp_path / "rules.yaml~").write_text(USER + "- {key: open")
    (tmp_path / "README.md").write_text("Write rules so:\n\n```yaml\ndomain: example\n```\n")
    assert ["skipped" in line for line in load(USER).warnings] == [True, True]


@pytest.mark.parametrize("count", ["", ", requests_per_unit: ", ", requests_per_unit: null"])
def test_a_limit_without_a_count_warns_that_it_denies_all(load, count):
    (warning,) = load(USER.replace(", requests_per_unit: 5", count)).warnings
    assert "denies every request" in warning


def test_a_limiter_rule_carries_its_switches(load):
    rule = only_rule(load(HEAD + "- {key: k, limiter: api, debt: true}"))
    assert (rule.limiter, rule.rate_limit, rule.debt, rule.refunds) == ("api", None, True, False)
    with pytest.raises(ConfigError, match=r":3: .*belongs on a rule"):
        load(HEAD + "- {key: k, rate_limit: {limiter: api}}")


@pytest.mark.parametrize(
    ("entries", "chosen"),
    [
        ([("k", "aba")], ["aba"]),
        ([("k", "abba")], ["a*a"]),
        ([("k", "abc")], ["ab*"]),
        ([("k", "a")], [""]),
        ([("k", "a"), ("j", "x")], ["", ""]),
        ([("k", "aba"), ("j", "x")], []),
        ([("K", "a")], []),
    ],
)
def test_exact_beats_the_first_wildcard_beats_any_value_without_backtracking(load, entries, chosen):
    rules = "- {key: k, descriptors: [{key: j}]}\n"
    rules += "".join(f"- {{key: k, value: {value}}}\n" for value in ["a*a", "ab*", "aba"])
    assert [rule.value for rule in load(HEAD + rules).domains["edge"].match(entries)] == chosen


def test_a_tag_outranks_quotes(load):
    rule = only_rule(load(USER.replace("5}", "!!int '5'}, shadow_mode: !!bool 'true'")))
    assert (rule.rate_limit.count, rule.shadow_mode) == (5, True)


@pytest.mark.parametrize(
    ("later", "count", "unit"),
    [
        ("rate_limit: {unit: hour}", 5, "hour"),
        ("rate_limit: {requests_per_unit: 7}", 7, "day"),
        ("rate_limit: ~, rate_limit: {unit: hour}", 0, "hour"),
        ("rate_limit: {unlimited: true}", 0, None),
    ],
)
@pytest.mark.parametrize("earlier", ["%s", "<<: {%s}"])
def test_a_repeated_rate_limit_adds_to_the_earlier(load, earlier, later, count, unit):
    first = earlier % "rate_limit: {unit: day, requests_per_unit: 5}"
    limit = only_rule(load(f"{HEAD}- {{key: k, {first}, {later}}}")).rate_limit
    assert (limit.count, limit.unit and limit.unit.name) == (count, unit)


def test_repeated_metadata_adds_to_the_earlier(load):
    rule = only_rule(load(HEAD + "- {key: k, metadata: {a: 1, b: 1}, metadata: {b: 2}}"))
    assert rule.metadata == {"a": 1, "b": 2}
