"""The SQLite file: what survives, what it is limited to, and what happens when it fails."""

import asyncio
import contextlib
import os
import re
import signal
import sqlite3
import time
from dataclasses import replace

import pytest

from gpumemd.daemon.storage import retention
from gpumemd.daemon.storage.database import FILE_NAME, Database
from gpumemd.daemon.storage.store import Store
from gpumemd.model import Exit, Holder, Incident, Job, Owner
from gpumemd.selection import Selection
from harness import gpumemd, wait_for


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
    monkeypatch.setattr(retention, limit, value)
    now = time.time()
    with contextlib.closing(Database(tmp_path)) as stored:
        stored.write([incident_of("quiet", now - 1000)], [])
        stored.write([incident_of("noisy", now - age) for age in range(100)], [])
        kept = stored.incidents(Selection())
    assert 5 < len(kept) < 20
    assert (kept[0].time, kept[-1].owner.user) == (now, "quiet")


def job_of(user, when):
    nothing = {
        "process_count": 0,
        "processes": (),
        "incidents": (),
        "gpus": (),
        "gpu_hours": 0,
        "gib_hours": 0,
    }
    return Job(
        id=os.urandom(6).hex(),
        owner=Owner(user),
        running=False,
        started_at=when,
        ended_at=when,
        summary="",
        **nothing,
    )


@pytest.mark.parametrize(("limit", "value"), [("MOST_JOBS", 10), ("MOST_JOB_BYTES", 2500)])
def test_one_user_cannot_push_anothers_jobs_out(limit, value, tmp_path, monkeypatch):
    monkeypatch.setattr(retention, limit, value)
    now = time.time()
    with contextlib.closing(Database(tmp_path)) as stored:
        stored.write([], [], [job_of("quiet", now - 1000)])
        stored.write([], [], [job_of("noisy", now - age) for age in range(100)])
        kept = stored.jobs(Selection())
    assert 5 < len(kept) < 20
    assert (kept[0].ended_at, kept[-1].ended_at) == (now, now - 1000)


def test_one_user_cannot_push_anothers_jobs_out_while_the_store_is_down(tmp_path):
    (tmp_path / "file").touch()

    async def run():
        store = Store(tmp_path / "file")
        store.save([], [], [job_of("quiet", 1), *(job_of("noisy", when) for when in range(2, 5102))])
        kept = await store.jobs(Selection(limit=10_000))
        await store.close()
        return [job.ended_at for job in kept]

    assert asyncio.run(run()) == [*range(5101, 102, -1), 1]


