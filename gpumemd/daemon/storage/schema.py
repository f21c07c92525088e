"""Brings a file to the current schema, step by step and in one transaction.

A released step never changes, and so it reads records as plain JSON, not through today's model.
"""

import contextlib
import json
import sqlite3
import time
import zlib
from typing import Any

from gpumemd.protocol import uuid_key

_OWNER_FIELDS = ("user", "container_id", "namespace", "pod", "container", "slurm_job")
_OWNER_COLUMNS = ", ".join(f"{name} TEXT" for name in _OWNER_FIELDS)


def _to_version_1(db: sqlite3.Connection) -> None:
    common = f"time REAL NOT NULL, pid INTEGER, gpus TEXT NOT NULL, {_OWNER_COLUMNS}, record BLOB NOT NULL"
    db.execute(f"CREATE TABLE exits ({common})")
    db.execute(f"CREATE TABLE incidents ({common}, id TEXT PRIMARY KEY, whole BLOB NOT NULL)")
    for table in ("exits", "incidents"):
        db.execute(f"CREATE INDEX {table}_by_time ON {table} (time)")


def _to_version_2(db: sqlite3.Connection) -> None:
    for table in ("exits", "incidents"):
        db.execute(f"ALTER TABLE {table} ADD COLUMN uuids TEXT NOT NULL DEFAULT ''")
        db.execute(f"CREATE INDEX {table}_by_tenant ON {table} (coalesce(namespace, user, ''), time)")

    db.execute(f"CREATE TABLE affected (incident TEXT NOT NULL, pid INTEGER, {_OWNER_COLUMNS})")
    db.execute("CREATE INDEX affected_by_incident ON affected (incident)")
    db.execute(
        "CREATE TRIGGER forget_affected AFTER DELETE ON incidents "
        "BEGIN DELETE FROM affected WHERE incident = old.id; END"
    )

    filters = f"time, started, id, gpus, uuids, pids, {', '.join(_OWNER_FIELDS)}"
    db.execute(
        "CREATE TABLE jobs (time REAL NOT NULL, started REAL NOT NULL, id TEXT PRIMARY KEY, "
        f"gpus TEXT NOT NULL, uuids TEXT NOT NULL, pids TEXT NOT NULL, {_OWNER_COLUMNS}, "
        "size INTEGER NOT NULL, record BLOB NOT NULL)"
    )
    # With every filter in the index, a search reads only the records that it returns.
    db.execute(f"CREATE INDEX jobs_by_time ON jobs ({filters})")
    db.execute("CREATE INDEX jobs_by_tenant ON jobs (coalesce(namespace, user, ''), time, size)")
    for name in ("slurm_job", "pod"):
        db.execute(f"CREATE INDEX jobs_by_{name} ON jobs ({name}, time)")
    db.execute("CREATE TABLE checkpoint (record BLOB NOT NULL)")

    db.execute("CREATE TABLE clock (time REAL NOT NULL)")
    db.execute(
        "INSERT INTO clock SELECT coalesce(max(time), ?) "
        "FROM (SELECT time FROM exits UNION ALL SELECT time FROM incidents) WHERE typeof(time) = 'real'",
        [time.time()],
    )

    for (rowid,) in db.execute("SELECT rowid FROM incidents").fetchall():
        # A damaged record stays as it is, and is reported when it is read.
        with contextlib.suppress(zlib.error, ValueError, LookupError, TypeError, AttributeError):
            _incident_to_version_2(db, rowid)


def _incident_to_version_2(db: sqlite3.Connection, rowid: int) -> None:
    (whole,) = db.execute("SELECT CAST(whole AS BLOB) FROM incidents WHERE rowid = ?", [rowid]).fetchone()
    incident = json.loads(zlib.decompress(whole))
    for holder in incident.get("holders", ()):
        if incident["kind"] in ("xid", "gpu_lost"):
            row = incident["id"], holder.get("pid"), *map(holder["owner"].get, _OWNER_FIELDS)
            db.execute("INSERT INTO affected VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        elif role := _role_in_version_1(incident, holder):
            holder["role"] = role
    uuids = f"[{uuid_key(incident['uuid'])}]" if "uuid" in incident else ""
    whole = zlib.compress(json.dumps(incident, separators=(",", ":")).encode())
    db.execute("UPDATE incidents SET uuids = ?, whole = ? WHERE rowid = ?", [uuids, whole, rowid])


def _role_in_version_1(incident: dict[str, Any], holder: dict[str, Any]) -> str | None:
    identity = holder.get("pid"), holder.get("name")
    if any(identity) and identity == (incident.get("pid"), incident.get("name")):
        return "victim"
    # A neighbour that the daemon could not see is the unattributed memory, which has no PID.
    if incident.get("cause") == "neighbor" and holder.get("pid") == incident.get("culprit_pid"):
        return "culprit"
    return None


STEPS = [_to_version_1, _to_version_2]


def migrate(db: sqlite3.Connection) -> None:
    """Raises `sqlite3.DatabaseError` for a file that is not ours to change."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > len(STEPS):
        raise sqlite3.DatabaseError(f"its schema, version {version}, is from a newer gpumemd")
    if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("the file is damaged")
    names = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
    if (names or version) and not (version > 0 and names >= {"exits", "incidents"}):
        raise sqlite3.DatabaseError("the file is another program's")
    if version < len(STEPS):
        with db:
            db.execute("BEGIN IMMEDIATE")
            for step in STEPS[version:]:
                step(db)
            db.execute(f"PRAGMA user_version = {len(STEPS)}")
