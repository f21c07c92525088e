"""The most anonymous memory that forked processes can have of their own, from what everybody else holds."""

import math
import time

from gpumemd.sampling.host.cgroup_memory import MemoryCgroup
from gpumemd.sampling.host.procfs import ProcFs
from gpumemd.units import MIB

_SMALLEST_COUNTED = 4 * MIB
_LEAST_PAUSE, _USUAL_PAUSE = 50, 2000  # Times as long as the last count took.


class ForkedMemory:
    """A process that has started its own program shares no anonymous page with another that has.

    So what they do not hold of a cgroup's or the machine's anonymous memory is all that forks have added.
    """

    def __init__(self, procfs: ProcFs) -> None:
        self._procfs = procfs
        self._bytes = self._whole = 0
        self._counted_at, self._seconds_taken = -math.inf, 1e-9

    def at_most(self, cgroup: MemoryCgroup | None, tolerance: float) -> int | None:
        """It is counted again when the whole has moved by `tolerance` bytes, and now and then."""
        whole = self._anonymous_in(cgroup)
        if whole is None:
            return None
        pause = _LEAST_PAUSE if abs(whole - self._whole) > tolerance else _USUAL_PAUSE
        if time.monotonic() > self._counted_at + pause * self._seconds_taken:
            began = time.thread_time()
            unforked = sum(map(self._unforked_bytes, cgroup.pids() if cgroup else self._procfs.pids()))
            # What another program allocated or freed meanwhile must not raise a job's peak.
            self._whole = min(whole, self._anonymous_in(cgroup) or whole)
            self._bytes = max(self._whole - unforked, 0)
            self._counted_at, self._seconds_taken = time.monotonic(), time.thread_time() - began
        return self._bytes

    def _anonymous_in(self, cgroup: MemoryCgroup | None) -> int | None:
        return cgroup.anonymous() if cgroup else self._procfs.machine_anonymous_bytes()

    def _unforked_bytes(self, pid: int) -> int:
        stat = self._procfs.stat(pid)
        if not stat or stat.forked or stat.rss_bytes < _SMALLEST_COUNTED:
            return 0
        resident = self._procfs.resident(pid)
        return resident.anonymous if resident else 0
