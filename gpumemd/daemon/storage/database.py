"""The SQLite file of incidents and exits: its schema, queries and limits. Every call blocks."""

import os
import sqlite3
import time
import zlib
from collections.abc import Iterable
from dataclasses import astuple, fields, replace
from pathlib import Path

from pydantic import TypeAdapter

from gpumemd.model import Exit, Incident, Owner
from gpumemd.selection import Selection

FILE_NAME = "gpumemd.sqlite3"
SCHEMA_VERSION = 1
KEEP_SECONDS = 30 * 24 * 3600
MOST_INCIDENTS = 2000
MOST_INCIDENT_BYTES = 64 * 1024 * 1024
MOST_EXITS = 100_000

_OWNER_COLUMNS = [field.name for field in fields(Owner)]
_COMMON_COLUMNS = """
    time REAL NOT NULL, pid INTEGER, gpus TEXT NOT NULL,
    user TEXT, container_id TEXT, namespace TEXT, pod TEXT, container TEXT, slurm_job TEXT,
    record BLOB NOT NULL"""
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE exits ({_COMMON_COLUMNS});
    CREATE INDEX exits_by_time ON exits (time);
    CREATE TABLE incidents ({_COMMON_COLUMNS}, id TEXT PRIMARY KEY, whole BLOB NOT NULL);
    CREATE INDEX incidents_by_time ON incidents (time);
    PRAGMA user_version = {SCHEMA_VERSION};
    COMMIT;
"""
_BOOTED_AT = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
_TENANT = "coalesce(namespace, user, '')"

_INCIDENT, _EXIT = TypeAdapter(Incident), TypeAdapter(Exit)


def summary(incident: Incident) -> Incident:
    return replace(incident, holders=None, timeline=None)


class Database:
    """Raises `sqlite3.Error` or `OSError`. A file that it does not understand is left as it is."""

    def __init__(self, directory: Path) -> None:
        path = directory / FILE_NAME
        if not path.exists():
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        self._connection = sqlite3.connect(path, timeout=1)
        try:
            self._prepare()
        except sqlite3.Error:
            self.close()
            raise

    def _prepare(self) -> None:
        version = self._value("PRAGMA user_version")
        if version > SCHEMA_VERSION:
            raise sqlite3.DatabaseError(f"its schema, version {version}, is from a newer gpumemd")
        if self._connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
            raise sqlite3.DatabaseError("the file is damaged")
        if version < SCHEMA_VERSION:
            if self._value("SELECT count(*) FROM sqlite_master"):
                raise sqlite3.DatabaseError("the file is another program's")
            self._connection.executescript(_SCHEMA)

    def _value(self, query: str) -> int:
        return int(self._connection.execute(query).fetchone()[0])

    def close(self) -> None:
        self._connection.close()

    def write(self, incidents: Iterable[Incident], exits: Iterable[Exit]) -> None:
        exit_rows = [
            (*_keys(each.ended_at, each.pid, each.gpus, each.owner), _EXIT.dump_json(each, exclude_none=True))
            for each in exits
        ]
        incident_rows = [
            (
                *_keys(each.time, each.pid, [each.gpu], each.owner or Owner()),
                _INCIDENT.dump_json(summary(each), exclude_none=True),
                each.id,
                zlib.compress(_INCIDENT.dump_json(each, exclude_none=True)),
            )
            for each in incidents
        ]
        with self._connection as transaction:
            for table, rows in (("exits", exit_rows), ("incidents", incident_rows)):
                if rows:
                    places = ", ".join("?" * len(rows[0]))
                    transaction.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({places})", rows)
            self._prune(look_at_incidents=bool(incident_rows))
            # This writes even when nothing is new, so that a disk that cannot take it is noticed.
            transaction.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")

    def _prune(self, look_at_incidents: bool) -> None:
        execute = self._connection.execute
        # Uptime, which no step of the wall clock moves, keeps one wrong date from emptying the file.
        horizon = min(time.time(), _BOOTED_AT + time.clock_gettime(time.CLOCK_BOOTTIME)) - KEEP_SECONDS
        for table in ("exits", "incidents"):
            execute(f"DELETE FROM {table} WHERE time < ?", [horizon])
        execute("DELETE FROM exits WHERE rowid <= (SELECT max(rowid) FROM exits) - ?", [MOST_EXITS])
        # Whoever has the most loses their oldest, so nobody can push another's out.
        for weight, most in (("count(*)", MOST_INCIDENTS), ("total(length(whole))", MOST_INCIDENT_BYTES)):
            while look_at_incidents and self._value(f"SELECT {weight} FROM incidents") > most:
                greediest = f"SELECT {_TENANT} FROM incidents GROUP BY 1 ORDER BY {weight} DESC LIMIT 1"
                oldest = f"SELECT id FROM incidents WHERE {_TENANT} = ({greediest}) ORDER BY time LIMIT 1"
                execute(f"DELETE FROM incidents WHERE id = ({oldest})")

    def incident(self, incident_id: str) -> Incident | None:
        row = self._connection.execute("SELECT whole FROM incidents WHERE id = ?", [incident_id]).fetchone()
        return _INCIDENT.validate_json(zlib.decompress(row[0])) if row else None

    def incidents(self, selection: Selection) -> list[Incident]:
        return [_INCIDENT.validate_json(record) for record in self._select("incidents", selection)]

    def exits(self, selection: Selection) -> list[Exit]:
        return [_EXIT.validate_json(record) for record in self._select("exits", selection)]

    def _select(self, table: str, selection: Selection) -> list[bytes]:
        wanted = {
            "time >= ?": selection.since,
            "time <= ?": selection.until,
            "pid = ?": selection.pid,
            "instr(gpus, ?)": None if selection.gpu is None else _gpu_list([selection.gpu]),
            **{
                f"{name} = ?": getattr(selection.owner, name)
                for name in _OWNER_COLUMNS
                if name != "container_id"
            },
            "instr(container_id, ?) = 1": selection.owner.container_id,
        }
        terms = {term: value for term, value in wanted.items() if value is not None}
        query = f"SELECT record FROM {table} WHERE {' AND '.join(terms) or 1} ORDER BY time DESC LIMIT ?"
        return [record for (record,) in self._connection.execute(query, [*terms.values(), selection.limit])]


def _gpu_list(gpus: Iterable[int | None]) -> str:
    return "".join(f"[{gpu}]" for gpu in gpus)


def _keys(when: float, pid: int | None, gpus: Iterable[int | None], owner: Owner) -> tuple[object, ...]:
    return when, pid, _gpu_list(gpus), *astuple(owner)
