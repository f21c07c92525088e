"""Which records are deleted: those that are too old, and those of whoever has too many."""

import heapq
import sqlite3
import time
from collections import Counter

KEEP_SECONDS = 30 * 24 * 3600
MOST_INCIDENTS = 2000
MOST_INCIDENT_BYTES = 64 * 1024 * 1024
MOST_EXITS = 100_000
MOST_JOBS = 100_000
MOST_JOB_BYTES = 256 * 1024 * 1024

_CATCH_UP_SPEED = 2
_TABLES = ("exits", "incidents", "jobs")
_TENANT = "coalesce(namespace, user, '')"


def expire(db: sqlite3.Connection, seconds_run: float) -> None:
    """Deletes by age. `seconds_run` is the monotonic time since the last call.

    A wrong date must not empty the file, so age is measured on a clock that the file keeps. That clock is
    never ahead of the wall clock, and catches up with it gradually. It may skip to the oldest record, which
    deletes nothing.
    """
    oldest = " UNION ALL ".join(f"SELECT min(time) AS time FROM {table}" for table in _TABLES)
    starts = _value(db, "SELECT max(time) FROM clock"), _value(db, f"SELECT min(time) FROM ({oldest})")
    now = min(time.time(), max(starts) + _CATCH_UP_SPEED * seconds_run)
    db.execute("REPLACE INTO clock (rowid, time) VALUES (1, ?)", [now])
    for table in _TABLES:
        db.execute(f"DELETE FROM {table} WHERE time < ?", [now - KEEP_SECONDS])


def limit_exits(db: sqlite3.Connection) -> None:
    # Some room is made ahead, so that a full table is not counted by tenant for every exit.
    _limit_count(db, "exits", MOST_EXITS, spare=MOST_EXITS // 100)


def limit_incidents(db: sqlite3.Connection) -> None:
    _limit_count(db, "incidents", MOST_INCIDENTS)
    _limit_bytes(db, "incidents", "length(whole)", MOST_INCIDENT_BYTES)


def limit_jobs(db: sqlite3.Connection) -> None:
    _limit_count(db, "jobs", MOST_JOBS, spare=MOST_JOBS // 100)
    _limit_bytes(db, "jobs", "size", MOST_JOB_BYTES)


def _limit_bytes(db: sqlite3.Connection, table: str, size: str, most: int) -> None:
    largest = f"SELECT {_TENANT} FROM {table} GROUP BY 1 ORDER BY total({size}) DESC LIMIT 1"
    oldest = f"SELECT rowid FROM {table} WHERE {_TENANT} = ({largest}) ORDER BY time LIMIT 1"
    while _value(db, f"SELECT total({size}) FROM {table}") > most:
        db.execute(f"DELETE FROM {table} WHERE rowid = ({oldest})")


def _limit_count(db: sqlite3.Connection, table: str, most: int, spare: int = 0) -> None:
    """Whoever has the most loses their oldest, so nobody can push another's records out."""
    excess = int(_value(db, f"SELECT count(*) FROM {table}")) - most
    if excess <= 0:
        return
    # A tenant is known by one of its rows, since a damaged name could not be read.
    tenants = db.execute(f"SELECT -count(*), min(rowid) FROM {table} GROUP BY {_TENANT}").fetchall()
    heapq.heapify(tenants)
    losses: Counter[int] = Counter()
    for _ in range(excess + spare):
        negative_count, rowid = tenants[0]
        heapq.heapreplace(tenants, (negative_count + 1, rowid))
        losses[rowid] += 1
    tenant = f"SELECT {_TENANT} FROM {table} WHERE rowid = ?"
    oldest = f"SELECT rowid FROM {table} WHERE {_TENANT} = ({tenant}) ORDER BY time LIMIT ?"
    db.executemany(f"DELETE FROM {table} WHERE rowid IN ({oldest})", losses.items())


def _value(db: sqlite3.Connection, query: str) -> float:
    (value,) = db.execute(query).fetchone()
    return value if isinstance(value, int | float) else 0
