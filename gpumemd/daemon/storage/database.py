"""Writes and finds records in the SQLite file. Every call blocks."""

import contextlib
import logging
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from gpumemd.accounting.tallies import Checkpoint
from gpumemd.daemon.storage import retention
from gpumemd.daemon.storage.schema import migrate
from gpumemd.model import Exit, Incident, Job, Owner
from gpumemd.selection import Selection, affected, places_of, uuids_of

log = logging.getLogger(__name__)

T = TypeVar("T")

FILE_NAME = "gpumemd.sqlite3"

_OWNER_COLUMNS = [field.name for field in fields(Owner)]
_INCIDENT, _EXIT, _JOB = TypeAdapter(Incident), TypeAdapter(Exit), TypeAdapter(Job)
_CHECKPOINT = TypeAdapter(Checkpoint)


def summary(incident: Incident) -> Incident:
    return replace(incident, holders=None, timeline=None, explanation=None)


@dataclass(frozen=True, slots=True)
class EncodedJob:
    """A job as the API serves it. Decoding and encoding it again would be most of a query's time."""

    id: str
    ended_at: float
    json: bytes = b""


_JOB_HEAD = TypeAdapter(EncodedJob)


def encode_job(job: Job) -> EncodedJob:
    return EncodedJob(job.id, job.ended_at or 0, _JOB.dump_json(job, exclude_none=True))


def _check_job(stored: bytes) -> EncodedJob:
    head = _JOB_HEAD.validate_json(stored)
    return EncodedJob(head.id, head.ended_at, stored)


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    return _CHECKPOINT.dump_json(checkpoint, exclude_none=True)


def read_checkpoint(directory: Path) -> Checkpoint | None:
    """It ignores locks: the next save replaces the checkpoint, so a daemon has only its start to read it."""
    path = directory.absolute() / FILE_NAME
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as db:
        row = db.execute("SELECT CAST(record AS BLOB) FROM checkpoint").fetchone()
    try:
        return _CHECKPOINT.validate_json(row[0]) if row else None
    except ValidationError:
        log.warning("%s: the running jobs' figures are damaged, and start anew", path)
        return None


