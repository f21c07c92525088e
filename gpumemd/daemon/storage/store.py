"""Keeps the database off the loop, and the daemon going when the database fails.

One thread does all reads and writes in order, so what a read shows has been committed. While the file cannot
be written, the latest records wait in memory, are shown from there, and are written once it can.
"""

import asyncio
import contextlib
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from gpumemd.accounting.fairness import keep_fairly
from gpumemd.accounting.tallies import Checkpoint
from gpumemd.daemon.storage.database import (
    FILE_NAME,
    Database,
    EncodedJob,
    encode_job,
    read_checkpoint,
    summary,
)
from gpumemd.daemon.storage.lock import lock_directory
from gpumemd.errors import GpumemdError
from gpumemd.model import Exit, Incident, Job
from gpumemd.selection import Selection

log = logging.getLogger(__name__)

T = TypeVar("T")

_EXPECTED_FAULTS = (sqlite3.Error, OSError, GpumemdError)
_MOST_UNSAVED_INCIDENTS = 200
_MOST_UNSAVED_EXITS = _MOST_UNSAVED_JOBS = 5000
_RETRY_SECONDS = 10.0
_PRUNE_SECONDS = 3600.0


@dataclass
class _Unsaved:
    incidents: dict[str, Incident] = field(default_factory=dict)
    exits: list[Exit] = field(default_factory=list)
    jobs: dict[str, Job] = field(default_factory=dict)
    checkpoint: bytes | None = None

    def count(self) -> int:
        return len(self.incidents) + len(self.exits) + len(self.jobs)

    def drop_oldest(self) -> bool:
        """Returns whether there were too many."""
        before = self.count()
        incidents = keep_fairly(self.incidents.values(), _MOST_UNSAVED_INCIDENTS)
        self.incidents = {each.id: each for each in incidents}
        self.exits = keep_fairly(self.exits, _MOST_UNSAVED_EXITS)
        self.jobs = {each.id: each for each in keep_fairly(self.jobs.values(), _MOST_UNSAVED_JOBS)}
        return self.count() < before


class Store:
    """Raises `GpumemdError` if another daemon has the directory. Any other trouble only lowers `up`."""

    def __init__(self, directory: Path) -> None:
        self.up = True
        self._directory = directory
        self._thread = ThreadPoolExecutor(1, "store")
        self._database: Database | None = None
        self._unsaved = _Unsaved()
        self._next_write = 0.0
        self._has_overflowed = False
        self._lock: int | None = None
        self._take_lock()

    def _take_lock(self) -> None:
        if self._lock is None:
            with contextlib.suppress(OSError):  # The write that follows fails too, and says why.
                self._lock = lock_directory(self._directory)

    def save(
        self,
        incidents: list[Incident],
        exits: list[Exit],
        jobs: Sequence[Job] = (),
        checkpoint: bytes | None = None,
    ) -> None:
        """Returns at once. Called with nothing, it retries or prunes when that is due."""
        if incidents or exits or jobs or checkpoint or time.monotonic() >= self._next_write:
            work = self._thread.submit(self._save, [*incidents], [*exits], [*jobs], checkpoint)
            work.add_done_callback(_log_failure)

    def _save(
        self, incidents: list[Incident], exits: list[Exit], jobs: list[Job], checkpoint: bytes | None
    ) -> None:
        unsaved = self._unsaved
        unsaved.incidents |= {each.id: each for each in incidents}
        unsaved.exits += exits
        unsaved.jobs |= {each.id: each for each in jobs}
        unsaved.checkpoint = checkpoint or unsaved.checkpoint
        if self.up or time.monotonic() >= self._next_write:
            self._write()
        if self._unsaved.drop_oldest() and not self._has_overflowed:
            self._has_overflowed = True
            log.warning("the store is still down, and the oldest records in memory are being dropped")

    def _write(self) -> None:
        try:
            if not self.up:  # The file may have been mended or replaced.
                self._disconnect()
            self._take_lock()
            self._database = self._database or Database(self._directory)
            unsaved = self._unsaved
            self._database.write(
                unsaved.incidents.values(), unsaved.exits, unsaved.jobs.values(), unsaved.checkpoint
            )
        except Exception as error:
            self._fail(error)
            return
        if not self.up:
            log.info("records are being stored again")
        self.up, self._next_write = True, time.monotonic() + _PRUNE_SECONDS
        self._unsaved, self._has_overflowed = _Unsaved(), False

    def _fail(self, error: Exception) -> None:
        if self.up:
            cause = str(error).partition("\n")[0]
            log.warning(
                "records stay in memory only: %s: %s",
                self._directory / FILE_NAME,
                cause,
                exc_info=None if isinstance(error, _EXPECTED_FAULTS) else error,
            )
        self.up, self._next_write = False, time.monotonic() + _RETRY_SECONDS

    def _disconnect(self) -> None:
        database, self._database = self._database, None
        if database:
            database.close()

    def _query(self, query: Callable[[Database], T]) -> T | None:
        try:
            return query(self._database) if self._database else None
        except Exception as error:
            self._fail(error)
            return None

    async def _in_order(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    async def close(self) -> None:
        await self._in_order(self._finish)
        self._thread.shutdown()

    def _finish(self) -> None:
        if self._unsaved.count() or self._unsaved.checkpoint:
            self._write()
        if lost := self._unsaved.count():
            log.warning("the store is still down; records that are lost with this stop: %d", lost)
        self._disconnect()
        if self._lock is not None:
            os.close(self._lock)

    async def incident(self, incident_id: str) -> Incident | None:
        def read() -> Incident | None:
            return self._unsaved.incidents.get(incident_id) or self._query(
                lambda db: db.incident(incident_id)
            )

        return await self._in_order(read)

    async def incidents(self, selection: Selection) -> list[Incident]:
        """Summaries, newest first."""

        def read() -> list[Incident]:
            found = {each.id: each for each in self._query(lambda db: db.incidents(selection)) or ()}
            for each in self._unsaved.incidents.values():
                if selection.wants_incident(each):
                    found[each.id] = summary(each)
            return sorted(found.values(), key=lambda each: -each.time)[: selection.limit]

        return await self._in_order(read)

    async def exits(self, selection: Selection) -> list[Exit]:
        """Newest first."""

        def read() -> list[Exit]:
            found = self._query(lambda db: db.exits(selection)) or []
            found += filter(selection.wants_exit, self._unsaved.exits)
            return sorted(found, key=lambda each: -each.ended_at)[: selection.limit]

        return await self._in_order(read)

    async def jobs(self, selection: Selection) -> list[EncodedJob]:
        """Those that have ended, the last to end first."""

        def read() -> list[EncodedJob]:
            found = {each.id: each for each in self._query(lambda db: db.jobs(selection)) or ()}
            for each in filter(selection.wants_job, self._unsaved.jobs.values()):
                found[each.id] = encode_job(each)
            return sorted(found.values(), key=lambda each: -each.ended_at)[: selection.limit]

        return await self._in_order(read)

    async def open(self) -> Checkpoint | None:
        """Returns what the last daemon left."""
        await self._in_order(self._write)  # It also undoes a write that a kill cut short.
        try:
            return await self._in_order(lambda: read_checkpoint(self._directory))
        except sqlite3.Error as error:
            self._fail(error)
            return None


def _log_failure(work: Future[None]) -> None:
    if error := work.exception():
        log.error("the store's thread failed", exc_info=error)
