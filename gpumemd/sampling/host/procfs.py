"""Reads /proc. A process that has ended, or that is hidden from us, reads as None."""

import os
import re
import time
from typing import NamedTuple

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # Fixed in the kernel.
_FIRST_DRIVER_WITH_LOCAL_PIDS = 560
_MOST_BYTES = 65536

_PYTHON = re.compile(r"(python|pypy)[\d.]*[dmtu]*")
_PYTHON_OPTION = re.compile(r"-[^cmWX-]*(?:([cmWX])(.*))?", re.DOTALL)


class Stat(NamedTuple):
    command: str
    zombie: bool
    parent: int
    start_ticks: int
    rss_bytes: int

    @property
    def age_seconds(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.start_ticks / _TICKS_PER_SECOND


class SharedMemory(NamedTuple):
    pss_bytes: int
    uss_bytes: int


class ProcFs:
    def __init__(self, root: str = "/proc") -> None:
        self.root = root

    def path(self, pid: int | str, name: str) -> str:
        return f"{self.root}/{pid}/{name}"

    def _read(self, pid: int, name: str) -> str | None:
        try:
            descriptor = os.open(self.path(pid, name), os.O_RDONLY)
            try:
                return os.read(descriptor, _MOST_BYTES).decode(errors="replace")
            finally:
                os.close(descriptor)
        except OSError:
            return None

    def pids(self) -> set[int]:
        return {int(name) for name in os.listdir(self.root) if name.isdigit()}

    def stat(self, pid: int) -> Stat | None:
        text = self._read(pid, "stat")
        return parse_stat(text) if text else None

    def uid(self, pid: int) -> int | None:
        match = re.search(r"\nUid:\s+(\d+)", self._read(pid, "status") or "")
        return int(match[1]) if match else None

    def cgroups(self, pid: int) -> str:
        return self._read(pid, "cgroup") or ""

    def script(self, pid: int) -> str | None:
        """What a Python interpreter runs. This blocks for good if the process is stuck in the kernel."""
        return parse_script((self._read(pid, "cmdline") or "").split("\0"))

    def shared_memory(self, pid: int) -> SharedMemory | None:
        """PSS and USS. This stalls the process's own `mmap` calls, and can block as `script` does."""
        kib = dict(re.findall(r"^(\w+):\s+(\d+) kB", self._read(pid, "smaps_rollup") or "", re.MULTILINE))
        if "Pss" not in kib:
            return None
        private = sum(int(size) for name, size in kib.items() if name.startswith("Private_"))
        return SharedMemory(int(kib["Pss"]) * 1024, private * 1024)

    def in_container(self) -> bool:
        """Whether we have a PID namespace of our own."""
        try:
            return os.readlink(self.path("self", "ns/pid")) != _HOST_PID_NAMESPACE
        except OSError:
            return False

    def driver_uses_other_pids(self, driver_version: str | None) -> bool:
        """Whether NVML lists the host's PIDs while we see a container's, so that the two do not match."""
        major = (driver_version or "").partition(".")[0]
        return self.in_container() and not (major.isdigit() and int(major) >= _FIRST_DRIVER_WITH_LOCAL_PIDS)


def parse_stat(text: str) -> Stat:
    head, _, tail = text.rpartition(") ")  # The command may itself hold ") ".
    fields = tail.split(" ", 22)
    # A main thread that has ended shows as a zombie while the other threads work on.
    zombie = fields[0] in "ZX" and int(fields[17]) <= 1
    return Stat(head.partition("(")[2], zombie, int(fields[1]), int(fields[19]), int(fields[21]) * PAGE_BYTES)


def parse_script(argv: list[str]) -> str | None:
    """The script's base name or the `-m` module. No other argument may get out: they hold secrets."""
    if not _PYTHON.fullmatch(os.path.basename(argv[0])):
        return None
    arguments = iter(argv[1:])
    for argument in arguments:
        if argument == "-":
            return None
        if argument == "--check-hash-based-pycs":
            next(arguments, None)
        elif option := _PYTHON_OPTION.fullmatch(argument):
            letter, value = option.groups()
            if letter and not value:
                value = next(arguments, None)
            if letter == "c":
                return None
            if letter == "m":
                return value or None
        elif not argument.startswith("--"):
            return os.path.basename(argument.rstrip("/")) or None
    return None
