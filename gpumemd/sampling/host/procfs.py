"""Reads /proc. A process that has ended, or that is hidden from us, reads as None.

psutil is no help here: it has one /proc root for the whole program, takes several times as long for a
process's stat, and lacks its flags, faults and exit code.
"""

import contextlib
import errno
import functools
import os
import re
import resource
import time
from typing import NamedTuple

from gpumemd.sampling.readings import PidMatch, SharedMemory
from gpumemd.units import KIB

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # Fixed in the kernel.
_MOST_BYTES = 128 * KIB
_MOST_STAT_BYTES = 2 * KIB
_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_EXITING, _FORKED_WITHOUT_EXEC = 0x4, 0x40  # The kernel's PF_ flags.

_FIRST_TRANSLATING_DRIVER = (535, 113, 1)
_FIRST_OPEN_BY_DEFAULT = (560,)


class Stat(NamedTuple):
    """`exit_code` and `stack_start` are 0 for a reader without the right to trace the process."""

    command: str
    zombie: bool
    exiting: bool
    forked: bool  # It still runs its parent's program.
    is_thread: bool  # /proc answers for a thread's ID too, though it does not list it.
    parent: int
    group: int
    minor_faults: int
    start_ticks: int
    rss_bytes: int
    stack_start: int
    exit_code: int

    @property
    def age_seconds(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.start_ticks / _TICKS_PER_SECOND


class Resident(NamedTuple):
    """The three kinds of resident bytes."""

    anonymous: int
    file: int
    shared: int


def read_text(path: str) -> str | None:
    """Raises only for a shortage of our own, which says nothing about the file."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, _MOST_BYTES).decode(errors="replace")
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in _OUR_SHORTAGES:
            raise
        return None


def number_after(label: str, text: str | None) -> int | None:
    """The number on the line that starts with `label`."""
    _, found, rest = f"\n{text}".partition(f"\n{label}")
    word = rest[:40].split(None, 1)[0] if found and rest.strip() else ""
    return int(word) if word.isdecimal() else None


class ProcFs:
    def __init__(self, root: str = "/proc") -> None:
        self.root = root

    def path(self, pid: int | str, name: str) -> str:
        return f"{self.root}/{pid}/{name}"

    def _read(self, pid: int | str, name: str) -> str | None:
        return read_text(self.path(pid, name))

    def pids(self) -> set[int]:
        return {int(name) for name in os.listdir(self.root) if name.isdigit()}

    def stat(self, pid: int) -> Stat | None:
        text = self._read(pid, "stat")
        return parse_stat(text) if text else None

    def follow_stat(self, pid: int) -> "StatFile":
        return StatFile(self, pid, keep_open=True)

    def last_pid(self) -> int | None:
        """The latest PID that was given out, to a process or a thread."""
        return number_after("", self._read("sys", "kernel/ns_last_pid"))

    def uid(self, pid: int) -> int | None:
        return number_after("Uid:", self._read(pid, "status"))

    def resident(self, pid: int) -> Resident | None:
        status = self._read(pid, "status")
        anonymous, file, shared = (number_after(f"Rss{kind}:", status) for kind in ("Anon", "File", "Shmem"))
        return (
            None if anonymous is None else Resident(anonymous * KIB, (file or 0) * KIB, (shared or 0) * KIB)
        )

    def cgroups(self, pid: int) -> str:
        return self._read(pid, "cgroup") or ""

    def may_trace(self, pid: int) -> bool:
        return self._pid_namespace(pid) is not None

    def command_line(self, pid: int) -> list[str]:
        """This blocks for good if the process is stuck in the kernel."""
        return (self._read(pid, "cmdline") or "").split("\0")

    def environment(self, pid: int) -> dict[str, str]:
        """Empty for another user's process. It can block as `command_line` does."""
        entries = (entry.partition("=") for entry in (self._read(pid, "environ") or "").split("\0"))
        return {name: value for name, _, value in entries}

    def shared_memory(self, pid: int) -> SharedMemory | None:
        """PSS and USS. This stalls the process's own `mmap` calls, and can block as `command_line` does."""
        kib = dict(re.findall(r"^(\w+):\s+(\d+) kB", self._read(pid, "smaps_rollup") or "", re.MULTILINE))
        if "Pss" not in kib:
            return None
        private = sum(int(size) for name, size in kib.items() if name.startswith("Private_"))
        return SharedMemory(int(kib["Pss"]) * KIB, private * KIB)

    def machine_shared_bytes(self) -> int:
        return (number_after("Shmem:", self._read(".", "meminfo")) or 0) * KIB

    def machine_anonymous_bytes(self) -> int | None:
        kib = number_after("AnonPages:", self._read(".", "meminfo"))
        return None if kib is None else kib * KIB

    def machine_oom_kills(self) -> int | None:
        return number_after("oom_kill ", self._read(".", "vmstat"))

    @functools.cached_property
    def boot_id(self) -> str:
        return (self._read("sys", "kernel/random/boot_id") or "")[:8]

    def _pid_namespace(self, pid: int | str) -> str | None:
        try:
            return os.readlink(self.path(pid, "ns/pid"))
        except OSError:
            return None

    def pid_match(self, driver_version: str | None) -> PidMatch:
        if self._pid_namespace("self") in (None, _HOST_PID_NAMESPACE):
            return "same"
        module = self._read("driver", "nvidia/version")
        return "translated" if translates_pids(driver_version, module) else "foreign"


class StatFile:
    """One process's stat, read again and again. Opening and parsing it are most of that work."""

    def __init__(self, procfs: ProcFs, pid: int, keep_open: bool) -> None:
        self._procfs, self._pid = procfs, pid
        self._descriptor: int | None = None
        self._data = b""
        self._stat: Stat | None = None
        if keep_open:
            with contextlib.suppress(OSError):
                self._descriptor = os.open(procfs.path(pid, "stat"), os.O_RDONLY)
        # Only the lowest descriptors are kept, so that others find room, and below the 1024 of `select`.
        if self._descriptor and self._descriptor > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16:
            self.close()

    def read(self) -> Stat | None:
        """The same object for as long as nothing changes. After the process's end, its PID's next owner's."""
        if self._descriptor is not None:
            try:
                data = os.pread(self._descriptor, _MOST_STAT_BYTES, 0)
                if data != self._data:
                    self._data, self._stat = data, parse_stat(data.decode(errors="replace"))
                return self._stat
            except OSError:
                self.close()
        return self._procfs.stat(self._pid)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def translates_pids(driver_version: str | None, module: str | None) -> bool:
    """Only the open kernel module gives a reader in a PID namespace that namespace's PIDs."""
    version = tuple(map(int, re.findall(r"\d+", driver_version or "")))
    if module is None:
        return version >= _FIRST_OPEN_BY_DEFAULT
    return "Open Kernel Module" in module and version >= _FIRST_TRANSLATING_DRIVER


def parse_stat(text: str) -> Stat:
    head, _, tail = text.rpartition(") ")  # The command may itself hold ") ".
    fields = tail.split()
    flags, is_last_thread = int(fields[6]), int(fields[17]) <= 1
    return Stat(
        command=head.partition("(")[2],
        # A main thread that has ended shows as a zombie while the other threads work on.
        zombie=fields[0] in "ZX" and is_last_thread,
        exiting=bool(flags & _EXITING),
        forked=bool(flags & _FORKED_WITHOUT_EXEC),
        is_thread=len(fields) > 35 and fields[35] == "-1",  # It sends no signal when it ends.
        parent=int(fields[1]),
        group=int(fields[2]),
        minor_faults=int(fields[7]),
        start_ticks=int(fields[19]),
        rss_bytes=int(fields[21]) * PAGE_BYTES,
        stack_start=int(fields[25]) if len(fields) > 25 else 0,
        exit_code=int(fields[49]) if len(fields) > 49 else 0,
    )