def test_exits_are_limited_by_age_and_number(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MOST_EXITS", 3)
    now = time.time()
    ages = {1: 4, 2: 3, 3: 2, 4: 1, 5: retention.KEEP_SECONDS + 60}
    with contextlib.closing(Database(tmp_path)) as stored:
        stored.write(
            [],
            [
                Exit(pid=pid, owner=Owner(), gpus=(0,), first_seen_at=0, ended_at=now - age)
                for pid, age in ages.items()
            ],
        )
        assert [each.pid for each in stored.exits(Selection())] == [4, 3, 2]


def exit_of(user, when, pid=1):
    return Exit(pid=pid, owner=Owner(user), gpus=(0,), first_seen_at=0, ended_at=when)


def test_one_user_cannot_push_anothers_exits_out(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MOST_EXITS", 5)
    now = time.time()
    with contextlib.closing(Database(tmp_path)) as stored:
        stored.write([], [exit_of("quiet", now - 1000), exit_of("quiet", now - 999)])
        stored.write([], [exit_of("noisy", now - age) for age in range(100)])
        assert [now - each.ended_at for each in stored.exits(Selection())] == [0, 1, 2, 999, 1000]


@pytest.mark.parametrize("wrong_by_days", [45, 20_000, -20_000])
def test_a_wrong_clock_at_start_deletes_nothing(wrong_by_days, tmp_path, monkeypatch):
    now = time.time()
    wrong = now + wrong_by_days * 86400
    for pid, clock in enumerate([now, wrong, wrong + 1, now + 2]):
        monkeypatch.setattr(time, "time", lambda clock=clock: clock)
        with contextlib.closing(Database(tmp_path)) as stored:
            stored.write([incident_of("a", clock)], [exit_of("a", clock, pid)])
            assert len(stored.incidents(Selection())) == len(stored.exits(Selection())) == pid + 1


def test_records_expire_while_the_daemon_runs(tmp_path, monkeypatch):
    now, uptime = time.time(), time.monotonic()
    with contextlib.closing(Database(tmp_path)) as stored:
        stored.write([incident_of("a", now)], [])
        for days, kept in ((29, 1), (31, 0)):
            monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
            monkeypatch.setattr(time, "monotonic", lambda days=days: uptime + days * 86400)
            stored.write([], [])
            assert len(stored.incidents(Selection())) == kept


@pytest.mark.parametrize("junk", ["x'00ff'", "CAST(x'ff' AS TEXT)", "'{}'", "7"])
def test_a_damaged_record_hides_no_other(junk, tmp_path, caplog):
    now = time.time()
    lost, halved, sound = (incident_of("a", now - age) for age in range(3))
    with contextlib.closing(Database(tmp_path)) as stored:
        stored.write(
            [lost, replace(halved, holders=()), sound], [exit_of("a", now - pid, pid) for pid in (1, 2)]
        )
        sql(
            tmp_path / FILE_NAME,
            f"""UPDATE incidents SET record = {junk}, whole = {junk} WHERE id = '{lost.id}';
                UPDATE incidents SET whole = {junk} WHERE id = '{halved.id}';
                UPDATE exits SET record = {junk} WHERE pid = 1""",
        )
        for _ in range(2):
            assert stored.incidents(Selection(limit=2)) == [halved, sound]
            assert [stored.incident(each.id) for each in (lost, halved, sound)] == [None, halved, sound]
            assert [each.pid for each in stored.exits(Selection(limit=1))] == [2]
        stored.write([], [exit_of("a", now, 3)])
        assert [each.pid for each in stored.exits(Selection())] == [3, 2]
    assert caplog.text.count("is damaged") == 3


def test_a_record_that_cannot_be_stored_is_logged_and_stops_no_other(tmp_path, caplog):
    now = time.time()
    with contextlib.closing(Database(tmp_path)) as stored:
        stored.write([], [exit_of("\udcff", now), exit_of("a", now, 2**64), exit_of("a", now, 3)])
        assert [each.pid for each in stored.exits(Selection())] == [3]
    assert caplog.text.count("cannot be stored") == 2


def test_an_unexpected_error_is_logged_and_loses_nothing(tmp_path, monkeypatch, caplog):
    incident = incident_of("a", time.time())

    async def run():
        store = Store(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(retention, "expire", lambda *_: 1 / 0)
            store.save([incident], [])
            assert (await store.incidents(Selection()), store.up) == ([incident], False)
        await store.close()

    asyncio.run(run())
    assert "ZeroDivisionError" in caplog.text
    with contextlib.closing(Database(tmp_path)) as stored:
        assert stored.incidents(Selection()) == [incident]


def test_two_daemons_cannot_share_a_directory(daemon, scratch):
    flags = "--listen", "127.0.0.1:0", "--socket", scratch / "other", "--state-dir", daemon.state_dir
    result = gpumemd("serve", *flags)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"another daemon uses the state directory {daemon.state_dir}" in line
    assert daemon.samplers()
    assert not [file for each in daemon.samplers() for file in each.open_files() if "lock" in file.path]


@pytest.mark.parametrize("is_writable", [True, False])
def test_filters_are_the_same_on_disk_and_in_memory(is_writable, tmp_path):
    now = time.time()
    on_it = (Holder(pid=5, owner=Owner("a", namespace="ml", pod="p")), Holder(pid=6, owner=Owner("b")))
    xid = replace(incident_of(None, now), kind="xid", gpu=0, uuid="GPU-AA", holders=on_it)
    oom = replace(incident_of("c", now - 1), gpu=0, uuid="GPU-bb", mig_uuid="MIG-cc", holders=on_it)
    cases = [
        (Selection(owner=Owner(pod="p")), [xid]),
        (Selection(pid=6), [xid]),
        (Selection(owner=Owner("b", pod="p")), []),
        (Selection(owner=Owner("c")), [oom]),
        (Selection(gpu=0), [xid, oom]),
        (Selection(uuids=frozenset({"aa"})), [xid]),
        (Selection(uuids=frozenset({"cc", "dd"})), [oom]),
        (Selection(uuids=frozenset({"bb"}), pid=6), []),
    ]
    (tmp_path / "file").touch()

    async def run():
        store = Store(tmp_path if is_writable else tmp_path / "file")
        store.save([xid, oom], [])
        for selection, wanted in cases:
            assert [each.id for each in await store.incidents(selection)] == [each.id for each in wanted]
        assert store.up == is_writable
        await store.close()

    asyncio.run(run())