class Database:
    """Raises `sqlite3.Error` or `OSError`. A file that it does not understand is left as it is."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(self._path, os.O_CREAT | os.O_RDONLY, 0o600))
        self._db = sqlite3.connect(self._path, timeout=1)
        self._expired_at = time.monotonic()
        self._damaged: set[tuple[str, int]] = set()
        try:
            migrate(self._db)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def write(
        self,
        incidents: Collection[Incident],
        exits: Collection[Exit],
        jobs: Collection[Job] = (),
        checkpoint: bytes | None = None,
    ) -> None:
        """With nothing new it still moves the file's clock, so a disk that takes no writes is noticed."""
        now = time.monotonic()
        with self._db:
            self._add_each(self._add_incident, incidents)
            self._add_each(self._add_exit, exits)
            self._add_each(self._add_job, jobs)
            if checkpoint:
                self._db.execute("REPLACE INTO checkpoint (rowid, record) VALUES (1, ?)", [checkpoint])
            retention.expire(self._db, now - self._expired_at)
            if incidents:
                retention.limit_incidents(self._db)
            if exits:
                retention.limit_exits(self._db)
            if jobs:
                retention.limit_jobs(self._db)
        self._expired_at = now

    def _add_each(self, add: Callable[[T], None], records: Iterable[T]) -> None:
        for record in records:
            try:
                add(record)
            except (ValueError, OverflowError) as error:  # No retry would help, and the others must not wait.
                log.error("a record cannot be stored (%s), so here it is: %a", error, record)

    def _add_incident(self, incident: Incident) -> None:
        self._insert(
            "incidents",
            incident.owner,
            pid=incident.pid,
            time=incident.time,
            gpus=_listed([incident.gpu]),
            uuids=_listed(uuids_of([incident])),
            record=_INCIDENT.dump_json(summary(incident), exclude_none=True),
            id=incident.id,
            whole=zlib.compress(_INCIDENT.dump_json(incident, exclude_none=True)),
        )
        self._db.execute("DELETE FROM affected WHERE incident = ?", [incident.id])
        for holder in affected(incident):
            self._insert("affected", holder.owner, pid=holder.pid, incident=incident.id)

    def _add_exit(self, ended: Exit) -> None:
        self._insert(
            "exits",
            ended.owner,
            pid=ended.pid,
            time=ended.ended_at,
            gpus=_listed(ended.gpus),
            uuids=_listed(uuids_of(places_of(ended))),
            record=_EXIT.dump_json(ended, exclude_none=True),
        )

    def _add_job(self, job: Job) -> None:
        record = encode_job(job).json
        self._insert(
            "jobs",
            job.owner,
            time=job.ended_at,
            started=job.started_at,
            id=job.id,
            gpus=_listed({each.gpu for each in job.gpus}),
            uuids=_listed(uuids_of(job.gpus)),
            pids=_listed(each.pid for each in job.processes),
            size=len(record),
            record=record,
        )

    def _insert(self, table: str, owner: Owner | None, **row: object) -> None:
        row |= {name: getattr(owner, name, None) for name in _OWNER_COLUMNS}
        places = ", ".join("?" * len(row))
        self._db.execute(f"REPLACE INTO {table} ({', '.join(row)}) VALUES ({places})", [*row.values()])

    def incident(self, incident_id: str) -> Incident | None:
        """If its holders and timeline are damaged, its summary."""
        for column, decode in (("whole", _decode_whole), ("record", _INCIDENT.validate_json)):
            for found in self._read("incidents", column, decode, "id = ?", [incident_id], 1):
                return found
        return None

    def incidents(self, selection: Selection) -> list[Incident]:
        (where, values), (whose, owners) = _where_and_when(selection), _whose(selection)
        where += f" AND ({whose} OR EXISTS (SELECT 1 FROM affected WHERE incident = id AND {whose}))"
        values += 2 * owners
        return self._read("incidents", "record", _INCIDENT.validate_json, where, values, selection.limit)

    def exits(self, selection: Selection) -> list[Exit]:
        (where, values), (whose, owners) = _where_and_when(selection), _whose(selection)
        where += f" AND {whose}"
        return self._read("exits", "record", _EXIT.validate_json, where, values + owners, selection.limit)

    def jobs(self, selection: Selection) -> list[EncodedJob]:
        where, values = _where_and_when(selection, began="started")
        whose, owners = _whose(replace(selection, pid=None))
        pid = None if selection.pid is None else _listed([selection.pid])
        which, pids = _all_of({"instr(pids, ?)": pid})
        where, values = f"{where} AND {whose} AND {which}", values + owners + pids
        if selection.job is not None:
            where += " AND (id = ? OR slurm_job = ? OR pod = ?)"
            values += 3 * [selection.job]
        return self._read("jobs", "record", _check_job, where, values, selection.limit)

    def _read(
        self,
        table: str,
        column: str,
        decode: Callable[[bytes], T],
        where: str,
        values: list[object],
        most: int,
    ) -> list[T]:
        """The newest that are not damaged."""

        def sound(rows: sqlite3.Cursor) -> Iterator[T]:
            for rowid, stored in rows:
                try:
                    yield decode(stored)
                except (ValidationError, zlib.error):
                    if (table, rowid) not in self._damaged:
                        self._damaged.add((table, rowid))
                        log.warning("%s: row %d of the %s is damaged", self._path, rowid, table)

        query = f"SELECT rowid, CAST({column} AS BLOB) FROM {table} WHERE {where} ORDER BY time DESC"
        with contextlib.closing(self._db.execute(query, values)) as rows:
            return list(islice(sound(rows), most))


def _decode_whole(stored: bytes) -> Incident:
    return _INCIDENT.validate_json(zlib.decompress(stored))


def _listed(names: Iterable[object]) -> str:
    """A set in one column, in which `instr` finds a whole member: "[0][12]"."""
    return "".join(f"[{name}]" for name in names)


def _all_of(terms: dict[str, object]) -> tuple[str, list[object]]:
    """A condition and its values, from the terms that have one."""
    given = {term: value for term, value in terms.items() if value is not None}
    return " AND ".join(given) or "1", [*given.values()]


def _where_and_when(selection: Selection, began: str = "time") -> tuple[str, list[object]]:
    index = None if selection.gpu is None else _listed([selection.gpu])
    where, values = _all_of(
        {"time >= ?": selection.since, f"{began} <= ?": selection.until, "instr(gpus, ?)": index}
    )
    if selection.uuids:
        where += f" AND ({' OR '.join('instr(uuids, ?)' for _ in selection.uuids)})"
        values += (_listed([uuid]) for uuid in selection.uuids)
    return where, values


def _whose(selection: Selection) -> tuple[str, list[object]]:
    terms = {f"{name} = ?": getattr(selection.owner, name) for name in _OWNER_COLUMNS}
    terms["instr(container_id, ?) = 1"] = terms.pop("container_id = ?") or None
    return _all_of(terms | {"pid = ?": selection.pid})
