"""What the terminal says of records, without a daemon."""

import re
from dataclasses import replace
from typing import get_args

import pytest
from scenes import caught_failure, job_record, leak_and_idler

from gpumemd.accounting.job_wording import HOST_MEASURES, JOB_STATES
from gpumemd.accounting.rows import for_views
from gpumemd.accounting.wording import CAUSES, KINDS
from gpumemd.cli.views.incident_text import account, listing
from gpumemd.cli.views.job_list import job_list
from gpumemd.cli.views.job_report import job_report
from gpumemd.cli.views.narrowing import Narrowing
from gpumemd.cli.views.nodes import Answer, Survey
from gpumemd.cli.views.orders import RowOrder
from gpumemd.cli.views.overview import overview
from gpumemd.cli.views.whole_job import WholeJob
from gpumemd.model import Cause, HostMeasure, IncidentKind, JobEnding, JobGpu, JobProcess
from gpumemd.units import GIB

SNAPSHOT, CAUGHT = caught_failure()


def text_of(lines, colour=None):
    def is_wanted(part):
        return not colour or colour in str(part.style)

    return "\n".join("".join(part.text for part in line if is_wanted(part)) for line in lines).strip()


def top(snapshot, width=200, by="gpu"):
    return overview(Survey([Answer("node7", "", snapshot)]), Narrowing(), RowOrder(by), width)


def record(node, **fields):
    return Answer(node, node, job_record(id=node, **fields))


def test_every_kind_and_cause_has_words():
    assert set(get_args(Cause)) == set(CAUSES)
    assert set(get_args(IncidentKind)) <= set(KINDS)
    assert {"running", "ended", *get_args(JobEnding)} == set(JOB_STATES)
    assert set(get_args(HostMeasure)) == set(HOST_MEASURES)


def test_top_shows_ranks_workers_and_problems():
    text = text_of(top(SNAPSHOT).processes)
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
    lines = top(for_views(SNAPSHOT, incidents)).gpus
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


def test_top_tells_when_the_last_sample_is_old():
    assert "STALE" not in text_of(top(replace(SNAPSHOT, time=2)).status)
    assert "STALE: the last sample is 9 s old." in text_of(top(replace(SNAPSHOT, time=10)).status)


def test_top_shows_growth_and_idle_time():
    _, gpus, processes = top(leak_and_idler())
    assert text_of(gpus, "yellow").count("is full in") == 1
    assert "GPU 0 is full in 12 min: leak.py (PID 1) grows 2.0 GiB/min." in text_of(gpus)
    assert re.search(r"leak.py .* \+2.0 GiB +12 min +- +90%", text_of(processes))
    assert re.search(
        r"unknown .* -\n.*pausing .* idle 30 s\n.*notebook .* idle 2 h 5 min", text_of(processes)
    )
    assert re.findall("idle.*", text_of(processes, "yellow")) == ["idle 2 h 5 min"]


@pytest.mark.parametrize(
    ("by", "column", "names"),
    [
        ("idle", "BUSY", ["notebook", "pausing", "drip.py", "leak.py", "unknown"]),
        ("growth", "GROWTH/MIN", ["leak.py", "drip.py", "notebook", "unknown", "pausing"]),
    ],
)
def test_a_narrow_top_keeps_the_column_that_it_is_sorted_by(by, column, names):
    heading, *rows = text_of(top(leak_and_idler(), 60, by).processes).splitlines()
    assert {"USER", "MEMORY", "LIVE", "BUSY", column} <= set(heading.split())
    assert [name for row in rows for name in names if name in row] == names


@pytest.mark.parametrize("ending", [None, "completed"])
def test_a_job_that_caught_its_failures_does_not_read_like_a_crash(ending):
    job = record("node7", ending=ending, incidents=(CAUGHT.id, "0ddba11"))
    report = list(job_report(WholeJob([job]), [CAUGHT], 80))
    assert re.search(r"2 incidents.*caught OOM.*Not shown: 0ddba11", text_of(report), re.S)
    assert text_of([*report, *job_list([job], False, 200)], "red") == ""


def test_a_report_has_limits_unused_gpus_ranks_and_unwatched_time():
    used = JobGpu(
        gpu=0, capacity_bytes=80 * GIB, peak_bytes=40 * GIB, peak_live_bytes=16 * GIB, needed_bytes=24 * GIB,
        mean_utilization_ratio=0.5, held_seconds=3600, idle_seconds=600, used=True,
    )  # fmt: skip
    processes = [JobProcess(pid=pid, rank=pid, running=False, peak_gpu_bytes=pid) for pid in range(20)]
    processes[0] = replace(processes[0], exit_status=1)
    job = record(
        "node7", ending="failed", exit_status=1, gpus=(used, JobGpu(gpu=1, held_seconds=9, used=False)),
        peak_host_bytes=GIB, host_limit_bytes=8 * GIB, host_measure="working_set", unwatched_seconds=90,
        ranks=(0, 1, 2, 5, 7, 8), process_count=300, processes=processes,
    )  # fmt: skip
    text = text_of(job_report(WholeJob([job]), [], 180))
    for pattern in [
        r"^Slurm job 7  failed \(exit status 1\)",
        r"Ended .*, after 1 h\n",
        r"Processes +300 on GPUs, ranks 0-2, 5, 7-8\n",
        r"Host peak +1.0 GiB of a limit of 8.0 GiB \(its cgroup's working set\)",
        r"Unwatched +1 min 30 s",
        r"0  █{6}▓{3}▒{6}·{15}  24.0 GiB +16.0 GiB +40.0 GiB +80.0 GiB +50% +10 min",
        r"1 [- ]+unused",
        r"0 +- +0 +0 B +exit status 1 *\n +5 .*and 284 more",
    ]:
        assert re.search(pattern, text, re.S), text


@pytest.mark.parametrize(
    ("parts", "state"),
    [
        ([{"ending": "killed"}, {"ending": "out_of_memory"}, {"ending": "completed"}], "out of memory"),
        ([{"ending": "completed"}, {}], "ended"),
        ([{"ending": "failed"}, {"running": True, "ended_at": None}], "running"),
    ],
)
def test_a_job_on_several_nodes_runs_while_a_part_does_and_ends_as_its_worst(parts, state):
    whole = WholeJob([record(f"node{i}", **part) for i, part in enumerate(parts)])
    assert text_of(job_report(whole, [], 200)).startswith(f"Slurm job 7  {state}\n")
    assert ("ended_at" in whole.data()) == (state != "running")
