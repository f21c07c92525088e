"""Opens a file that version 0.1.1 wrote on a simulated node, and compares it with what 0.1.1 served."""

import contextlib
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from gpumemd.daemon.storage.database import FILE_NAME, Database
from gpumemd.model import Exit, Incident, Owner
from gpumemd.protocol import uuid_key
from gpumemd.selection import Selection

SERVED = json.loads(Path(__file__).with_name("served-by-0.1.1.json").read_text())
KILLED_BEFORE_THE_COMMIT = """
import os, pathlib, signal, sys
from gpumemd.daemon.storage import database, schema

def die(db):
    db.execute("CREATE TABLE filler AS SELECT zeroblob(8000000)")  # Too much to cache, so the file changes.
    os.kill(os.getpid(), signal.SIGKILL)

schema.STEPS.append(die)
database.Database(pathlib.Path(sys.argv[1]))
"""


@pytest.fixture
def old(tmp_path):
    shutil.copy(Path(__file__).with_name("written-by-0.1.1.sqlite3"), tmp_path / FILE_NAME)
    return tmp_path


def run_sql(directory, statement):
    with contextlib.closing(sqlite3.connect(directory / FILE_NAME)) as db, db:
        return db.execute(statement).fetchall()


def assert_whole(directory):
    roles = {"finetune": "victim", "sweep.py": "culprit"}
    wanted = json.loads(json.dumps(SERVED["incidents"]))
    for holder in next(each for each in wanted if each["kind"] == "oom")["holders"]:
        holder["role"] = roles.get(holder.get("name"))
    with contextlib.closing(Database(directory)) as stored:
        stored.write([], [])
        incidents = [stored.incident(each.id) for each in stored.incidents(Selection())]
        assert incidents == TypeAdapter(list[Incident]).validate_python(wanted)
        assert stored.exits(Selection()) == TypeAdapter(list[Exit]).validate_python(SERVED["exited"])


def test_it_opens_whole_and_gains_roles(old):
    assert_whole(old)
    assert run_sql(old, "PRAGMA user_version") == [(2,)]
    assert_whole(old)


def test_its_incidents_are_found_by_uuid_and_by_who_was_on_the_gpu(old):
    uuids = frozenset([uuid_key(SERVED["incidents"][0]["uuid"])])
    with contextlib.closing(Database(old)) as stored:
        assert len(stored.incidents(Selection(uuids=uuids))) == len(SERVED["incidents"])
        assert [each.kind for each in stored.incidents(Selection(owner=Owner(pod="server-0")))] == ["xid"]


def test_a_kill_in_the_middle_loses_nothing(old):
    before = (old / FILE_NAME).read_bytes()
    assert subprocess.run([sys.executable, "-c", KILLED_BEFORE_THE_COMMIT, old]).returncode == -signal.SIGKILL
    assert (old / FILE_NAME).read_bytes() != before
    assert run_sql(old, "PRAGMA user_version") == [(1,)]
    assert_whole(old)


def test_a_damaged_record_does_not_stop_it(old):
    run_sql(old, "UPDATE incidents SET whole = x'00' WHERE pid IS NULL")
    with contextlib.closing(Database(old)) as stored:
        assert len(stored.incidents(Selection())) == len(SERVED["incidents"])
