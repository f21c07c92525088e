"""The SQLite file: what survives, what it is limited to, and what happens when it fails."""

import contextlib
import os
import re
import signal
import sqlite3
import time
from pathlib import Path

import pytest

from gpumemd.daemon.storage import database
from gpumemd.daemon.storage.database import FILE_NAME, Database
from gpumemd.model import Exit, Incident, Owner
from gpumemd.selection import Selection
from harness import wait_for


def record_incident(daemon, name="job"):
    daemon.put(name, ooms=[{"requested_bytes": 1}])
    return wait_for(lambda: [each for each in daemon.get("/v1/incidents") if each["name"] == name])[0]


def sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def test_what_was_shown_survives_a_kill_and_is_private(daemon, serve):
    shown = daemon.get(f"/v1/incidents/{record_incident(daemon)['id']}")
    daemon.stop(signal.SIGKILL)
    assert serve().get(f"/v1/incidents/{shown['id']}") == shown
    assert [path.stat().st_mode & 0o777 for path in (daemon.state_dir, daemon.state_dir / FILE_NAME)] == [
        0o700,
        0o600,
    ]


def test_a_file_of_schema_1_opens_whole(tmp_path):
    sql(tmp_path / FILE_NAME, Path(__file__).with_name("schema-1.sql").read_text())
    with contextlib.closing(Database(tmp_path)) as stored:
        [summary], [ended] = stored.incidents(Selection()), stored.exits(Selection())
        incident = stored.incident(summary.id)
    assert (incident.cause, incident.owner.slurm_job, ended.name) == ("neighbor", "4242", "finetune.py")
    assert incident.culprit_pid in {holder.pid for holder in incident.holders}
    assert incident.timeline[0].bytes


def damage_the_middle(path):
    Database(path.parent).close()
    with open(path, "r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 8192)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b"not a database, " * 1000), "not a database"),
        (damage_the_middle, "damaged|malformed"),
        (lambda path: sql(path, "CREATE TABLE future (x); PRAGMA user_version = 99"), "newer"),
        (lambda path: sql(path, "CREATE TABLE other (x)"), "another program's"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_alone(spoil, cause, gpu, serve, scratch):
    path = scratch / "state" / FILE_NAME
    path.parent.mkdir()
    spoil(path)
    before = path.read_bytes()
    daemon = serve()
    record_incident(daemon)
    assert daemon.wait_for_metric("store_up", 0).value("gpu_up") == 1
    daemon.stop()
    [line] = [line for line in daemon.log.splitlines() if FILE_NAME in line]
    assert re.search(cause, line)
    assert path.read_bytes() == before


@pytest.mark.namespaces
@pytest.mark.parametrize("trouble", ["mount -o remount,ro $0", "cat /dev/zero > $0/filler 2> /dev/null"])
def test_a_full_or_read_only_disk_stops_nothing(trouble, gpu, serve, scratch):
    (scratch / "state").mkdir()
    script = f'mount -t tmpfs -o size=1m none $0; {trouble}; exec "$@"'
    daemon = serve(prefix=["unshare", "--mount", "sh", "-c", script, scratch / "state"])
    record_incident(daemon)
    assert daemon.wait_for_metric("store_up", 0).value("gpu_up") == 1


def test_records_wait_out_a_locked_file_while_scrapes_go_on(daemon, serve):
    record_incident(daemon, "before")
    with contextlib.closing(sqlite3.connect(daemon.state_dir / FILE_NAME)) as other:
        other.execute("BEGIN IMMEDIATE")
        daemon.put("during", ooms=[{}])
        daemon.wait_for_metric("store_up", 0)
        assert len(daemon.get("/v1/incidents")) == 2
    daemon.wait_for_metric("store_up", 1)
    daemon.stop(signal.SIGKILL)
    assert [each["name"] for each in serve().get("/v1/incidents")] == ["during", "before"]


def incident_of(user, when):
    return Incident(
        id=os.urandom(4).hex(), kind="oom", time=when, last_time=when, owner=Owner(user), verdict=""
    )


@pytest.mark.parametrize(("limit", "value"), [("MOST_INCIDENTS", 10), ("MOST_INCIDENT_BYTES", 1500)])
def test_one_user_cannot_push_anothers_incidents_out(limit, value, tmp_path, monkeypatch):
    monkeypatch.setattr(database, limit, value)
    now = time.time()
    with contextlib.closing(Database(tmp_path)) as stored:
        stored.write([incident_of("quiet", now - 1000)], [])
        stored.write([incident_of("noisy", now - age) for age in range(100)], [])
        kept = stored.incidents(Selection())
    assert 5 < len(kept) < 20
    assert (kept[0].time, kept[-1].owner.user) == (now, "quiet")


def test_exits_are_limited_by_age_and_number(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "MOST_EXITS", 3)
    now = time.time()
    ages = {1: 4, 2: 3, 3: 2, 4: 1, 5: database.KEEP_SECONDS + 60}
    with contextlib.closing(Database(tmp_path)) as stored:
        stored.write(
            [],
            [
                Exit(pid=pid, owner=Owner(), gpus=(0,), first_seen_at=0, ended_at=now - age)
                for pid, age in ages.items()
            ],
        )
        assert [each.pid for each in stored.exits(Selection())] == [4, 3, 2]
