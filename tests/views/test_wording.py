"""What the terminal says of records, without a daemon."""

import re
from dataclasses import replace
from typing import get_args

import pytest
from scenes import caught_failure

from gpumemd.accounting.rows import for_views
from gpumemd.accounting.wording import CAUSES, KINDS
from gpumemd.cli.views.incident_text import account, listing
from gpumemd.cli.views.overview import overview
from gpumemd.model import Cause, IncidentKind

SNAPSHOT, CAUGHT = caught_failure()


def text_of(lines, colour=None):
    def is_wanted(part):
        return not colour or colour in str(part.style)

    return "\n".join("".join(part.text for part in line if is_wanted(part)) for line in lines).strip()


def test_every_kind_and_cause_has_words():
    assert set(get_args(Cause)) == set(CAUSES)
    assert set(get_args(IncidentKind)) <= set(KINDS)


def test_top_shows_ranks_workers_and_problems():
    text = text_of(overview(SNAPSHOT, 200).processes)
    assert "train.py rank 0, worker" in text
    assert text.count("train.py (PID 7) reports a problem: the jax adapter failed") == 1


@pytest.mark.parametrize(
    ("newest_first", "red", "calm"),
    [
        ([(False, 5), (True, 1)], "", "caught 5 failed allocations"),  # The crash was before this daemon.
        ([(True, 1), (False, 9)], "had 1 failed allocation;", "caught 4 failed allocations"),
        ([(None, 5)], "had 5 failed allocations;", ""),
    ],
)
def test_top_is_red_only_for_failures_not_known_to_be_caught(newest_first, red, calm):
    incidents = [replace(CAUGHT, fatal=fatal, count=count) for fatal, count in newest_first]
    lines = overview(for_views(SNAPSHOT, incidents), 200).gpus
    assert re.findall(r"had .*;", text_of(lines, "red")) == [red] * bool(red)
    assert re.findall(r"caught .*allocations", text_of(lines)) == [calm] * bool(calm)


def test_a_caught_failure_does_not_read_like_a_crash():
    for lines in (list(listing([CAUGHT], 200)), list(account(CAUGHT, "", 200))):
        assert all(part in text_of(lines) for part in ("caught OOM", "leak", CAUGHT.advice))
        assert text_of(lines, "red") == ""
    assert re.search(
        r"MIG +MIG-1\nOutcome +the process caught it.*caught it +7.*same job +8 +- rank 1",
        text_of(lines),
        re.S,
    )
    crash = list(account(replace(CAUGHT, fatal=True), "", 200))
    assert text_of(crash, "red").split() == ["fatal", "OOM", "failed"]
