"""Keeps one process's record fresh."""

import functools
import math
import time

from gpumemd.model import Owner
from gpumemd.sampling.host.background import BackgroundReader, PendingRead
from gpumemd.sampling.host.cgroups import Placement, parse_cgroups
from gpumemd.sampling.host.exit_status import ExitWatch, shell_status
from gpumemd.sampling.host.lineage import Lineage, trace_lineage
from gpumemd.sampling.host.names import first_word, is_python, program_name
from gpumemd.sampling.host.owners import Owners
from gpumemd.sampling.host.procfs import ProcFs, Stat
from gpumemd.sampling.host.records import HostProcess
from gpumemd.sampling.readings import SharedMemory

_NAME_WAIT_SECONDS = 0.05
_RENAME_SECONDS = 4.0  # A title can be set at any time.
_QUIET_RENAME_SECONDS = 60.0  # For a process whose stat shows no sign of having run.
_NEW_CONTAINER_SECONDS = 120  # The kubelet makes a container's link after starting it.
_PSS_SECONDS = 15.0  # Each read stalls the process for a moment.

_workload_of = functools.lru_cache(256)(Owner.workload)  # One object is quicker to compare than equal ones.


def process_key(procfs: ProcFs, pid: int, stat: Stat) -> str:
    return f"{procfs.boot_id}:{pid}:{stat.start_ticks}"


class ProcessReader:
    """At first it reads the stat alone, which is all that most members of a job need."""

    def __init__(self, procfs: ProcFs, background: BackgroundReader, pid: int, stat: Stat) -> None:
        self._procfs, self._background = procfs, background
        started = time.monotonic() - stat.age_seconds
        self.process = HostProcess(
            pid=pid,
            key=process_key(procfs, pid, stat),
            started=started,
            name=first_word(stat.command),
            parent_pid=stat.parent,
        )
        self.stat, self._stat_file = stat, procfs.follow_stat(pid)
        self.placement = Placement()
        self.lineage: Lineage | None = None
        self._tracing: PendingRead[Lineage] | None = None
        self._renaming: PendingRead[str] | None = None
        self._rename_due, self._named_at = math.inf, 0.0
        self._stat_when_named: Stat | None = None
        self._owners: Owners | None = None
        self._owner_due_until = 0.0
        self._exit_watch: ExitWatch | None = None
        self._shared: PendingRead[SharedMemory] | None = None
        self._shared_due = 0.0
        self._adopt(stat)

    @property
    def is_identified(self) -> bool:
        return self._owners is not None

    def find_name(self, wait_seconds: float = 0) -> None:
        if not self._tracing:
            pid, stat = self.process.pid, self.stat
            self._tracing = self._background.start(
                lambda: trace_lineage(self._procfs, pid, stat), wait_seconds
            )
        elif wait_seconds:
            self._tracing.wait(wait_seconds / 10)
        self._take_name(time.monotonic())

    def identify(self, owners: Owners) -> bool:
        """Find its owner and name, and be ready for its exit status. False if it has gone meanwhile."""
        process = self.process
        process.uid = self._procfs.uid(process.pid)
        if process.uid is None:
            return False
        self.placement = parse_cgroups(self._procfs.cgroups(process.pid))
        self._exit_watch = ExitWatch(process.pid)
        self._owners, self._owner_due_until = owners, time.monotonic() + _NEW_CONTAINER_SECONDS
        self._find_owner()
        self.find_name(_NAME_WAIT_SECONDS)
        return True

    def _find_owner(self) -> None:
        assert self._owners
        assert self.process.uid is not None
        owner, is_complete = self._owners.of_process(self.process.uid, self.placement)
        self.process.owner, self.process.workload = owner, _workload_of(owner)
        if is_complete:
            self._owner_due_until = 0.0

    def refresh(self, now: float) -> None:
        process = self.process
        stat = self._stat_file.read()
        if stat is None or stat.start_ticks != self.stat.start_ticks:
            process.ended, process.rss_bytes, process.pid_is_reused = True, None, stat is not None
            if self._exit_watch and process.exit_status is None:
                process.exit_status = self._exit_watch.status()
            self._take_name(now)
            return
        if stat is not self.stat:
            self._follow_program(stat, now)
            self._adopt(stat)
        self._take_name(now)
        if now < self._owner_due_until:
            self._find_owner()

    def _follow_program(self, stat: Stat, now: float) -> None:
        if self.lineage and self.stat.forked and not stat.forked:  # It has started another program since.
            self.lineage = self._tracing = None
            self.stat = stat
            self.find_name()
        elif self.lineage and stat.command != self.stat.command:
            self._rename_due = now

    def _adopt(self, stat: Stat) -> None:
        process, self.stat = self.process, stat
        process.rss_bytes, process.exiting, process.ended = stat.rss_bytes or None, stat.exiting, stat.zombie
        if stat.zombie and process.exit_status is None and self._procfs.may_trace(process.pid):
            process.exit_status = shell_status(stat.exit_code)

    def _take_name(self, now: float) -> None:
        process = self.process
        if self._tracing and not self.lineage and (lineage := self._tracing.value):
            self.lineage, process.rank, process.worker = lineage, lineage.rank, lineage.worker
            process.name = lineage.name
            # Had it changed its program while it was traced, the next reading of the name tells.
            self._rename_due = now + _RENAME_SECONDS / 4
        if self._renaming and self._renaming.done:
            process.name, self._renaming = self._renaming.value or process.name, None
        if now >= self._rename_due and not self._renaming and not process.ended:
            self._rename_due = (now // _RENAME_SECONDS + 1) * _RENAME_SECONDS  # One thread does them all.
            if self.stat is not self._stat_when_named or now > self._named_at + _QUIET_RENAME_SECONDS:
                self._stat_when_named, self._named_at = self.stat, now
                self._renaming = self._background.start(self._read_name)

    def _read_name(self) -> str | None:
        argv = self._procfs.command_line(self.process.pid)
        keeps_parents_name = self.process.worker and is_python(argv)
        return program_name(argv, self.stat.command) if argv[0] and not keeps_parents_name else None

    def refresh_shared(self, now: float) -> None:
        reading = self._shared
        if reading and (reading.done or now > self._shared_due):
            self.process.shared = reading.value
        if now > self._shared_due and (not reading or reading.done):
            self._shared = self._background.start(lambda: self._procfs.shared_memory(self.process.pid))
            self._shared_due = now + _PSS_SECONDS

    def close(self) -> None:
        self._stat_file.close()
        if self._exit_watch:
            self._exit_watch.close()
