"""The memory figures of a cgroup, version 1 or 2."""

import glob
import os

from gpumemd.sampling.host.procfs import number_after, read_text

_NO_LIMIT = 2**62  # Version 1 writes a huge number for it.


class MemoryCgroup:
    """Its figures are None once it has been removed."""

    def __init__(self, directory: str, is_v1: bool) -> None:
        self._directory, self._is_v1 = directory, is_v1
        self._usage: int | None = None
        self._reclaimable = 0

    @classmethod
    def find(cls, root: str, path: str | None, is_v1: bool) -> "MemoryCgroup | None":
        if not path:
            return None
        root = os.path.join(root, "memory") if is_v1 else root
        candidates = [root + path]
        if path.startswith("/../"):  # It is outside our cgroup namespace, so its first folders are not told.
            tail = "/".join(part for part in path.split("/") if part not in ("", ".."))
            patterns = (f"{glob.escape(root)}/{'*/' * depth}{glob.escape(tail)}" for depth in range(4))
            candidates = next(filter(None, map(glob.glob, patterns)), []) if tail else []
        found = cls(candidates[0], is_v1) if len(candidates) == 1 else None
        return found if found and found.working_set() is not None else None

    def _read(self, v2: str, v1: str, label: str = "") -> int | None:
        return number_after(label, read_text(os.path.join(self._directory, v1 if self._is_v1 else v2)))

    def working_set(self) -> int | None:
        """Its memory less the page cache that the kernel would drop first, as Kubernetes counts."""
        earlier, self._usage = self._usage, self._read("memory.current", "memory.usage_in_bytes")
        if self._usage is None:
            return None
        if self._usage != earlier:
            label = "total_inactive_file " if self._is_v1 else "inactive_file "
            self._reclaimable = self._read("memory.stat", "memory.stat", label) or 0
        return max(self._usage - self._reclaimable, 0)

    def anonymous(self) -> int | None:
        return self._read("memory.stat", "memory.stat", "rss " if self._is_v1 else "anon ")

    def limit(self) -> int | None:
        limit = self._read("memory.max", "memory.limit_in_bytes")
        return limit if limit and limit < _NO_LIMIT else None

    def oom_kills(self) -> int | None:
        """With those in the cgroups below it, which version 1 counts apart."""
        own = self._read("memory.events", "memory.oom_control", "oom_kill ")
        if own is None or not self._is_v1:
            return own
        below = glob.glob(f"{glob.escape(self._directory)}/*/**/memory.oom_control", recursive=True)
        return own + sum(number_after("oom_kill ", read_text(path)) or 0 for path in below)

    def pids(self) -> set[int]:
        return set(map(int, (read_text(os.path.join(self._directory, "cgroup.procs")) or "").split()))
