"""examples/llm. How much of the limit it uses depends on the machine, so only a run by hand judges that."""

import re
import subprocess
import sys

import pytest

from examples.llm.report import report
from examples.llm.upstream import Account, Call
from tests.support.files import ROOT


def account_after(calls):
    account = Account(minute=60)
    for call in calls:
        assert account.admit(call)
        account.in_flight -= 1
    return account


def test_the_job_survives_a_kill_with_no_refusal_and_serves_large_requests():
    command = [sys.executable, "-m", "examples.llm", "--minute", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert "upstream refusals: 0\n" in done.stdout, done.stderr
    assert "killed process 1 during a call" in done.stdout
    assert re.search(r"large requests served: [1-9]", done.stdout)
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("count", "tokens"), [(500, 1), (2, 100_000)])
def test_the_upstream_refuses_until_a_full_minute_has_passed(count, tokens):
    account = account_after([Call(30, 0, tokens)] * count)
    assert [account.admit(Call(at, 0, 1)) for at in (89.999, 90)] == [False, True]
    assert account.refusals == 1


def test_the_upstream_refuses_a_ninth_call_in_flight():
    account = Account(minute=60)
    assert [account.admit(Call(0, 0, 1)) for _ in range(9)] == [True] * 8 + [False]


@pytest.mark.parametrize(
    ("tokens", "small_calls", "refusals", "faults"),
    [
        (180_000, 2, 0, []),
        (180_000, 2, 1, ["the upstream refused calls"]),
        (179_000, 2, 0, ["under 90% of the binding limit was used"]),
        (180_000, 3, 0, ["large requests were starved"]),
    ],
)
def test_the_report_names_each_missed_target(tokens, small_calls, refusals, faults):
    account = account_after([Call(0, 0, tokens), *[Call(1, 1, 1)] * small_calls])
    account.refusals = refusals
    assert report(account, end=60, large=0, small=[1]) == faults
